"""Adding the int8 variant to a bundle: from images, or from a recipe made earlier."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx
from numpy.typing import NDArray

from convserve_models.export.draft import Draft, synthetic_images
from convserve_models.export.graph import with_outputs
from convserve_models.manifest import GateResult
from convserve_models.progress import Progress
from convserve_models.quantize.gate import describe, judge
from convserve_models.quantize.plan import Plan, Range
from convserve_models.quantize.qdq import quantized
from convserve_models.quantize.ranges import candidate_ranges
from convserve_models.quantize.samples import Sample, Samples
from convserve_models.quantize.sensitivity import Choice, promising_choices
from convserve_models.runtime import Logits

MIN_SPEEDUP = 1.05
_GATE_ATTEMPTS = 3  # Each gives a poor variant one more chance to pass by luck.


class Int8Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to build an int8 variant again, and how it did at the gate."""

    weights_sha256: str
    layout: str
    method: str
    gate: GateResult
    float_layers: Sequence[int] = ()
    ranges: list[Range]  # For the activations of the plan with no float layer.


def add_calibrated(
    draft: Draft,
    model: onnx.ModelProto,
    samples: Samples,
    min_agreement: float | None,
    progress: Progress,
) -> Int8Recipe | None:
    """Chooses on the calibration images, and keeps the first choice that passes the gate."""
    plan = Plan(model)
    if not plan.layers:
        progress.say("No int8 variant: the network has no convolution or dense layer to quantize.")
        return None

    def logits(precision: str, images: Sequence[Sample], title: str = "") -> Logits:
        tracked = progress.track(images, title) if title else images
        return draft.session(precision).run_each(sample.pixels() for sample in tracked)

    def observe() -> Iterator[list[NDArray[np.float32]]]:
        graph = draft.folder / draft.variants["fp32"].pixels_graph
        session = draft.session("fp32", with_outputs(graph, plan.activations))
        bounds = [plan.useful_bounds(name) for name in plan.activations]
        for sample in progress.track(samples.calibration, "Calibrating"):
            outputs = session.outputs(sample.pixels()[np.newaxis])
            yield [v.clip(*span, out=v) for v, span in zip(outputs, bounds, strict=True)]

    built = None

    def run(choice: Choice, images: Sequence[Sample], title: str = "") -> Logits:
        nonlocal built
        if choice != built:
            _add(draft, plan, ranges[choice.method], choice.float_layers)
            built = choice
        return logits("int8", images, title)

    reference = logits("fp32", samples.held_out, "Checking fp32").argmax(axis=1)
    labels = samples.labels(reference, progress)
    ranges = candidate_ranges(observe)
    choices = promising_choices(
        lambda choice, count: run(choice, samples.calibration[:count]),
        logits("fp32", samples.calibration),
        list(ranges),
        len(plan.layers),
        progress,
    )
    for choice in itertools.islice(choices, _GATE_ATTEMPTS):
        answers = run(choice, samples.held_out, "Checking int8").argmax(axis=1)
        gate, failure = judge(reference, answers, labels, min_agreement)
        title = f"int8 with {choice.method} ranges{_left_float(choice.float_layers, plan)}"
        if failure:
            progress.say(f"{title} fails: {failure}. It has {describe(gate)}.")
            continue
        draft.accept("int8", gate)
        progress.say(f"{title} passes: {describe(gate)}.")
        return Int8Recipe(
            weights_sha256=draft.classifier.source.weights_sha256,
            layout=plan.layout,
            method=choice.method,
            gate=gate,
            float_layers=choice.float_layers,
            ranges=ranges[choice.method],
        )
    draft.remove("int8")
    return None


def add_from_recipe(
    draft: Draft, model: onnx.ModelProto, file: Path, progress: Progress
) -> Int8Recipe | None:
    recipe, plan = msgspec.json.decode(file.read_bytes(), type=Int8Recipe), Plan(model)
    checksum = draft.classifier.source.weights_sha256
    if (recipe.weights_sha256, recipe.layout) != (checksum, plan.layout):
        progress.say(
            "No int8 variant: the stored ranges were measured on another graph than the one this "
            "PyTorch exports. Make one with --calibrate IMAGE_DIR."
        )
        return None
    _add(draft, plan, recipe.ranges, recipe.float_layers)
    draft.accept("int8", recipe.gate)
    left_float = _left_float(recipe.float_layers, plan)
    progress.say(f"int8 from stored ranges{left_float}, which gave {describe(recipe.gate)}.")
    return recipe


def _add(draft: Draft, plan: Plan, ranges: Sequence[Range], float_layers: Sequence[int]) -> None:
    by_name = dict(zip(plan.activations, ranges, strict=True))
    draft.add("int8", quantized(Plan(plan.model, float_layers), by_name))


def _left_float(layers: Sequence[int], plan: Plan) -> str:
    return f" and {len(layers)} of {len(plan.layers)} layers left float" if layers else ""


def keep_if_faster(draft: Draft, min_speedup: float, progress: Progress) -> None:
    """Takes the least CPU time of alternating runs, which other work on the host disturbs least."""
    image = synthetic_images(1, draft.classifier.preprocessing)
    sessions = {precision: draft.session(precision, threads=1) for precision in ("fp32", "int8")}
    best, rounds, end = dict.fromkeys(sessions, math.inf), 0, time.thread_time() + 0.5
    while rounds < 3 or time.thread_time() < end:
        rounds += 1
        for precision, session in sessions.items():
            start = time.thread_time()
            session.run(image)
            best[precision] = min(best[precision], (time.thread_time() - start) * 1000)
    speedup = best["fp32"] / best["int8"]
    progress.say(
        f"int8 is {draft.megabytes('int8'):.3g} MB against FP32's {draft.megabytes('fp32'):.3g} "
        f"MB, and runs at {speedup:.2f}x its speed "
        f"({best['int8']:.3g} ms against {best['fp32']:.3g} ms an image on one core here)."
    )
    if speedup < min_speedup:
        progress.say(
            f"No int8 variant: it has to reach {min_speedup:g}x. To keep it for another CPU, add "
            "--min-speedup 0."
        )
        draft.remove("int8")
