"""Failures that a user can mend. Each message names the cause and, where there is one, the cure."""


class ModelError(Exception):
    """Weights, a bundle, a data set or a device can't be used."""


class ImageError(Exception):
    """One image can't be read."""
