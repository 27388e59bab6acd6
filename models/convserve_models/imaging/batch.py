"""Decoding a batch, in the calling thread or in a helper process."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ImageError
from convserve_models.imaging import PROCESS_BUDGET, Pixels, assemble, decode
from convserve_models.imaging.budget import NoBudgetError, PixelBudget
from convserve_proto import ImageSource

log = logging.getLogger(__name__)

# By place in the batch: what is wrong with the image, or None if the fault is ours.
Failures = dict[int, str | None]


class Decoded(NamedTuple):
    pixels: Pixels  # A row for each image that did not fail.
    failures: Failures


def decode_batch(
    images: Sequence[ImageSource], recipe: Preprocessing, budget: PixelBudget = PROCESS_BUDGET
) -> Decoded:
    decoded, failures = [], Failures()
    for number, image in enumerate(images):
        with recording_failure(failures, number):
            decoded.append(decode(image, recipe, budget))
    return Decoded(assemble(decoded, recipe), failures)


@contextlib.contextmanager
def recording_failure(failures: Failures, number: int) -> Iterator[None]:
    """So that an image fails alone."""
    try:
        yield
    except ImageError as error:
        failures[number] = str(error)
    except NoBudgetError:
        raise
    except Exception:
        log.exception("Decoding an image failed.")
        failures[number] = None
