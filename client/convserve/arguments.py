"""The defaults and argument checks that the clients and a loaded model share."""

import os

DEFAULT_TIMEOUT = 30.0
READY_TIMEOUT = 60.0


def check_query(version: int | None, top_k: int) -> None:
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}.")
    if version is not None and not 0 < version < 2**32:
        raise ValueError(f"version must be between 1 and {2**32 - 1}, not {version}.")


def check_iterable(images: object) -> None:
    if isinstance(images, str | bytes | os.PathLike):
        raise TypeError("classify_many takes an iterable of images. For one image, use classify.")
