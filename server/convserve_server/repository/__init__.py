"""The models being served at one moment, and finding one by name."""

from collections.abc import Iterable, Mapping

from convserve_models.bundle.versions import no_such_version
from convserve_server.errors import UnknownModelError
from convserve_server.repository.model import Model


class Repository:
    """It is immutable. A request holds its model, and so keeps that version alive."""

    def __init__(self, models: Iterable[Model], defaults: Mapping[str, int]) -> None:
        """`defaults` has each model's version for calls that name none."""
        self.models = sorted(models, key=lambda model: (model.name, model.version))
        self._by_key = {(model.name, model.version): model for model in self.models}
        self.defaults = {name: self._by_key[name, defaults[name]] for name in sorted(defaults)}
        self.only = next(iter(self.defaults.values())) if len(self.defaults) == 1 else None

    def is_default(self, model: Model) -> bool:
        return self.defaults[model.name] is model

    def find(self, name: str, version: int) -> Model:
        """An empty name means the only model, and version 0 its default version."""
        if not name and self.only:
            name = self.only.name
        if name not in self.defaults:
            cause = f"There is no model {name[:100]!r}" if name else "The request names no model"
            if not self.models:
                raise UnknownModelError(f"{cause}. The server has no models loaded.")
            raise UnknownModelError(f"{cause}. Choose one of: {', '.join(self.defaults)}.")
        model = self._by_key.get((name, version)) if version else self.defaults[name]
        if model is None:
            raise UnknownModelError(no_such_version(name, version, self.versions_of(name)))
        return model

    def versions_of(self, name: str) -> list[int]:
        return [model.version for model in self.models if model.name == name]
