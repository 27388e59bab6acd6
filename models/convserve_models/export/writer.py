"""Writes a bundle's files, and runs the variants that have been written so far."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np
import onnx

from convserve_models.bundle import MANIFEST_FILE, sha256_of
from convserve_models.bundle.manifest import (
    Draft,
    GateResult,
    HeadName,
    Manifest,
    Preprocessing,
    Variant,
)
from convserve_models.export.classifier import Classifier
from convserve_models.export.graph.forms import (
    add_embedding,
    save_weights,
    with_outputs,
    with_pixel_entry,
)
from convserve_models.export.samples import Sample
from convserve_models.imaging import Pixels
from convserve_models.imaging.pool import IN_THREAD
from convserve_models.imaging.view import resample, whole_view
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.cpu import CpuEngine
from convserve_models.inference.engine import ImageDecoder, TensorStacker
from convserve_models.inference.heads import HEADS
from convserve_models.inference.predictor import Predictor
from convserve_models.inference.session import LOGITS, Outputs, Session

# The allowed `logit_distance` from the known answers, and for FP32 also from the source's output.
# CPUs round the rescaling between int8 layers differently, and later layers amplify the difference.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.05, "int8": 0.25}

# Converts a plain graph to one that takes uint8 pixels.
Entry = Callable[[onnx.ModelProto, Preprocessing], onnx.ModelProto]

_KNOWN_PIXELS_FILE = "known.pixels.npy"
_KNOWN_IMAGES = 2


def synthetic_images(count: int, recipe: Preprocessing) -> Pixels:
    """Makes seeded random blotches at several scales, which activate layers much as a photo does.

    Every second image is pure black and white, which is the most likely to overflow integers.
    """
    random = np.random.default_rng(0)

    def blotches(side: int) -> Pixels:
        coarse = random.integers(0, 256, (side, side, recipe.channels), np.uint8)
        return resample(coarse, whole_view(side, side, recipe.width, recipe.height, "bicubic"))

    means = [np.mean([blotches(side) for side in (3, 9, 27)], axis=0) for _ in range(count)]
    images = np.array(means, np.uint8)
    images[1::2] = np.where(images[1::2, ..., :1] < 128, 0, 255)
    return images


def _stem(precision: str) -> str:
    return "model" if precision == "fp32" else f"model.{precision}"


class BundleWriter:
    def __init__(self, folder: Path, classifier: Classifier, head: HeadName) -> None:
        self.folder = folder
        self.classifier = classifier
        self.head_name = head
        self.head = HEADS[head]
        self.variants: dict[str, Variant] = {}
        self.draft: Draft | None = None

    def add(self, precision: str, model: onnx.ModelProto, entry: Entry = with_pixel_entry) -> None:
        weights = f"{_stem(precision)}.weights"
        self.add_graphs(precision, save_weights(model, self.folder / weights), weights, entry)

    def add_graphs(
        self, precision: str, plain: onnx.ModelProto, weights: str, entry: Entry = with_pixel_entry
    ) -> None:
        """Adds a variant whose graph refers to a weights file that is already in the bundle."""
        variant = self.variants[precision] = Variant(
            plain_graph=f"{_stem(precision)}.onnx",
            pixels_graph=f"{_stem(precision)}.pixels.onnx",
            weights=weights,
            # A CPU can't produce a GPU's fp16 answers, so fp16 is checked against FP32's.
            known_logits=f"known.{'fp32' if precision == 'fp16' else precision}.npy",
            tolerance=TOLERANCES[precision],
        )
        for_pixels = entry(plain, self.classifier.preprocessing)
        add_embedding(for_pixels.graph)
        (self.folder / variant.plain_graph).write_bytes(plain.SerializeToString())
        (self.folder / variant.pixels_graph).write_bytes(for_pixels.SerializeToString())

    def accept(self, precision: str, gate: GateResult) -> None:
        self.variants[precision] = msgspec.structs.replace(self.variants[precision], gate=gate)

    def remove(self, precision: str) -> None:
        variant = self.variants.pop(precision)
        shared = {other.weights for other in self.variants.values()}
        for name in {variant.plain_graph, variant.pixels_graph, variant.weights} - shared:
            (self.folder / name).unlink()

    def outputs(self, precision: str, samples: Iterable[Sample]) -> Outputs:
        return self.predictor(precision).run_each(sample.pixels() for sample in samples)

    def megabytes(self, precision: str) -> float:
        return (self.folder / self.variants[precision].weights).stat().st_size / 1e6

    def predictor(
        self,
        precision: str,
        *,
        outputs: Sequence[str] = (),
        tensors: bool = False,
        threads: int = 0,
    ) -> Predictor:
        """Loads a saved variant. `outputs` names inner tensors to return instead of the logits."""
        variant = self.variants[precision]
        for_pixels = variant.pixels_graph if outputs else variant.graph_for("cpu")
        file = self.folder / (variant.plain_graph if tensors else for_pixels)
        graph = with_outputs(file, outputs) if outputs else file.read_bytes()
        session = Session(graph, self.folder / variant.weights, threads or usable_cores())
        recipe = self.classifier.preprocessing
        decoder = TensorStacker() if tensors else ImageDecoder(recipe, IN_THREAD)
        return Predictor(precision, decoder, CpuEngine(session), self.head)

    def finish(self, name: str) -> None:
        """Writes the known answers, and then the manifest."""
        pixels = synthetic_images(_KNOWN_IMAGES, self.classifier.preprocessing)
        np.save(self.folder / _KNOWN_PIXELS_FILE, pixels)
        for precision, variant in self.variants.items():
            if not (file := self.folder / variant.known_logits).exists():
                np.save(file, self.predictor(precision).run_each(pixels)[LOGITS])
        # Readers of format 1 would silently ignore these two settings.
        needs_format_2 = (
            self.head_name != "softmax" or self.classifier.preprocessing.crop_rounding != "nearest"
        )
        manifest = Manifest(
            format_version=2 if needs_format_2 else 1,
            name=name,
            source=self.classifier.source,
            preprocessing=self.classifier.preprocessing,
            variants=self.variants,
            head=self.head_name,
            draft=self.draft,
            known_pixels=_KNOWN_PIXELS_FILE,
            sha256={path.name: sha256_of(path) for path in sorted(self.folder.iterdir())},
            labels=self.classifier.labels,
        )
        (self.folder / MANIFEST_FILE).write_bytes(
            msgspec.json.format(msgspec.json.encode(manifest))
        )
