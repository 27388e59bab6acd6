"""Running the saved FP32 graphs against the network that they came from."""

import numpy as np

from convserve_models.bundle.manifest import HeadName
from convserve_models.errors import ModelError, summary
from convserve_models.export.writer import BundleWriter, synthetic_images
from convserve_models.imaging import normalised
from convserve_models.inference.heads import log_softmax
from convserve_models.inference.network import logit_distance
from convserve_models.inference.session import LOGITS, MAX_BATCH, Floats

BATCH_SIZES = (1, 3, MAX_BATCH)
_DISTINCT_IMAGES = 5  # Larger batches repeat them, which spares the source most of the work.
_LARGEST_LOGIT = 6  # Past this, a sigmoid in float32 no longer tells its logit exactly enough.
_LEAST_LOG = -60  # Probabilities soon underflow below this, and their logits are lost.


def check_against_source(writer: BundleWriter, cut: HeadName | None) -> float:
    """Returns the largest distance, or raises if it is past the FP32 tolerance.

    `cut` is the source's last step, which the graphs lack.
    """
    softmax_cut = cut == "softmax"
    classifier, variant = writer.classifier, writer.variants["fp32"]
    recipe, source = classifier.preprocessing, classifier.network.reference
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
                "The network gives probabilities, but its last step is not a softmax that could "
                "be cut off, and the server would add a second. Export it up to its logits."
            )
        reference = np.log(reference.clip(min=np.exp(_LEAST_LOG)))

    def distance(logits: Floats, expected: Floats) -> float:
        if softmax_cut:
            logits, expected = (v.clip(min=_LEAST_LOG) for v in (log_softmax(logits), expected))
        elif cut:
            logits, expected = (v.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT) for v in (logits, expected))
        return logit_distance(logits, expected)

    # The two graphs differ only in their entry, so one of them runs the large batch.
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
            if not distances[-1] <= variant.tolerance:
                raise ModelError(
                    f"At batch size {size} the exported network's logits are {distances[-1]:.2g} "
                    f"from {source}'s, and {variant.tolerance:g} is allowed. Nothing was written. "
                    f"{classifier.network.advice}"
                )
    return max(distances)
