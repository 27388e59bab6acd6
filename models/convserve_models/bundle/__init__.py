"""Opens a bundle and verifies its files."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from convserve_models.bundle.manifest import FORMAT_VERSION, Manifest
from convserve_models.errors import ModelError

MANIFEST_FILE = "manifest.json"


class DamagedBundleError(ModelError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The bundle {folder} is damaged: {cause}. Copy or export it again.")


class _AnyFormat(msgspec.Struct):
    format_version: int


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST_FILE).is_file()


def read_manifest(folder: Path) -> Manifest:
    try:
        text = (folder / MANIFEST_FILE).read_text(encoding="utf-8-sig")
        version = msgspec.json.decode(text, type=_AnyFormat).format_version
        if version > FORMAT_VERSION:
            raise ModelError(
                f"The bundle {folder} has format {version}, and this convserve reads formats up "
                f"to {FORMAT_VERSION}. Upgrade convserve."
            )
        return msgspec.json.decode(text, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedBundleError(folder, f"{MANIFEST_FILE} is not valid ({error})") from error


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    known_pixels: NDArray[np.uint8]
    known_logits: dict[str, NDArray[np.float32]]  # By precision.

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Raises ModelError unless every file matches its checksum."""
        manifest = read_manifest(folder)
        for name, expected in manifest.sha256.items():
            if not (folder / name).is_file():
                raise DamagedBundleError(folder, f"{name} is missing")
            if sha256_of(folder / name) != expected:
                raise DamagedBundleError(folder, f"{name} does not match its checksum")
        pixels = np.load(folder / manifest.known_pixels)
        logits = {name: np.load(folder / v.known_logits) for name, v in manifest.variants.items()}
        if (classes := logits["fp32"].shape[1]) != len(manifest.labels):
            cause = f"it has {len(manifest.labels)} labels for {classes} classes"
            raise DamagedBundleError(folder, cause)
        if pixels.shape[1:] != manifest.preprocessing.shape:
            raise DamagedBundleError(folder, "its preprocessing does not match its network's input")
        return cls(folder, manifest, pixels, logits)

    def weights(self, precision: str) -> Path:
        return self.folder / self.manifest.variants[precision].weights
