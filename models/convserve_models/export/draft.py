"""Adding a draft network to a bundle: from images, or with a threshold that was chosen earlier."""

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
from convserve_models.export.gate import ATTEMPTS, DEFAULT_AGREEMENT, judge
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
    theirs, ours = small.manifest.labels, classifier.labels
    problem = f"{small.manifest.name} can't be the draft"
    if len(theirs) != len(ours):
        raise ModelError(
            f"{problem}: it has {len(theirs)} classes, and the model has {len(ours)}. Train a "
            "small network on the same classes."
        )
    for number, (their, our) in enumerate(zip(theirs, ours, strict=True)):
        if their != our:
            raise ModelError(
                f"{problem}: its class {number} is {their!r}, and the model's is {our!r}. Both "
                "need the same classes, in the same order. If they have, give both the same "
                "--labels."
            )
    if small.manifest.head != head:
        raise ModelError(f"{problem}: its head is a {small.manifest.head}. Check each --head.")
    if small.manifest.preprocessing.channels != classifier.preprocessing.channels:
        raise ModelError(f"{problem}: one of the two takes grey pictures, and the other colour.")


def choose_draft(
    writer: BundleWriter,
    small: Bundle,
    samples: Samples,
    fp32: Outputs,
    min_agreement: float | None,
    min_speedup: float,
    progress: Progress,
) -> DraftChoice | None:
    """Picks thresholds on half of the images, and judges on the rest.

    `fp32` has the answers for the held-out images.
    """
    head, real = writer.head, writer.predictor(_fast(writer.variants))
    recipes = writer.classifier.preprocessing, small.manifest.preprocessing
    draft = _predictor(small, usable_cores())

    def answers(threshold: float, images: Iterable[Sample]) -> _Answers:
        return _run(DraftedPredictor.of(real, recipes[0], draft, recipes[1], threshold), images)

    spare = len(samples.held_out) - MIN_HELD_OUT
    split = min(spare, (len(samples.held_out) - len(samples.calibration)) // 2)
    picking, judging = samples.calibration + samples.held_out[:split], samples.held_out[split:]
    exact = writer.outputs("fp32", samples.calibration)[LOGITS]
    reference = {LOGITS: np.concatenate([exact, fp32[LOGITS][:split]])}
    drafts = answers(-math.inf, progress.track(picking, "Trying the draft")).outputs
    thresholds = _thresholds(
        head.certainty(drafts),
        head.agreement(drafts, reference),
        head.agreement(writer.outputs(real.precision, picking), reference),
        DEFAULT_AGREEMENT if min_agreement is None else min_agreement,
    )

    labels = None if samples.labels is None else samples.labels[split:]
    reference = {LOGITS: fp32[LOGITS][split:]}
    for threshold in thresholds:
        outputs, passed_on = answers(threshold, progress.track(judging, "Checking the draft"))
        gate, failure = judge(head, reference, outputs, labels, min_agreement)
        choice = DraftChoice(threshold=threshold, passed_on=passed_on, gate=gate)
        title = f"The draft {small.manifest.name}, at a threshold of {threshold:g},"
        if failure:
            progress.say(f"{title} fails: {failure}. It {describe_draft(choice)}.")
            continue
        progress.say(f"{title} passes. It {describe_draft(choice)}.")
        return choice if _pays(writer, small, choice, min_speedup, progress) else None
    progress.say(
        "No draft: it is too often sure of another answer than the model's. Try more images, a "
        "better draft or a lower --min-agreement."
    )
    return None


def _thresholds(
    certainty: Floats,
    draft_agrees: NDArray[np.bool_],
    real_agrees: NDArray[np.bool_],
    least_agreement: float,
) -> list[float]:
    """The lowest at which agreement is one standard error above what is asked, then two, and so on.

    A threshold that only just passed here would fail on half of all other samples.
    """
    order, images = np.argsort(-certainty), len(certainty)
    # The draft takes the surest picture, then the two surest, and so on.
    changes = np.cumsum(draft_agrees[order].astype(int) - real_agrees[order])
    agreement = (real_agrees.sum() + changes) / images
    error = math.sqrt(least_agreement * (1 - least_agreement) / images)
    thresholds = set()
    for margin in range(1, ATTEMPTS + 1):
        enough = agreement >= min(least_agreement + margin * error, real_agrees.mean())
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


def _pays(
    writer: BundleWriter, small: Bundle, choice: DraftChoice, least: float, progress: Progress
) -> bool:
    networks = (
        (writer.predictor(_fast(writer.variants), threads=1), writer.classifier.preprocessing),
        (_predictor(small, cores=1), small.manifest.preprocessing),
    )
    real, draft = milliseconds(
        *(functools.partial(each.run, synthetic_images(1, recipe)) for each, recipe in networks)
    )
    together = draft + real * choice.passed_on / choice.gate.images
    progress.say(
        f"The draft gives a speed-up of {real / together:.2f}x ({together:.3g} ms against "
        f"{real:.3g} ms an image on one core here, without decoding)."
    )
    if real / together < least:
        progress.say(f"No draft: it has to reach {least:g}x. Try a smaller or a better one.")
    return real / together >= least


def add_stored_draft(writer: BundleWriter, small: Bundle, file: Path, progress: Progress) -> None:
    choice = msgspec.json.decode(file.read_bytes(), type=DraftChoice)
    add_draft(writer, small, choice)
    progress.say(
        f"The draft {small.manifest.name}, at a stored threshold, {describe_draft(choice)}."
    )


def add_draft(writer: BundleWriter, small: Bundle, choice: DraftChoice) -> None:
    """Copies the small network's fastest CPU variant into the bundle."""
    manifest, precision = small.manifest, _fast(small.manifest.variants)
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


def _fast(variants: Container[str]) -> str:
    return "int8" if "int8" in variants else "fp32"


def _predictor(small: Bundle, cores: int) -> Predictor:
    precision = "fast" if "int8" in small.manifest.variants else "fp32"
    return Devices("cpu", precision, cores).open(small)
