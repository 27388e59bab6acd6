"""Adds a draft network to a bundle, with a threshold that is chosen on images or was stored."""

import functools
import math
import shutil
from collections.abc import Container, Iterable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import onnx
from numpy.typing import NDArray

from convserve_models.bundle import Bundle
from convserve_models.bundle.manifest import Draft, DraftChoice, HeadName
from convserve_models.bundle.verdict import describe_draft
from convserve_models.errors import ModelError
from convserve_models.export.classifier import Classifier
from convserve_models.export.gate import ATTEMPTS, DEFAULT_AGREEMENT, run_gate
from convserve_models.export.samples import MIN_HELD_OUT, Sample, Samples
from convserve_models.export.timing import milliseconds
from convserve_models.export.writer import BundleWriter, synthetic_images
from convserve_models.inference.cores import usable_cores
from convserve_models.inference.devices import Devices
from convserve_models.inference.draft import DraftedPredictor
from convserve_models.inference.predictor import Answer, Predictor
from convserve_models.inference.session import LOGITS, Floats, Outputs
from convserve_models.progress import Progress


class _Answers(NamedTuple):
    outputs: Outputs
    passed_on: int


def check_fits(small: Bundle, classifier: Classifier, head: HeadName) -> None:
    """Raises ModelError unless the draft has the model's classes, head and channels."""
    draft_labels = small.manifest.labels
    problem = f"{small.manifest.name} can't be the draft"
    if len(draft_labels) != len(classifier.labels):
        raise ModelError(
            f"{problem}: it has {len(draft_labels)} classes, and the model has "
            f"{len(classifier.labels)}. Train a small network on the same classes."
        )
    for number, (theirs, ours) in enumerate(zip(draft_labels, classifier.labels, strict=True)):
        if theirs != ours:
            raise ModelError(
                f"{problem}: its class {number} is {theirs!r}, and the model's is {ours!r}. Both "
                "need the same classes in the same order. If only the names differ, export both "
                "with the same --labels."
            )
    if small.manifest.head != head:
        raise ModelError(
            f"{problem}: its head is a {small.manifest.head}, and the model's is a {head}. Export "
            "both with the same --head."
        )
    if small.manifest.preprocessing.channels != classifier.preprocessing.channels:
        raise ModelError(
            f"{problem}: one network takes grayscale images, and the other takes color. Both need "
            "the same --channels."
        )


