"""Writing a PyTorch classifier as a checked bundle."""

import re
from pathlib import Path

from convserve_models.errors import ModelError
from convserve_models.export.destination import staged
from convserve_models.export.draft import TOLERANCES, Draft
from convserve_models.export.fp16 import add_fp16
from convserve_models.export.graph import to_onnx
from convserve_models.export.int8 import Int8Recipe, add_calibrated, add_from_recipe
from convserve_models.export.parity import BATCH_SIZES, check_against_pytorch
from convserve_models.export.source import Classifier
from convserve_models.manifest import NAME_PATTERN, NAME_RULE
from convserve_models.progress import Progress
from convserve_models.quantize.qdq import Quantizer
from convserve_models.quantize.samples import split_samples


def export_bundle(
    classifier: Classifier,
    out: Path,
    progress: Progress,
    *,
    name: str,
    calibrate: Path | None = None,
    min_agreement: float | None = None,
    replace: bool = False,
) -> Int8Recipe | None:
    """Returns the recipe of the int8 variant, or None if the bundle has none."""
    if not re.match(NAME_PATTERN, name):
        raise ModelError(f"{name!r} can't be a model's name. {NAME_RULE}")
    classifier.network.eval()
    preprocessing = classifier.preprocessing
    with staged(out, replace) as folder:
        samples = calibrate and split_samples(calibrate, preprocessing, classifier.labels, progress)
        progress.say(f"Exporting {name} (weights: {classifier.source.licence}).")
        draft, model = Draft(folder, classifier), to_onnx(classifier.network, preprocessing)
        draft.add("fp32", model)
        distance = check_against_pytorch(draft)
        progress.say(
            f"FP32 matches PyTorch at batch sizes {', '.join(map(str, BATCH_SIZES))}: the logits "
            f"differ by {distance:.1e}, and {TOLERANCES['fp32']:.0e} is allowed."
        )

        add_fp16(draft, progress)
        recipe = None
        if samples:
            recipe = add_calibrated(draft, Quantizer(model), samples, min_agreement, progress)
        elif classifier.int8_recipe_file:
            recipe = add_from_recipe(draft, Quantizer(model), classifier.int8_recipe_file, progress)
        draft.finish(name)
    progress.say(f"Wrote {out} ({', '.join(draft.variants)}).")
    return recipe
