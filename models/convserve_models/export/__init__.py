"""Writing a classifier as a checked bundle. Only its sources need torch."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from convserve_models.bundle import read_manifest
from convserve_models.bundle.manifest import NAME_PATTERN, NAME_RULE, Manifest, Preprocessing
from convserve_models.errors import ModelError
from convserve_models.export.classifier import Classifier, SourceOptions
from convserve_models.export.destination import staged
from convserve_models.export.fp16 import add_fp16
from convserve_models.export.graph.plain import make_plain
from convserve_models.export.int8.variant import (
    MIN_SPEEDUP,
    Int8Recipe,
    add_calibrated,
    add_from_recipe,
    keep_if_faster,
)
from convserve_models.export.parity import BATCH_SIZES, check_against_source
from convserve_models.export.preprocessing import PreprocessingOptions, as_options
from convserve_models.export.samples import split_samples
from convserve_models.export.writer import TOLERANCES, BundleWriter
from convserve_models.progress import PrintedProgress, Progress

if TYPE_CHECKING:
    from torch import nn

__all__ = ["Preprocessing", "export_bundle", "export_module"]


def export_module(
    module: "nn.Module",
    out: str | Path,
    *,
    name: str,
    preprocess: str | Preprocessing,
    labels: Sequence[str] | None = None,
    calibrate: str | Path | None = None,
    min_agreement: float | None = None,
    min_speedup: float | None = None,
    force: bool = False,
) -> Manifest:
    """`convserve export` for a module in memory. It works on a copy, so yours is not changed.

    `preprocess` is a preset's name or a recipe. The manifest's `variants` say whether int8 was
    kept. Raises ModelError, and writes nothing, if the bundle would not answer as the module does.
    """
    from convserve_models.export.sources.own_code import module_classifier

    title = type(module).__name__
    preset, known = (preprocess, None) if isinstance(preprocess, str) else (None, preprocess)
    recipe = PreprocessingOptions(preset=preset).resolve(known, title)
    export_bundle(
        module_classifier(copy.deepcopy(module), recipe, SourceOptions(labels=labels), title),
        Path(out),
        PrintedProgress(),
        name=name,
        calibrate=Path(calibrate) if calibrate else None,
        min_agreement=min_agreement,
        min_speedup=min_speedup,
        replace=force,
    )
    return read_manifest(Path(out))


def export_bundle(
    classifier: Classifier,
    out: Path,
    progress: Progress,
    *,
    name: str,
    calibrate: Path | None = None,
    min_agreement: float | None = None,
    min_speedup: float | None = None,
    replace: bool = False,
) -> Int8Recipe | None:
    """Returns the int8 recipe that passed the gate, if any did, even if it proved too slow."""
    if not re.match(NAME_PATTERN, name):
        raise ModelError(f"{name!r} can't be a model's name. Give a --name. {NAME_RULE}")
    if min_speedup is None:  # A stored recipe was timed when it was made.
        min_speedup = MIN_SPEEDUP if calibrate else 0
    preprocessing = classifier.preprocessing
    with staged(out, replace) as folder:
        samples = calibrate and split_samples(calibrate, preprocessing, classifier.labels, progress)
        progress.say(f"Exporting {name} (weights' licence: {classifier.source.licence}).")
        progress.say(f"Preprocessing: {as_options(preprocessing)}")
        writer, model = BundleWriter(folder, classifier), classifier.network.to_onnx(preprocessing)
        if softmax_cut := make_plain(model, len(classifier.labels), classifier.bgr):
            progress.say("The network's final softmax is left to the server.")
        writer.add("fp32", model)
        distance = check_against_source(writer, softmax_cut)
        progress.say(
            f"FP32 matches {classifier.network.reference} at batch sizes "
            f"{', '.join(map(str, BATCH_SIZES))}: the logits differ by {distance:.1e}, and "
            f"{TOLERANCES['fp32']:.0e} is allowed."
        )

        add_fp16(writer, progress)
        recipe = None
        if samples:
            fp32 = writer.outputs("fp32", progress.track(samples.held_out, "Checking fp32"))
            recipe = add_calibrated(writer, model, samples, fp32, min_agreement, progress)
        elif classifier.int8_recipe_file:
            recipe = add_from_recipe(writer, model, classifier.int8_recipe_file, progress)
        if recipe:
            keep_if_faster(writer, min_speedup, progress)
        classifier.network.record_layers(preprocessing, folder)
        writer.finish(name)
    progress.say(f"Wrote {out} ({', '.join(writer.variants)}).")
    return recipe
