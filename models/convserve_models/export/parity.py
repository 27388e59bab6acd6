"""Running the saved FP32 graphs against PyTorch."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from convserve_models.errors import ModelError
from convserve_models.export.draft import Draft, synthetic_images
from convserve_models.runtime import MAX_BATCH, logit_distance

BATCH_SIZES = (1, 3, MAX_BATCH)
_DISTINCT_IMAGES = 5  # Larger batches repeat them, which spares PyTorch most of the work.


def check_against_pytorch(draft: Draft) -> float:
    """Returns the largest distance, or raises if it is past the FP32 tolerance."""
    classifier, variant = draft.classifier, draft.variants["fp32"]
    recipe = classifier.preprocessing
    pixels = synthetic_images(_DISTINCT_IMAGES, recipe)
    floats = ((pixels / 255 - recipe.mean) / recipe.std).transpose(0, 3, 1, 2).astype(np.float32)
    with torch.inference_mode():
        # One at a time, so that an answer which depends on the rest of its batch is caught.
        reference = torch.cat(
            [classifier.network(torch.from_numpy(x[None])) for x in floats]
        ).numpy()
    if not np.isfinite(reference).all():
        raise ModelError("The network gives NaN or infinity in PyTorch. Check its weights.")

    # The two graphs differ only in their entry, so one of them runs the large batch.
    checks: dict[str, tuple[NDArray[Any], tuple[int, ...]]] = {
        variant.plain_graph: (floats, BATCH_SIZES[:-1]),
        variant.pixels_graph: (pixels, BATCH_SIZES),
    }
    distances = []
    for file, (inputs, sizes) in checks.items():
        session = draft.session("fp32", (draft.folder / file).read_bytes())
        for size in sizes:
            rows = np.arange(size) % _DISTINCT_IMAGES
            distances.append(logit_distance(session.run(inputs[rows]), reference[rows]))
            if not distances[-1] <= variant.tolerance:
                raise ModelError(
                    f"At batch size {size} the exported network's logits are {distances[-1]:.2g} "
                    f"from PyTorch's, and {variant.tolerance:g} is allowed. Nothing was written. "
                    "Look for randomness, or for steps that depend on the batch or on its values."
                )
    return max(distances)
