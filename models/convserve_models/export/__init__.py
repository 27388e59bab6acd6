"""Writing a classifier as a checked bundle. Only its sources need torch."""

import copy
import dataclasses
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from convserve_models.bundle import Bundle, is_bundle, read_manifest
from convserve_models.bundle.manifest import (
    NAME_PATTERN,
    NAME_RULE,
    HeadName,
    Manifest,
    Preprocessing,
)
from convserve_models.choices import require
from convserve_models.errors import ModelError
from convserve_models.export.classifier import Classifier, SourceOptions
from convserve_models.export.destination import staged
from convserve_models.export.draft import add_draft, add_stored_draft, check_fits, choose_draft
from convserve_models.export.fp16 import add_fp16
from convserve_models.export.graph.plain import make_plain
from convserve_models.export.head_choice import choose_head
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
from convserve_models.export.winograd import add_winograd
from convserve_models.export.writer import TOLERANCES, BundleWriter
from convserve_models.inference.heads import HEADS
from convserve_models.inference.session import Outputs
from convserve_models.progress import PrintedProgress, Progress
from convserve_models.zoo import ZOO, ZOO_DRAFT
from convserve_proto.files.errors import DatasetError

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
    draft: str | Path | None = None,
    head: HeadName | None = None,
    min_agreement: float | None = None,
    min_speedup: float | None = None,
    min_top1: float | None = None,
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
    try:
        export_bundle(
            module_classifier(copy.deepcopy(module), recipe, SourceOptions(labels=labels), title),
            Path(out),
            PrintedProgress(),
            name=name,
            calibrate=Path(calibrate) if calibrate else None,
            draft=str(draft) if draft else None,
            head=head,
            min_agreement=min_agreement,
            min_speedup=min_speedup,
            min_top1=min_top1,
            replace=force,
        )
    except DatasetError as error:
        raise ModelError(str(error)) from error
    return read_manifest(Path(out))


def export_bundle(
    classifier: Classifier,
    out: Path,
    progress: Progress,
    *,
    name: str,
    calibrate: Path | None = None,
    draft: str | None = None,
    head: HeadName | None = None,
    min_agreement: float | None = None,
    min_speedup: float | None = None,
    min_top1: float | None = None,
    min_draft_speedup: float = 0,
    needs_int8: bool = False,
    replace: bool = False,
) -> Int8Recipe | None:
    """Returns the int8 recipe that passed the gate, if any did, even if it proved too slow."""
    if not re.match(NAME_PATTERN, name):
        raise ModelError(f"{name!r} can't be a model's name. Give a --name. {NAME_RULE}")
    if min_speedup is None:  # A stored recipe was timed when it was made.
        min_speedup = MIN_SPEEDUP if calibrate else 0
    if head not in (None, *HEADS):
        raise ModelError(f"The head is {' or '.join(HEADS)}, not {head!r}.")
    if draft and not calibrate and not (draft == ZOO_DRAFT and classifier.draft_file):
        raise ModelError("--draft needs --calibrate IMAGE_DIR, to choose when the draft answers.")
    preprocessing = classifier.preprocessing
    with staged(out, replace) as folder, tempfile.TemporaryDirectory() as scratch:
        progress.say(f"Exporting {name} (weights' licence: {classifier.source.licence}).")
        progress.say(f"Preprocessing: {as_options(preprocessing, classifier.bgr)}")
        model, names = classifier.network.to_onnx(preprocessing), classifier.labels
        last_step = make_plain(model, len(names), classifier.bgr)
        writer = BundleWriter(
            folder, classifier, choose_head(head, classifier.head, last_step, len(names), progress)
        )
        small = _open_draft(draft, writer, Path(scratch), progress) if draft else None
        samples = calibrate and split_samples(
            calibrate, preprocessing, names, writer.head, progress
        )
        if min_top1 is not None and not (samples and samples.labels is not None):
            raise ModelError("--min-top1 needs labelled images, given as --calibrate.")
        writer.add("fp32", model)
        distance = check_against_source(writer, last_step)
        progress.say(
            f"FP32 matches {classifier.network.reference} at batch sizes "
            f"{', '.join(map(str, BATCH_SIZES))}: the logits differ by {distance:.1e}, and "
            f"{TOLERANCES['fp32']:.0e} is allowed."
        )

        add_fp16(writer, progress)
        add_winograd(writer, progress)
        recipe, fp32 = None, Outputs()
        if samples:
            fp32 = writer.outputs("fp32", progress.track(samples.held_out, "Checking fp32"))
            samples.check_top1(writer.head, fp32, min_top1, progress)
            recipe = add_calibrated(writer, model, samples, fp32, min_agreement, progress)
            if needs_int8 and not recipe:
                raise ModelError(
                    "No int8 variant passed the gate, so nothing was written. Try more images, "
                    "like those that the network was trained on, or a lower --min-agreement. For a "
                    "bundle without int8, leave out --calibrate."
                )
        elif classifier.int8_recipe_file and writer.head_name == "softmax":  # As it was gated.
            recipe = add_from_recipe(writer, model, classifier.int8_recipe_file, progress)
        if recipe:
            keep_if_faster(writer, min_speedup, progress)

        if samples and small:
            least = max(min_speedup, min_draft_speedup)
            if choice := choose_draft(writer, small, samples, fp32, min_agreement, least, progress):
                add_draft(writer, small, choice)
        elif not samples and classifier.draft_file and "int8" in writer.variants:
            try:
                small = small or _open_draft(ZOO_DRAFT, writer, Path(scratch), progress)
            except ModelError as error:
                progress.say(f"No draft: {error}")
            else:
                add_stored_draft(writer, small, classifier.draft_file, progress)
        classifier.network.record_layers(preprocessing, folder)
        writer.finish(name)
    parts = [*writer.variants, *(["draft"] if writer.draft else [])]
    progress.say(f"Wrote {out} ({', '.join(parts)}).")
    return recipe


def _open_draft(draft: str, writer: BundleWriter, scratch: Path, progress: Progress) -> Bundle:
    """A bundle, or a zoo model, which is exported into `scratch`."""
    if not is_bundle(folder := Path(draft)):
        if draft not in ZOO:
            raise ModelError(
                f"The draft {draft!r} is not a bundle or a zoo model ({', '.join(ZOO)}). Export "
                "the small network first, and give its folder."
            )
        require("export")
        from convserve_models.export.sources.zoo import zoo_classifier

        progress.say(f"Exporting {draft}, as the draft.")
        small = zoo_classifier(draft, SourceOptions(), Progress())
        export_bundle(
            dataclasses.replace(small, draft_file=None), folder := scratch, Progress(), name=draft
        )
    check_fits(bundle := Bundle.open(folder), writer.classifier, writer.head_name)
    return bundle
