"""Adding the int8 variant to a bundle: from images, or from a recipe made earlier."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from convserve_models.export.draft import Draft, synthetic_images
from convserve_models.export.graph import with_outputs
from convserve_models.manifest import GateResult
from convserve_models.progress import Progress
from convserve_models.quantize.gate import Classes, describe, judge
from convserve_models.quantize.qdq import Quantizer, Range
from convserve_models.quantize.ranges import candidate_ranges
from convserve_models.quantize.samples import Samples


class Int8Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to build an int8 variant again, and how it did at the gate."""

    weights_sha256: str
    layout: str
    method: str
    gate: GateResult
    ranges: list[Range]


def add_calibrated(
    draft: Draft,
    quantizer: Quantizer,
    samples: Samples,
    min_agreement: float | None,
    progress: Progress,
) -> Int8Recipe | None:
    """Keeps the first choice of ranges that passes the gate, if any does."""

    def top1(precision: str) -> Classes:
        held_out = progress.track(samples.held_out, f"Checking {precision}")
        logits = draft.session(precision).run_each(sample.pixels() for sample in held_out)
        classes: Classes = logits.argmax(axis=1)
        return classes

    def observe() -> Iterator[list[NDArray[np.float32]]]:
        graph = draft.folder / draft.variants["fp32"].pixels_graph
        session = draft.session("fp32", with_outputs(graph, quantizer.activations))
        for sample in progress.track(samples.calibration, "Calibrating"):
            yield session.outputs(sample.pixels()[np.newaxis])

    reference, labels = top1("fp32"), [sample.label for sample in samples.held_out]
    for method, ranges in candidate_ranges(observe).items():
        draft.add("int8", quantizer.build(ranges))
        gate, failure = judge(reference, top1("int8"), labels, min_agreement)
        if failure:
            progress.say(f"int8 with {method} ranges fails: {failure}. It has {describe(gate)}.")
            draft.remove("int8")
            continue
        draft.accept("int8", gate)
        progress.say(f"int8 with {method} ranges passes: {describe(gate)}.")
        _report_gains(draft, progress)
        checksum = draft.classifier.source.weights_sha256
        return Int8Recipe(
            weights_sha256=checksum,
            layout=quantizer.layout,
            method=method,
            gate=gate,
            ranges=ranges,
        )
    return None


def add_from_recipe(
    draft: Draft, quantizer: Quantizer, file: Path, progress: Progress
) -> Int8Recipe | None:
    recipe = msgspec.json.decode(file.read_bytes(), type=Int8Recipe)
    checksum = draft.classifier.source.weights_sha256
    if (recipe.weights_sha256, recipe.layout) != (checksum, quantizer.layout):
        progress.say(
            "No int8 variant: the stored ranges were measured on another graph than the one this "
            "PyTorch exports. Make one with --calibrate IMAGE_DIR."
        )
        return None
    draft.add("int8", quantizer.build(recipe.ranges))
    draft.accept("int8", recipe.gate)
    progress.say(f"int8 from stored ranges, which gave {describe(recipe.gate)}.")
    _report_gains(draft, progress)
    return recipe


def _report_gains(draft: Draft, progress: Progress) -> None:
    image = synthetic_images(1, draft.classifier.preprocessing)
    best = {}
    for precision in ("fp32", "int8"):
        session, seconds = draft.session(precision, threads=1), list[float]()
        while len(seconds) < 3 or sum(seconds) < 0.2:
            start = time.perf_counter()
            session.run(image)
            seconds.append(time.perf_counter() - start)
        best[precision] = min(seconds) * 1000
    progress.say(
        f"int8 is {draft.megabytes('int8'):.3g} MB against FP32's {draft.megabytes('fp32'):.3g} "
        f"MB, and runs at {best['fp32'] / best['int8']:.2f}x its speed "
        f"({best['int8']:.3g} ms against {best['fp32']:.3g} ms an image on one core here)."
    )
