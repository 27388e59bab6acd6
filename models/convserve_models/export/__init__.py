"""Exports a classifier as a bundle, and checks it. Only the modules in `sources` need torch."""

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
    """Exports a module in memory, as `convserve export` does. The module itself is not changed.

    `preprocess` is a preset's name or a Preprocessing. The returned manifest's `variants` show
    whether int8 was kept. If the bundle's answers would differ from the module's, this raises
    ModelError and writes nothing.
    """
    from convserve_models.export.sources.own_code import module_classifier

    title = type(module).__name__
    if isinstance(preprocess, str):
        recipe = PreprocessingOptions(preset=preprocess).resolve(None, title)
    else:
        recipe = PreprocessingOptions().resolve(preprocess, title)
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
    """Returns the int8 recipe that passed the gate, if any, even if it was too slow to keep."""
    if not re.match(NAME_PATTERN, name):
        raise ModelError(f"{name!r} is not a valid model name. Choose one with --name. {NAME_RULE}")
    if min_speedup is None:  # A stored recipe was timed when it was made.
        min_speedup = MIN_SPEEDUP if calibrate else 0
    if head not in (None, *HEADS):
        raise ModelError(f"The head must be {' or '.join(HEADS)}, not {head!r}.")
    for option, share in (("--min-agreement", min_agreement), ("--min-top1", min_top1)):
        if share is not None and not 0 <= share <= 1:
            raise ModelError(f"{option} must be a share from 0 to 1, not {share:g}.")
    # The stored threshold is only valid for the zoo's own draft, not for a bundle of that name.
    stored = classifier.draft_file and draft == ZOO_DRAFT and not is_bundle(Path(ZOO_DRAFT))
    if draft and not calibrate and not stored:
        raise ModelError("--draft needs --calibrate IMAGE_DIR, to choose the draft's threshold.")
    preprocessing = classifier.preprocessing
    with staged(out, replace) as folder, tempfile.TemporaryDirectory() as scratch:
        progress.say(f"Exporting {name} (license of the weights: {classifier.source.licence}).")
        progress.say(f"Preprocessing: {as_options(preprocessing, classifier.bgr)}")
        labels = classifier.labels
        model = classifier.network.to_onnx(preprocessing)
        last_step = make_plain(model, len(labels), classifier.bgr)
        head = choose_head(head, classifier.head, last_step, len(labels), progress)
        writer = BundleWriter(folder, classifier, head)
        small = _open_draft(draft, writer, Path(scratch), progress) if draft else None
        samples = calibrate and split_samples(
            calibrate, preprocessing, labels, writer.head, progress
        )
        if min_top1 is not None and not (samples and samples.labels is not None):
            raise ModelError("--min-top1 needs labeled images. Give them with --calibrate.")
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
                    "No int8 variant passed the accuracy gate, so nothing was written. Try more "
                    "images that resemble the training data, or a lower --min-agreement. For a "
                    "bundle without int8, leave out --calibrate."
                )
        elif classifier.int8_recipe_file and writer.head_name == "softmax":
            # Stored recipes passed the gate with a softmax head, so they are not valid for others.
            recipe = add_from_recipe(writer, model, classifier.int8_recipe_file, progress)
        if recipe:
            keep_if_faster(writer, min_speedup, progress)

        if samples and small:
            speedup = max(min_speedup, min_draft_speedup)
            choice = choose_draft(writer, small, samples, fp32, min_agreement, speedup, progress)
            if choice:
                add_draft(writer, small, choice)
        elif not samples and classifier.draft_file:
            _add_zoo_draft(writer, small, classifier.draft_file, Path(scratch), progress)
        classifier.network.record_layers(preprocessing, folder)
        writer.finish(name)
    parts = [*writer.variants, *(["draft"] if writer.draft else [])]
    progress.say(f"Wrote {out} ({', '.join(parts)}).")
    return recipe


def _add_zoo_draft(
    writer: BundleWriter, small: Bundle | None, file: Path, scratch: Path, progress: Progress
) -> None:
    """Adds the zoo's draft with the threshold in `file`. `small` is that draft, if already open."""
    if "int8" not in writer.variants:
        progress.say("No draft: its stored threshold is only valid with the int8 variant.")
        return
    try:
        small = small or _export_zoo_model(ZOO_DRAFT, scratch, progress)
        check_fits(small, writer.classifier, writer.head_name)
    except ModelError as error:
        progress.say(f"No draft: {error}")
    else:
        add_stored_draft(writer, small, file, progress)


def _open_draft(draft: str, writer: BundleWriter, scratch: Path, progress: Progress) -> Bundle:
    """`draft` is a bundle's folder, or else a zoo name, which is exported into `scratch`."""
    if is_bundle(Path(draft)):
        small = Bundle.open(Path(draft))
    elif draft in ZOO:
        small = _export_zoo_model(draft, scratch, progress)
    else:
        raise ModelError(
            f"The draft {draft!r} is not a bundle or a zoo model ({', '.join(ZOO)}). Export the "
            "small network first, and give its folder."
        )
    check_fits(small, writer.classifier, writer.head_name)
    return small


def _export_zoo_model(name: str, out: Path, progress: Progress) -> Bundle:
    """Exports a zoo model for use as a draft, so without a draft of its own."""
    require("export")
    from convserve_models.export.sources.zoo import zoo_classifier

    progress.say(f"Exporting {name} as the draft.")
    classifier = zoo_classifier(name, SourceOptions(), Progress())
    export_bundle(dataclasses.replace(classifier, draft_file=None), out, Progress(), name=name)
    return Bundle.open(out)
