"""Errors about the user's files. Each message names the cause and the remedy."""


class DatasetError(ValueError):
    """A folder of images or a file of labels can't be used."""


class CredentialsError(ValueError):
    """A key or certificate can't be used. The message never quotes its contents."""
