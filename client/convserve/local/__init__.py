"""Runs a model in the caller's own process, with the same methods as the client."""

import contextlib
import functools
import os
import weakref
from collections.abc import Generator, Iterable, Iterator
from typing import TYPE_CHECKING, Literal, Self, overload

from convserve.arguments import DEFAULT_TIMEOUT, READY_TIMEOUT, check_iterable, check_query
from convserve.errors import ConvserveError, ModelNotFoundError
from convserve.images import ImageLike
from convserve.results import ModelInfo, Result
from convserve_models.choices import check_device, check_precision, require
from convserve_models.errors import ModelError
from convserve_proto import DEFAULT_TOP_K

if TYPE_CHECKING:
    from convserve.local.runner import Runner


def load(
    model: str | os.PathLike[str],
    *,
    precision: str = "fp32",
    device: str = "auto",
    version: int | None = None,
) -> "LocalModel":
    """Loads a bundle, a built-in model, or one version from a model's folder of versions.

    Without `version`, it loads the one that a server would use by default. `precision` and `device`
    mean the same as in `convserve serve`.
    """
    return LocalModel(os.fspath(model), check_precision(precision), check_device(device), version)


class LocalModel:
    """What `load` returns. It has the methods of `Client`, and is safe to share between threads."""

    def __init__(self, model: str, precision: str, device: str, version: int | None) -> None:
        with _own_errors():
            require("cpu")
            from convserve.local.finding import find_model
            from convserve.local.runner import Runner

            self._open = functools.partial(Runner, find_model(model, version), precision, device)
        self._runners: dict[int, Runner] = {}  # By process: threads don't survive a fork.
        self._close = weakref.finalize(self, _close, self._runners)
        self._runner()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Frees the model's memory and threads."""
        self._close()

    def wait_ready(self, timeout: float = READY_TIMEOUT) -> None:
        """Returns at once, since `load` does not return before the model is ready."""
        self._runner()

    def list_models(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> list[ModelInfo]:
        return [self._runner().info]

    def labels(
        self,
        model: str | None = None,
        *,
        version: int | None = None,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> list[str]:
        """Returns the class names, in class order."""
        return [*self._runner(model, version).labels]

    def classify(
        self,
        image: ImageLike,
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        embedding: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
    ) -> Result:
        """Classifies one image: a path, bytes, a binary file, a PIL image or a uint8 array."""
        (result,) = self.classify_many(
            [image], model, version=version, top_k=top_k, embedding=embedding, timeout=timeout
        )
        return result

    @overload
    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        embedding: bool = ...,
        timeout: float | None = ...,
        return_exceptions: Literal[False] = ...,
    ) -> Generator[Result, None, None]: ...

    @overload
    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = ...,
        *,
        version: int | None = ...,
        top_k: int = ...,
        embedding: bool = ...,
        timeout: float | None = ...,
        return_exceptions: bool,
    ) -> Generator[Result | ConvserveError, None, None]: ...

    def classify_many(
        self,
        images: Iterable[ImageLike],
        model: str | None = None,
        *,
        version: int | None = None,
        top_k: int = DEFAULT_TOP_K,
        embedding: bool = False,
        timeout: float | None = DEFAULT_TIMEOUT,
        return_exceptions: bool = False,
    ) -> Generator[Result | ConvserveError, None, None]:
        """Yields a result for each image, in order. It reads far enough ahead to use every core.

        An invalid image raises its error when its turn comes. With `return_exceptions`, the error
        is yielded instead. `timeout` limits the wait for each result.
        """
        check_iterable(images)
        check_query(version, top_k)

        def outcomes() -> Generator[Result | ConvserveError, None, None]:
            runner = self._runner(model, version)  # Holding `self` keeps the model open.
            if embedding:
                with _own_errors():
                    runner.predictor.check_embeddings(runner.info.name)
            yield from runner.classify(images, top_k, embedding, timeout, return_exceptions)

        return outcomes()

    def _runner(self, model: str | None = None, version: int | None = None) -> "Runner":
        if not self._close.alive:
            raise ConvserveError("The model has been closed. Load it again.")
        if (pid := os.getpid()) not in self._runners:
            with _own_errors():
                self._runners[pid] = self._open()
        runner = self._runners[pid]
        name, loaded = runner.info.name, runner.info.version
        if model and model != name:
            raise ModelNotFoundError(f"There is no model {model!r}. The loaded model is {name}.")
        if version and version != loaded:
            raise ModelNotFoundError(
                f"Version {loaded} of {name} is loaded, not version {version}."
            )
        return runner


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except (ModelError, OSError) as error:
        raise ConvserveError(str(error)) from error


def _close(runners: dict[int, "Runner"]) -> None:
    if runner := runners.pop(os.getpid(), None):
        runner.close()
