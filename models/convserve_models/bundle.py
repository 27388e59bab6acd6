"""Opening a bundle, and checking that it is whole and gives its known answers here."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from convserve_models.errors import ModelError
from convserve_models.imaging import normalised
from convserve_models.manifest import FORMAT_VERSION, Manifest
from convserve_models.runtime import Logits, Session, logit_distance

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
    known_inputs: NDArray[Any]
    known_logits: dict[str, Logits]  # By precision.
    takes_tensors: bool = False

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
            raise DamagedBundleError(folder, "its preprocessing does not fit its network")
        return cls(folder, manifest, pixels, logits)

    def for_tensors(self) -> Self:
        """The same bundle, entered by its plain graph: normalised floats in place of pixels."""
        floats = normalised(self.known_inputs, self.manifest.preprocessing)
        return replace(self, known_inputs=floats, takes_tensors=True)

    def graph(self, precision: str) -> bytes:
        variant = self.manifest.variants[precision]
        name = variant.plain_graph if self.takes_tensors else variant.pixels_graph
        return (self.folder / name).read_bytes()

    def weights(self, precision: str) -> Path:
        return self.folder / self.manifest.variants[precision].weights

    def session(self, precision: str, threads: int) -> Session:
        """A CPU session, which has just given the known answers."""
        session = Session(self.graph(precision), self.weights(precision), threads)
        self.check_answers(precision, "cpu", session.run_each)
        return session

    def check_answers(
        self, precision: str, device: str, run: Callable[[NDArray[Any]], Logits]
    ) -> None:
        distance = logit_distance(run(self.known_inputs), self.known_logits[precision])
        if not distance <= (tolerance := self.manifest.variants[precision].tolerance):
            cure = "Export it again here" if precision == "fp32" else "Use --precision fp32"
            raise ModelError(
                f"The {precision} network in {self.folder} gives wrong answers on this {device}: "
                f"they are {distance:.2g} from the known ones, and {tolerance:.2g} is allowed. "
                f"{cure}."
            )
