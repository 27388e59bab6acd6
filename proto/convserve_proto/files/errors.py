"""Why a user's file can't be used. Each message names the cause and the remedy."""


class DatasetError(ValueError):
    """A folder of images or a file of labels."""


class CredentialsError(ValueError):
    """Keys or certificates. The message never quotes them."""
