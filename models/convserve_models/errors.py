"""Failures that a user can mend. Each message names the cause and, where there is one, the cure."""


class ModelError(Exception):
    """Weights, a bundle, a data set or a device can't be used."""


class ImageError(Exception):
    """One image can't be read."""


class PutOffError(Exception):
    """A large picture was not decoded, as its caller asked."""


class DecoderError(Exception):
    """Decoding one image failed through no known fault of the image. The log has the cause."""


def summary(error: BaseException) -> str:
    """The first line of the error that began the chain."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
