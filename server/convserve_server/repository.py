"""The models being served: loading each, and finding one by name."""

import logging
from collections.abc import Iterable

from convserve_models.bundle import Bundle
from convserve_server.devices import Engines
from convserve_server.errors import UnknownModelError
from convserve_server.model import Model
from convserve_server.sources import Source

log = logging.getLogger(__name__)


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


def load_model(source: Source, engines: Engines) -> Model:
    bundle = Bundle.open(source.folder)
    engine = engines.open(bundle)
    log.info("Loaded %s version %d from %s: %s on %s.", *source, engine.precision, engine.device)
    return Model(source.name, source.version, bundle.manifest, engine)
