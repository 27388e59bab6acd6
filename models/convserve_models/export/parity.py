"""Checks the saved FP32 graphs against the network that they were exported from."""

import numpy as np

from convserve_models.bundle.manifest import HeadName
from convserve_models.errors import ModelError, summary
from convserve_models.export.writer import BundleWriter, synthetic_images
from convserve_models.imaging import normalised
from convserve_models.inference.heads import log_softmax
from convserve_models.inference.network import logit_distance
from convserve_models.inference.session import LOGITS, MAX_BATCH, Floats

BATCH_SIZES = (1, 3, MAX_BATCH)
_DISTINCT_IMAGES = 5  # Larger batches repeat them, so the source has few images to run.
_LARGEST_LOGIT = 6  # Beyond this, a logit can't be recovered accurately from a float32 sigmoid.
_MIN_LOG_PROBABILITY = -60  # Not far below this, probabilities underflow to zero.


def check_against_source(writer: BundleWriter, cut: HeadName | None) -> float:
    """Returns the largest logit distance, or raises ModelError if it is over the FP32 tolerance.

    `cut` is the source's final softmax or sigmoid, which was removed from the graphs.
    """
    softmax_cut = cut == "softmax"
    classifier = writer.classifier
    recipe = classifier.preprocessing
    source = classifier.network.reference
    tolerance = writer.variants["fp32"].tolerance
    pixels = synthetic_images(_DISTINCT_IMAGES, recipe)
    floats = normalised(pixels, recipe)
    # One at a time, so that an answer which depends on the rest of its batch is caught.
    reference = np.array([classifier.scores(image) for image in floats])
    if np.isnan(reference).any() or (np.isinf(reference).any() and not softmax_cut):
        raise ModelError(f"The network gives NaN or infinity in {source}. Check its weights.")
    if cut == "sigmoid":
        bounded = reference.clip(1e-6, 1 - 1e-6)
        reference = np.log(bounded / (1 - bounded))
    elif (
        reference.shape[1] > 1
        and (reference >= 0).all()
        and np.allclose(reference.sum(axis=1), 1, atol=1e-4)
    ):
        if not softmax_cut:
            raise ModelError(
                "The network gives probabilities, but its last step is not a softmax that export "
                "can remove, so the server would apply a second one. Change the network to return "
                "its logits."
            )
        reference = np.log(reference.clip(min=np.exp(_MIN_LOG_PROBABILITY)))

    def distance(logits: Floats, expected: Floats) -> float:
        if softmax_cut:
            logits, expected = (
                v.clip(min=_MIN_LOG_PROBABILITY) for v in (log_softmax(logits), expected)
            )
        elif cut:
            logits, expected = (v.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT) for v in (logits, expected))
        return logit_distance(logits, expected)

    # The two graphs differ only in their input steps, so only one needs to run the large batch.
    distances = []
    for predictor, inputs, sizes in (
        (writer.predictor("fp32", tensors=True), floats, BATCH_SIZES[:-1]),
        (writer.predictor("fp32"), pixels, BATCH_SIZES),
    ):
        for size in sizes:
            rows = np.arange(size) % _DISTINCT_IMAGES
            try:
                logits = predictor.run(inputs[rows])[LOGITS].reshape(reference[rows].shape)
            except Exception as error:  # onnxruntime's errors share no base class.
                raise ModelError(
                    f"The exported network fails at batch size {size}: {summary(error)}. Nothing "
                    f"was written. {classifier.network.advice}"
                ) from error
            distances.append(distance(logits, reference[rows]))
            if not distances[-1] <= tolerance:
                raise ModelError(
                    f"At batch size {size} the exported network's logits differ from {source}'s by "
                    f"{distances[-1]:.2g}, and only {tolerance:g} is allowed. Nothing was written. "
                    f"{classifier.network.advice}"
                )
    return max(distances)
