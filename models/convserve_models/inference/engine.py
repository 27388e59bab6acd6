"""The two things that a device provides: a way to get a batch onto it, and a way to run it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging.batch import Failures
from convserve_models.imaging.pool import DecoderPool
from convserve_models.inference.session import Floats, Outputs
from convserve_proto import ImageSource

Array = NDArray[Any]  # A batch of the network's inputs, in the host's memory.


class Decoder(Protocol):
    """Makes batches in the form that its engine takes. Each is valid inside its `with` block.

    Here and below, `alone` says that nothing else is running or waiting.
    """

    def decode(
        self, inputs: Sequence[Any], /, alone: bool
    ) -> AbstractContextManager[tuple[Any, Failures]]:
        """The batch has a row for each input that did not fail, in order."""

    def place(self, array: Array, /) -> AbstractContextManager[Any]: ...


class Engine(Protocol):
    """Safe to share by threads."""

    device: str
    outputs: Sequence[str]
    max_batch: int
    max_workers: int  # How many batches it pays to have under way at once.
    # A batch size and an `alone` for each way in which it runs, so that all can be checked.
    modes: Sequence[tuple[int, bool]]

    def run(self, batch: Any, /, alone: bool) -> Outputs: ...


class _OnHost:
    def place(self, array: Array) -> AbstractContextManager[Array]:
        return nullcontext(array)


@dataclass(frozen=True)
class ImageDecoder(_OnHost):
    recipe: Preprocessing
    pool: DecoderPool

    def decode(
        self, images: Sequence[ImageSource], alone: bool
    ) -> AbstractContextManager[tuple[Array, Failures]]:
        return nullcontext(self.pool.decode(images, self.recipe, alone))


class TensorStacker(_OnHost):
    """For inputs that the caller has preprocessed."""

    def decode(
        self, tensors: Sequence[Floats], alone: bool
    ) -> AbstractContextManager[tuple[Array, Failures]]:
        return nullcontext((np.array(tensors), {}))
