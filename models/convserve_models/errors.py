"""Errors that a user can fix. Each message names the cause and, if there is one, the remedy."""

from collections.abc import Sequence


class ModelError(Exception):
    """Weights, a bundle, a data set or a device can't be used."""


class ImageError(Exception):
    """One image can't be read."""


class PutOffError(Exception):
    """A large image was not decoded, because the caller asked to postpone large images."""


class DecoderError(Exception):
    """The decoder failed on an image that may well be valid. The cause is in the log."""


def summary(error: BaseException) -> str:
    """Returns the first line of the root cause's message, without a final period."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def first_few(names: Sequence[str]) -> str:
    """Lists the first three names for a message, and counts the rest."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
