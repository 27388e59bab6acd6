"""What a model needs from the device that it runs on."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from convserve_models.bundle import Bundle
from convserve_models.imaging import ImageSource
from convserve_models.runtime import Logits
from convserve_server.decoder_pool import DecoderPool
from convserve_server.decoding import Failures

Input = ImageSource | NDArray[np.float32]  # An image, or one already preprocessed.


class Inference(NamedTuple):
    logits: Logits | None  # A row for each image that did not fail, in order, or None if all did.
    failures: Failures
    decoded_at: float  # By time.perf_counter.


class Engine(Protocol):
    """Checked against its known answers, and warm, once constructed. Safe to share by threads."""

    device: str
    precision: str
    max_batch: int
    max_workers: int  # How many batches it pays to have under way at once.

    def infer(self, inputs: Sequence[Any], /, alone: bool) -> Inference:
        """Takes tensors if its bundle was opened for them, and otherwise images.

        `alone` says that nothing else is running or waiting.
        """

    def check(self) -> None:
        """Raises unless it still gives its known answers."""


def network_input(
    inputs: Sequence[Any], bundle: Bundle, decoders: DecoderPool, alone: bool
) -> tuple[NDArray[Any], Failures]:
    if bundle.takes_tensors:
        return np.array(inputs), {}
    return decoders.decode(inputs, bundle.manifest.preprocessing, alone)
