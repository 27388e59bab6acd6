"""The models being served: loading each at the right precision, and finding one by name."""

import logging
from collections.abc import Iterable
from typing import Literal

from convserve_models.bundle import Bundle
from convserve_models.errors import ModelError
from convserve_models.runtime import Device, cuda_is_installed
from convserve_server.decoder_pool import DecoderPool
from convserve_server.errors import UnknownModelError
from convserve_server.model import Model
from convserve_server.sources import Source

log = logging.getLogger(__name__)

DeviceChoice = Literal["auto", "cpu", "cuda"]
PrecisionChoice = Literal["fp32", "fast"]


class Repository:
    def __init__(self, models: Iterable[Model]) -> None:
        self.models = sorted(models, key=lambda model: (model.name, model.version))
        self._by_key = {(model.name, model.version): model for model in self.models}
        self._latest = {model.name: model for model in self.models}

    def find(self, name: str, version: int) -> Model:
        """An empty name means the only model, and version 0 its highest version."""
        if not name and len(self._latest) == 1:
            name = self.models[0].name
        if name not in self._latest:
            cause = f"There is no model {name[:100]!r}" if name else "No model was named"
            raise UnknownModelError(f"{cause}. Name one of: {', '.join(self._latest)}.")
        model = self._by_key.get((name, version)) if version else self._latest[name]
        if model is None:
            versions = ", ".join(str(other.version) for other in self.models if other.name == name)
            raise UnknownModelError(f"{name} has no version {version}. It has: {versions}.")
        return model


def load_model(
    source: Source, device: DeviceChoice, choice: PrecisionChoice, cores: int, decoders: DecoderPool
) -> Model:
    bundle = Bundle.open(source.folder)

    def load_on(device: Device) -> Model:
        precision = _precision(bundle, device) if choice == "fast" else "fp32"
        model = Model(source.name, source.version, bundle, precision, device, cores, decoders)
        log.info(
            "Loaded %s version %d from %s: %s on %s.",
            *(source.name, source.version, source.folder, precision, device),
        )
        return model

    if device == "auto" and cuda_is_installed():
        try:
            return load_on("cuda")
        except ModelError as error:
            log.warning("CUDA is installed but can't be used, so the CPU is. %s", error)
    return load_on("cpu" if device == "auto" else device)


def _precision(bundle: Bundle, device: Device) -> str:
    """The quickest variant for the device. A bundle holds only those that passed their gate."""
    name = bundle.manifest.name
    if device == "cuda":
        log.warning("%s has no faster variant for CUDA, so it is served in FP32.", name)
    elif "int8" in bundle.manifest.variants:
        return "int8"
    else:
        log.warning(
            "%s has no int8 variant, so it is served in FP32. Make one with `convserve export "
            "%s --calibrate IMAGE_DIR --out DIR`, and serve DIR.",
            *(name, bundle.manifest.source.architecture),
        )
    return "fp32"
