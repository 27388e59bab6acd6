"""Remakes the zoo's stored int8 recipes: `make int8-recipes DATA=DIR`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from convserve_models.bundle import read_manifest
from convserve_models.export import export_bundle
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.sources.zoo import zoo_classifier
from convserve_models.progress import PrintedProgress
from convserve_models.zoo import zoo_model


def remake(images: Path, names: Sequence[str]) -> None:
    progress = PrintedProgress()
    for name in names:
        classifier = zoo_classifier(name, SourceOptions(), progress)
        with tempfile.TemporaryDirectory() as scratch:
            recipe = export_bundle(classifier, Path(scratch), progress, name=name, calibrate=images)
            if "int8" not in read_manifest(Path(scratch)).variants:
                sys.exit(f"No int8 variant of {name} was both right and faster.")
        text = msgspec.json.format(msgspec.json.encode(recipe), indent=0)
        zoo_model(name).int8_recipe_file.write_bytes(text + b"\n")


if __name__ == "__main__":
    remake(Path(sys.argv[1]), sys.argv[2:])
