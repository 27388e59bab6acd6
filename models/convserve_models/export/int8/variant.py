"""Adding the int8 variant to a bundle: from images, or from a recipe made earlier."""

import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import onnx

from convserve_models.bundle.manifest import GateResult
from convserve_models.bundle.verdict import describe
from convserve_models.export.gate import judge
from convserve_models.export.int8.plan import Plan, Range
from convserve_models.export.int8.qdq import quantized
from convserve_models.export.int8.ranges import candidate_ranges
from convserve_models.export.int8.sensitivity import Choice, promising_choices
from convserve_models.export.samples import Sample, Samples
from convserve_models.export.writer import BundleWriter, synthetic_images
from convserve_models.inference.session import Floats, Outputs
from convserve_models.progress import Progress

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


@dataclass(frozen=True)
class _Activations:
    """Those of one image after another, computed anew at each pass."""

    writer: BundleWriter
    plan: Plan
    samples: Sequence[Sample]
    progress: Progress

    def __iter__(self) -> Iterator[list[Floats]]:
        predictor = self.writer.predictor("fp32", outputs=self.plan.activations)
        bounds = {name: self.plan.useful_bounds(name) for name in self.plan.activations}
        for sample in self.progress.track(self.samples, "Calibrating"):
            outputs = predictor.run(sample.pixels()[np.newaxis])
            yield [values.clip(*bounds[name], out=values) for name, values in outputs.items()]


@dataclass(frozen=True)
class _Trials:
    writer: BundleWriter
    plan: Plan
    ranges: dict[str, list[Range]]  # By method.
    samples: Sequence[Sample]

    def write(self, choice: Choice) -> None:
        _add(self.writer, self.plan, self.ranges[choice.method], choice.float_layers)

    def run(self, choice: Choice, images: int) -> Outputs:
        self.write(choice)
        return _outputs(self.writer, "int8", self.samples[:images])


def add_calibrated(
    writer: BundleWriter,
    model: onnx.ModelProto,
    samples: Samples,
    min_agreement: float | None,
    progress: Progress,
) -> Int8Recipe | None:
    """Chooses on the calibration images, and keeps the first choice that passes the gate."""
    plan, head = Plan(model), writer.head
    if not plan.layers:
        progress.say("No int8 variant: the network has no convolution or dense layer to quantize.")
        return None

    reference = _outputs(writer, "fp32", progress.track(samples.held_out, "Checking fp32"))
    labels = samples.labels(head, reference, progress)
    ranges = candidate_ranges(_Activations(writer, plan, samples.calibration, progress))
    trials = _Trials(writer, plan, ranges, samples.calibration)
    exact = _outputs(writer, "fp32", samples.calibration)
    choices = promising_choices(trials.run, head, exact, list(ranges), len(plan.layers), progress)
    for choice in itertools.islice(choices, _GATE_ATTEMPTS):
        trials.write(choice)
        outputs = _outputs(writer, "int8", progress.track(samples.held_out, "Checking int8"))
        gate, failure = judge(head, reference, outputs, labels, min_agreement)
        title = f"int8 with {choice.method} ranges{_left_float(choice.float_layers, plan)}"
        if failure:
            progress.say(f"{title} fails: {failure}. It has {describe(gate)}.")
            continue
        writer.accept("int8", gate)
        progress.say(f"{title} passes: {describe(gate)}.")
        return Int8Recipe(
            weights_sha256=writer.classifier.source.weights_sha256,
            layout=plan.layout,
            method=choice.method,
            gate=gate,
            float_layers=choice.float_layers,
            ranges=ranges[choice.method],
        )
    writer.remove("int8")
    return None


def _outputs(writer: BundleWriter, precision: str, samples: Iterable[Sample]) -> Outputs:
    return writer.predictor(precision).run_each(sample.pixels() for sample in samples)


def add_from_recipe(
    writer: BundleWriter, model: onnx.ModelProto, file: Path, progress: Progress
) -> Int8Recipe | None:
    recipe, plan = msgspec.json.decode(file.read_bytes(), type=Int8Recipe), Plan(model)
    checksum = writer.classifier.source.weights_sha256
    if (recipe.weights_sha256, recipe.layout) != (checksum, plan.layout):
        progress.say(
            "No int8 variant: the stored ranges were measured on another graph than the one this "
            "PyTorch exports. Make one with --calibrate IMAGE_DIR."
        )
        return None
    _add(writer, plan, recipe.ranges, recipe.float_layers)
    writer.accept("int8", recipe.gate)
    left_float = _left_float(recipe.float_layers, plan)
    progress.say(f"int8 from stored ranges{left_float}, which gave {describe(recipe.gate)}.")
    return recipe


def _add(
    writer: BundleWriter, plan: Plan, ranges: Sequence[Range], float_layers: Sequence[int]
) -> None:
    by_name = dict(zip(plan.activations, ranges, strict=True))
    writer.add("int8", quantized(Plan(plan.model, float_layers), by_name))


def _left_float(layers: Sequence[int], plan: Plan) -> str:
    return f" and {len(layers)} of {len(plan.layers)} layers left float" if layers else ""


def keep_if_faster(writer: BundleWriter, min_speedup: float, progress: Progress) -> None:
    """Takes the least CPU time of alternating runs, which other work on the host disturbs least."""
    image = synthetic_images(1, writer.classifier.preprocessing)
    predictors = {name: writer.predictor(name, threads=1) for name in ("fp32", "int8")}
    best, rounds, end = dict.fromkeys(predictors, math.inf), 0, time.thread_time() + 0.5
    while rounds < 3 or time.thread_time() < end:
        rounds += 1
        for precision, predictor in predictors.items():
            start = time.thread_time()
            predictor.run(image)
            best[precision] = min(best[precision], (time.thread_time() - start) * 1000)
    speedup = best["fp32"] / best["int8"]
    progress.say(
        f"int8 is {writer.megabytes('int8'):.3g} MB against FP32's {writer.megabytes('fp32'):.3g} "
        f"MB, and runs at {speedup:.2f}x its speed "
        f"({best['int8']:.3g} ms against {best['fp32']:.3g} ms an image on one core here)."
    )
    if speedup < min_speedup:
        progress.say(
            f"No int8 variant: it has to reach {min_speedup:g}x. To keep it for another CPU, add "
            "--min-speedup 0."
        )
        writer.remove("int8")