def choose_draft(
    writer: BundleWriter,
    small: Bundle,
    samples: Samples,
    fp32: Outputs,
    min_agreement: float | None,
    min_speedup: float,
    progress: Progress,
) -> DraftChoice | None:
    """Chooses thresholds on half of the images, and checks them at the gate on the rest.

    `fp32` has FP32's outputs for the held-out images. Returns None if the draft fails or is slow.
    """
    head = writer.head
    main = writer.predictor(_fastest_on_cpu(writer.variants))
    draft = _predictor(small, usable_cores())

    def answers(threshold: float, images: Iterable[Sample]) -> _Answers:
        both = DraftedPredictor.of(
            main, writer.classifier.preprocessing, draft, small.manifest.preprocessing, threshold
        )
        return _run(both, images)

    spare = len(samples.held_out) - MIN_HELD_OUT
    split = min(spare, (len(samples.held_out) - len(samples.calibration)) // 2)
    choosing = samples.calibration + samples.held_out[:split]
    checking = samples.held_out[split:]
    exact = writer.outputs("fp32", samples.calibration)[LOGITS]
    reference = {LOGITS: np.concatenate([exact, fp32[LOGITS][:split]])}
    drafts = answers(-math.inf, progress.track(choosing, "Trying the draft")).outputs
    thresholds = _thresholds(
        head.certainty(drafts),
        head.agreement(drafts, reference),
        head.agreement(writer.outputs(main.precision, choosing), reference),
        DEFAULT_AGREEMENT if min_agreement is None else min_agreement,
    )

    labels = None if samples.labels is None else samples.labels[split:]
    reference = {LOGITS: fp32[LOGITS][split:]}
    for threshold in thresholds:
        outputs, passed_on = answers(threshold, progress.track(checking, "Checking the draft"))
        gate, failure = run_gate(head, reference, outputs, labels, min_agreement)
        choice = DraftChoice(threshold=threshold, passed_on=passed_on, gate=gate)
        title = f"The draft {small.manifest.name}, at a threshold of {threshold:g},"
        if failure:
            progress.say(f"{title} fails: {failure}. It {describe_draft(choice)}.")
            continue
        progress.say(f"{title} passes. It {describe_draft(choice)}.")
        return choice if _is_fast_enough(writer, small, choice, min_speedup, progress) else None
    progress.say(
        "No draft: it is too often confident of an answer that differs from the model's. Try more "
        "images, a better draft or a lower --min-agreement."
    )
    return None


def _thresholds(
    certainty: Floats,
    draft_agrees: NDArray[np.bool_],
    main_agrees: NDArray[np.bool_],
    min_agreement: float,
) -> list[float]:
    """The lowest thresholds at which agreement is 1, 2, ... standard errors above the minimum.

    A threshold that only just passed on these images would fail on half of all other samples.
    """
    order = np.argsort(-certainty)
    images = len(certainty)
    # The agreement if the draft answers its most confident image, its two most confident, etc.
    changes = np.cumsum(draft_agrees[order].astype(int) - main_agrees[order])
    agreement = (main_agrees.sum() + changes) / images
    error = math.sqrt(min_agreement * (1 - min_agreement) / images)
    thresholds = set()
    for margin in range(1, ATTEMPTS + 1):
        enough = agreement >= min(min_agreement + margin * error, main_agrees.mean())
        if enough.any():
            thresholds.add(float(f"{certainty[order][enough].min():.3g}"))
    return sorted(thresholds)


def _run(predictor: Predictor, samples: Iterable[Sample]) -> _Answers:
    logits, passed_on = [], 0
    for sample in samples:
        (answer,) = predictor.predict([sample.path.read_bytes()], [1])
        if not isinstance(answer, Answer):
            raise ModelError(f"{sample.path} can no longer be read. {answer}")
        logits.append(answer.output(LOGITS))
        passed_on += not answer.draft
    return _Answers({LOGITS: np.array(logits)}, passed_on)


def _is_fast_enough(
    writer: BundleWriter, small: Bundle, choice: DraftChoice, min_speedup: float, progress: Progress
) -> bool:
    main = writer.predictor(_fastest_on_cpu(writer.variants), threads=1)
    draft = _predictor(small, cores=1)
    main_ms, draft_ms = milliseconds(
        functools.partial(main.run, synthetic_images(1, writer.classifier.preprocessing)),
        functools.partial(draft.run, synthetic_images(1, small.manifest.preprocessing)),
    )
    together_ms = draft_ms + main_ms * choice.passed_on / choice.gate.images
    speedup = main_ms / together_ms
    progress.say(
        f"The draft gives a speed-up of {speedup:.2f}x ({together_ms:.3g} ms per image instead of "
        f"{main_ms:.3g} ms, on one core of this machine and without decoding)."
    )
    if speedup < min_speedup:
        progress.say(
            f"No draft: its speed-up has to reach {min_speedup:g}x. Try a smaller or more accurate "
            "draft, or a lower --min-speedup."
        )
    return speedup >= min_speedup


def add_stored_draft(writer: BundleWriter, small: Bundle, file: Path, progress: Progress) -> None:
    choice = msgspec.json.decode(file.read_bytes(), type=DraftChoice)
    add_draft(writer, small, choice)
    progress.say(
        f"The draft {small.manifest.name}, at a stored threshold, {describe_draft(choice)}."
    )


def add_draft(writer: BundleWriter, small: Bundle, choice: DraftChoice) -> None:
    """Copies the small network's fastest CPU variant into the bundle."""
    manifest = small.manifest
    precision = _fastest_on_cpu(manifest.variants)
    variant = manifest.variants[precision]
    writer.draft = draft = Draft(
        name=manifest.name,
        source=manifest.source,
        preprocessing=manifest.preprocessing,
        precision=precision,
        pixels_graph="draft.pixels.onnx",
        weights="draft.weights",
        known_pixels="known.draft.pixels.npy",
        known_logits="known.draft.npy",
        tolerance=variant.tolerance,
        **msgspec.structs.asdict(choice),
    )
    graph = onnx.load(small.folder / variant.pixels_graph, load_external_data=False)
    for entry in (entry for tensor in graph.graph.initializer for entry in tensor.external_data):
        if entry.key == "location":
            entry.value = draft.weights
    (writer.folder / draft.pixels_graph).write_bytes(graph.SerializeToString())
    shutil.copyfile(small.weights(precision), writer.folder / draft.weights)
    np.save(writer.folder / draft.known_pixels, small.known_pixels)
    np.save(writer.folder / draft.known_logits, small.known_logits[precision])


def _fastest_on_cpu(variants: Container[str]) -> str:
    return "int8" if "int8" in variants else "fp32"


def _predictor(small: Bundle, cores: int) -> Predictor:
    precision = "fast" if "int8" in small.manifest.variants else "fp32"
    return Devices("cpu", precision, cores).open(small)
