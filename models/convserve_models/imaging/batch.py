"""Decoding a batch, in the calling thread or in a helper process."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.errors import ImageError, PutOffError
from convserve_models.imaging import Pixels, assemble, decode
from convserve_proto import ImageSource

log = logging.getLogger(__name__)

# By place in the batch: what is wrong with the image, or None if the fault is ours.
Failures = dict[int, str | None]
PUT_OFF = "put off"  # In place of a cause, for a PutOffError.


class Decoded(NamedTuple):
    pixels: Pixels  # A row for each image that did not fail.
    failures: Failures


def decode_batch(images: Sequence[ImageSource], recipe: Preprocessing) -> Decoded:
    decoded, failures = [], Failures()
    for number, image in enumerate(images):
        with recording_failure(failures, number):
            decoded.append(decode(image, recipe))
    return Decoded(assemble(decoded, recipe), failures)


@contextlib.contextmanager
def recording_failure(failures: Failures, number: int) -> Iterator[None]:
    """So that an image fails alone."""
    try:
        yield
    except ImageError as error:
        failures[number] = str(error)
    except PutOffError:
        failures[number] = PUT_OFF
    except Exception:
        log.exception("Decoding an image failed.")
        failures[number] = None
