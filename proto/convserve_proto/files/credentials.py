"""Reads API keys and PEM files, for both the server and the client."""

import os
import re
import ssl
from pathlib import Path

from convserve_proto.files.errors import CredentialsError

KEY_VARIABLE = "CONVSERVE_API_KEY"
_MAX_FILE_BYTES = 4 * 2**20
# The characters that a header can carry, except quotes, which would be left over from an env file.
_KEY = re.compile(r"[!#-&(-+\--~]{1,4096}")

StrPath = str | os.PathLike[str]


def read_keys(file: Path | None) -> list[str]:
    """Reads the file if one is given, or else the environment. With neither, there are no keys."""
    if file:
        return parse_keys(_read(file), str(file))
    if KEY_VARIABLE in os.environ:
        return parse_keys(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    return []


def parse_keys(text: str, origin: str) -> list[str]:
    """Splits at newlines and commas. Finding no key is an error, so it can't disable the check."""
    keys = []
    for number, line in enumerate(text.splitlines(), start=1):
        if not line.lstrip().startswith("#"):
            found = [key.strip() for key in line.split(",") if key.strip()]
            keys += found
            if not all(map(_KEY.fullmatch, found)):
                raise CredentialsError(
                    f"Line {number} of {origin} is not an API key. Write a key in ASCII letters, "
                    "digits and punctuation, with no spaces or quotes."
                )
    if not keys:
        raise CredentialsError(f"{origin} contains no API key. Add a key, or remove the setting.")
    return keys


def read_pem(file: StrPath | None) -> bytes | None:
    return None if file is None else _read(Path(file)).encode()


def tls_context(
    purpose: ssl.Purpose, ca: StrPath | None, cert: StrPath | None, key: StrPath | None
) -> ssl.SSLContext:
    """Builds the context for HTTP. It also checks the files for gRPC, whose errors are unclear."""
    if (cert is None) != (key is None):
        raise CredentialsError(
            "A TLS certificate and its private key are needed together. Give both."
        )
    try:
        # With empty text, ssl would silently trust the system's authorities instead.
        authorities = None if ca is None else _read(Path(ca)) or "empty"
        context = ssl.create_default_context(purpose, cadata=authorities)
    except (ssl.SSLError, TypeError) as error:
        raise CredentialsError(
            f"{ca} contains no PEM certificate. Give the certificate authority's PEM file."
        ) from error
    if cert is not None:
        try:
            context.load_cert_chain(cert, key, password="")  # Or OpenSSL would prompt for one.
        except OSError as error:
            raise CredentialsError(
                f"{cert} and {key} are not a PEM certificate and its matching unencrypted key "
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
            f"{file} is not UTF-8 text. Save it as UTF-8. A certificate must be PEM, not DER."
        ) from None
    except OSError as error:
        raise CredentialsError(f"Can't read {file}: {error.strerror}. Check the path.") from error
    raise CredentialsError(f"{file} is over {_MAX_FILE_BYTES >> 20} MiB. Check the path.")
