"""What a model needs from the device that it runs on."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from convserve_models.imaging import ImageSource
from convserve_models.runtime import Logits
from convserve_server.decoding import Failures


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

    def infer(self, images: Sequence[ImageSource], alone: bool) -> Inference:
        """`alone` says that nothing else is running or waiting."""

    def check(self) -> None:
        """Raises unless it still gives its known answers."""
