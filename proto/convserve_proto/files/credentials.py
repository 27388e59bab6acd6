"""API keys and PEM files, read in one way by the server and the client."""

import os
import re
import ssl
from pathlib import Path

from convserve_proto.files.errors import CredentialsError

KEY_VARIABLE = "CONVSERVE_API_KEY"
_MAX_FILE_BYTES = 4 * 2**20
# What a header can carry. Quotes are left out, as they are a shell's or an env file's.
_KEY = re.compile(r"[!#-&(-+\--~]{1,4096}")

StrPath = str | os.PathLike[str]


def read_keys(file: Path | None) -> list[str]:
    """From the file if one is given, or else from the environment. Empty if neither is there."""
    if file:
        return parse_keys(_read(file), str(file))
    if KEY_VARIABLE in os.environ:
        return parse_keys(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    return []


def parse_keys(text: str, origin: str) -> list[str]:
    """Keys are separated by line ends or commas. Having none is an error, never an open door."""
    keys = []
    for number, line in enumerate(text.splitlines(), start=1):
        if not line.lstrip().startswith("#"):
            keys += (found := [key.strip() for key in line.split(",") if key.strip()])
            if not all(map(_KEY.fullmatch, found)):
                raise CredentialsError(
                    f"Line {number} of {origin} is not an API key. Write a key in ASCII letters, "
                    "digits and punctuation, with no spaces or quotes."
                )
    if not keys:
        raise CredentialsError(f"{origin} holds no API key. Put one there, or leave it out.")
    return keys


def read_pem(file: StrPath | None) -> bytes | None:
    return None if file is None else _read(Path(file)).encode()


def tls_context(
    purpose: ssl.Purpose, ca: StrPath | None, cert: StrPath | None, key: StrPath | None
) -> ssl.SSLContext:
    """For HTTP. It also serves to check the files for gRPC, which would not say what is wrong."""
    if (cert is None) != (key is None):
        raise CredentialsError("A TLS certificate and its key go together. Give both.")
    try:
        authorities = None if ca is None else _read(Path(ca)) or "empty"
        context = ssl.create_default_context(purpose, cadata=authorities)
    except (ssl.SSLError, TypeError) as error:
        raise CredentialsError(f"{ca} holds no PEM certificate. Give the authority's.") from error
    if cert is not None:
        try:
            context.load_cert_chain(cert, key, password="")  # Or OpenSSL would prompt for one.
        except OSError as error:
            raise CredentialsError(
                f"{cert} and {key} are not a PEM certificate and its own unencrypted key "
                f"({error.strerror}). Check both files."
            ) from error
    return context


def _read(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig") as text:
            if len(content := text.read(_MAX_FILE_BYTES + 1)) <= _MAX_FILE_BYTES:
                return content
    except UnicodeDecodeError:
        raise CredentialsError(
            f"{file} is not UTF-8 text. Save it as such (PEM, not DER)."
        ) from None
    except OSError as error:
        raise CredentialsError(f"Can't read {file}: {error.strerror}. Check the path.") from error
    raise CredentialsError(f"{file} is over {_MAX_FILE_BYTES >> 20} MiB. Check the path.")
