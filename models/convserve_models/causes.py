"""Quoting another library's failure in a message of ours."""


def summary(error: BaseException) -> str:
    """The first line of the error that began the chain."""
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
