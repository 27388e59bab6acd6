"""Rebuilds the zoo's stored int8 recipes and draft thresholds: `make int8-recipes DATA=DIR`."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec

from convserve_models.bundle import read_manifest
from convserve_models.bundle.manifest import DraftChoice
from convserve_models.export import export_bundle
from convserve_models.export.classifier import SourceOptions
from convserve_models.export.sources.zoo import zoo_classifier
from convserve_models.progress import PrintedProgress
from convserve_models.zoo import ZOO_DRAFT, zoo_model

_MIN_DRAFT_SPEEDUP = 1.3
# One point above the usual gate, since users' images will differ from the calibration images.
_MIN_AGREEMENT = 0.96


def remake(images: Path, names: Sequence[str]) -> None:
    """The draft's own recipe comes first, as the others' thresholds depend on it."""
    progress = PrintedProgress()
    for name in sorted(names, key=lambda name: name != ZOO_DRAFT):
        model = zoo_model(name)
        classifier = zoo_classifier(name, SourceOptions(), progress)
        with tempfile.TemporaryDirectory() as scratch:
            recipe = export_bundle(
                classifier,
                Path(scratch),
                progress,
                name=name,
                calibrate=images,
                draft=None if name == ZOO_DRAFT else ZOO_DRAFT,
                min_agreement=_MIN_AGREEMENT,
                min_speedup=0,
                min_draft_speedup=_MIN_DRAFT_SPEEDUP,
            )
            draft = read_manifest(Path(scratch)).draft
        if not recipe:
            sys.exit(f"No int8 variant of {name} passed the gate.")
        model.int8_recipe_file.write_bytes(msgspec.json.encode(recipe) + b"\n")
        model.draft_file.unlink(missing_ok=True)
        if draft:
            choice = DraftChoice(
                threshold=draft.threshold, passed_on=draft.passed_on, gate=draft.gate
            )
            model.draft_file.write_bytes(msgspec.json.encode(choice) + b"\n")


if __name__ == "__main__":
    remake(Path(sys.argv[1]), sys.argv[2:])
