"""Adds the int8 variant to a bundle, by calibrating on images or from a stored recipe."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import onnx

from convserve_models.bundle.manifest import GateResult
from convserve_models.bundle.verdict import describe
from convserve_models.export.gate import ATTEMPTS, run_gate
from convserve_models.export.int8.calibration import Calibration, calibrate
from convserve_models.export.int8.equalise import Gains, equalized
from convserve_models.export.int8.plan import Plan, Range
from convserve_models.export.int8.qdq import quantized
from convserve_models.export.int8.sensitivity import Choice, promising_choices
from convserve_models.export.int8.stem import with_pixel_stem
from convserve_models.export.samples import Samples
from convserve_models.export.timing import milliseconds
from convserve_models.export.writer import BundleWriter, synthetic_images
from convserve_models.inference.session import EMBEDDING, Floats, Outputs
from convserve_models.progress import Progress

MIN_SPEEDUP = 1.05


class Int8Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that is needed to rebuild an int8 variant, and its result at the gate."""

    weights_sha256: str
    layout: str
    method: str
    gate: GateResult
    float_layers: Sequence[int] = ()
    # As in Calibration, for the plan with no float layer.
    ranges: list[Range]
    gains: Gains
    means: list[list[float]]


@dataclass
class _Quantizer:
    writer: BundleWriter
    plan: Plan
    calibration: Calibration

    def __post_init__(self) -> None:
        self._model = equalized(self.plan, self.calibration.gains)

    def write(self, choice: Choice) -> None:
        ranges = zip(self.plan.activations, self.calibration.ranges[choice.method], strict=True)
        means = zip(self.plan.layer_inputs, self.calibration.means, strict=True)
        plan = Plan(self._model, choice.float_layers)
        model = quantized(plan, dict(ranges), dict(means))
        self.writer.add("int8", model, functools.partial(with_pixel_stem, plan))


def add_calibrated(
    writer: BundleWriter,
    model: onnx.ModelProto,
    samples: Samples,
    fp32: Outputs,
    min_agreement: float | None,
    progress: Progress,
) -> Int8Recipe | None:
    """Ranks choices on the calibration images, and keeps the first one that passes the gate.

    `fp32` has FP32's outputs for the held-out images.
    """
    plan = Plan(model)
    head = writer.head
    if not plan.layers:
        progress.say("No int8 variant: the network has no convolution or dense layer to quantize.")
        return None

    def observe(tensors: Sequence[str]) -> Iterator[Outputs]:
        predictor = writer.predictor("fp32", outputs=tensors)
        for sample in progress.track(samples.calibration, "Calibrating"):
            yield predictor.run(sample.pixels()[np.newaxis])

    def run(choice: Choice, images: int) -> Outputs:
        quantizer.write(choice)
        return writer.outputs("int8", samples.calibration[:images])

    calibration = calibrate(plan, observe)
    quantizer = _Quantizer(writer, plan, calibration)
    exact = writer.outputs("fp32", samples.calibration)
    methods = list(calibration.ranges)
    choices = promising_choices(run, head, exact, methods, len(plan.layers), progress)
    for choice in itertools.islice(choices, ATTEMPTS):
        quantizer.write(choice)
        outputs = writer.outputs("int8", progress.track(samples.held_out, "Checking int8"))
        gate, failure = run_gate(head, fp32, outputs, samples.labels, min_agreement)
        title = f"int8 with {choice.method} ranges{_left_float(choice.float_layers, plan)}"
        if failure:
            progress.say(f"{title} fails: {failure}. It has {describe(gate)}.")
            continue
        writer.accept("int8", gate)
        progress.say(f"{title} passes: {describe(gate)}.")
        if EMBEDDING in outputs and EMBEDDING in fp32:
            cosines = _cosines(outputs[EMBEDDING], fp32[EMBEDDING])
            progress.say(
                f"The cosine similarity of int8's embeddings to FP32's is {cosines.mean():.4f} on "
                f"average, and {cosines.min():.4f} at worst."
            )
        return Int8Recipe(
            weights_sha256=writer.classifier.source.weights_sha256,
            layout=plan.layout,
            method=choice.method,
            gate=gate,
            float_layers=choice.float_layers,
            ranges=calibration.ranges[choice.method],
            gains=calibration.gains,
            means=calibration.means,
        )
    writer.remove("int8")
    return None


def _cosines(first: Floats, second: Floats) -> Floats:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines: Floats = np.vecdot(first, second) / np.maximum(lengths, 1e-30)
    return cosines


def add_from_recipe(
    writer: BundleWriter, model: onnx.ModelProto, file: Path, progress: Progress
) -> Int8Recipe | None:
    recipe = msgspec.json.decode(file.read_bytes(), type=Int8Recipe)
    plan = Plan(model)
    checksum = writer.classifier.source.weights_sha256
    if (recipe.weights_sha256, recipe.layout) != (checksum, plan.layout):
        progress.say(
            "No int8 variant: the stored ranges do not match the graph that this release of "
            "PyTorch exports. To calibrate new ones, add --calibrate IMAGE_DIR."
        )
        return None
    calibration = Calibration(recipe.gains, recipe.means, {recipe.method: recipe.ranges})
    _Quantizer(writer, plan, calibration).write(Choice(recipe.method, recipe.float_layers))
    writer.accept("int8", recipe.gate)
    left_float = _left_float(recipe.float_layers, plan)
    progress.say(f"int8 uses stored ranges{left_float}, which gave {describe(recipe.gate)}.")
    return recipe


def _left_float(layers: Sequence[int], plan: Plan) -> str:
    return f" and {len(layers)} of {len(plan.layers)} layers in floating point" if layers else ""


def keep_if_faster(writer: BundleWriter, min_speedup: float, progress: Progress) -> None:
    image = synthetic_images(1, writer.classifier.preprocessing)
    predictors = (writer.predictor(name, threads=1) for name in ("fp32", "int8"))
    fp32, int8 = milliseconds(*(functools.partial(each.run, image) for each in predictors))
    speedup = fp32 / int8
    progress.say(
        f"int8 is {writer.megabytes('int8'):.3g} MB against FP32's {writer.megabytes('fp32'):.3g} "
        f"MB, and is {speedup:.2f}x as fast ({int8:.3g} ms against {fp32:.3g} ms per image, on one "
        "core of this machine)."
    )
    if speedup < min_speedup:
        progress.say(
            f"No int8 variant: its speed-up has to reach {min_speedup:g}x. To keep it for another "
            "CPU, add --min-speedup 0."
        )
        writer.remove("int8")
