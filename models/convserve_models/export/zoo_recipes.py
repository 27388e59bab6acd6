"""Remakes the zoo's stored int8 recipes: `make int8-recipes DATA=DIR`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from convserve_models.export import export_bundle
from convserve_models.export.source import zoo_classifier
from convserve_models.progress import Progress
from convserve_models.zoo import zoo_model


class _Printed(Progress):
    def say(self, message: str) -> None:
        print(message, flush=True)


def remake(images: Path, names: Sequence[str]) -> None:
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            recipe = export_bundle(
                zoo_classifier(name), Path(scratch), _Printed(), name=name, calibrate=images
            )
        if recipe is None:
            sys.exit(f"No int8 variant of {name} passed the gate.")
        text = msgspec.json.format(msgspec.json.encode(recipe), indent=0)
        zoo_model(name).int8_recipe_file.write_bytes(text + b"\n")


if __name__ == "__main__":
    remake(Path(sys.argv[1]), sys.argv[2:])
