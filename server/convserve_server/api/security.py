"""Who may call: TLS, clients' certificates and API keys, for both ports."""

import contextlib
import hashlib
import hmac
import logging
import ssl
from pathlib import Path
from typing import Any

import grpc

from convserve_proto.files.credentials import read_keys, read_pem, tls_context
from convserve_proto.files.errors import CredentialsError
from convserve_server.errors import ServeError, UnauthenticatedError
from convserve_server.settings import Settings

log = logging.getLogger(__name__)


class Security:
    def __init__(self, settings: Settings) -> None:
        self._key_file = settings.api_key_file
        self._tls_files = settings.tls_cert, settings.tls_key, settings.tls_client_ca
        cert, key, ca = self._tls_files
        self._keys_watch, self._tls_watch = _Watch(self._key_file), _Watch(*self._tls_files)
        self._digests: list[bytes] = []
        self._read_keys()
        self.needs_key, self.needs_certificate = bool(self._digests), ca is not None
        self.http_tls: ssl.SSLContext | None = None
        self.grpc_tls: grpc.ServerCredentials | None = None
        if cert or key:
            self._read_tls()
            self.grpc_tls = grpc.dynamic_ssl_server_credentials(
                self._renewed.pop(), self._take_renewed, self.needs_certificate
            )
        elif ca:
            raise ServeError("--tls-client-ca needs --tls-cert and --tls-key.")

    def refresh(self) -> None:
        """Reads the files that have changed. It blocks."""
        if self._keys_watch.changed():
            try:
                self._read_keys()
                log.info("Reloaded the API keys.", extra={"event": "keys"})
            except CredentialsError as error:
                self._digests = []  # The change may have been meant to revoke them.
                log.error("%s Until then, no key is accepted.", error, extra={"event": "keys"})
        if self._tls_watch.changed():
            try:
                self._read_tls()
                log.info("Reloaded the certificates.", extra={"event": "tls"})
            except CredentialsError as error:
                log.error("%s The old certificates stay in use.", error, extra={"event": "tls"})

    def check_key(self, authorization: str) -> None:
        """Takes the header's value. Digests are compared, so timing reveals not even a length."""
        if not self.needs_key:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "This server needs an API key. Send it in the header `authorization: Bearer KEY`."
            )
        offered = _digest(key.strip())
        if not sum(hmac.compare_digest(offered, digest) for digest in self._digests):
            raise UnauthenticatedError("The API key is not valid for this server. Check the key.")

    def _read_keys(self) -> None:
        self._digests = [_digest(key) for key in read_keys(self._key_file)]

    def _read_tls(self) -> None:
        cert, key, ca = self._tls_files
        context = tls_context(ssl.Purpose.CLIENT_AUTH, ca, cert, key)
        if ca:  # Probes have no certificate, so each route checks for one.
            context.verify_mode = ssl.CERT_OPTIONAL
        pair = read_pem(key) or b"", read_pem(cert) or b""
        self._renewed = [grpc.ssl_server_certificate_configuration([pair], read_pem(ca))]
        self.http_tls = context

    def _take_renewed(self) -> Any:
        """gRPC asks at each new connection. None keeps what it has."""
        with contextlib.suppress(IndexError):
            return self._renewed.pop()
        return None


class _Watch:
    def __init__(self, *files: Path | None) -> None:
        self._files = [file for file in files if file and file.is_file()]  # A pipe is read once.
        self._read = self._seen = self._stamp()

    def changed(self) -> bool:
        """A change counts once two checks in a row agree, so that no file is read half written."""
        earlier, self._seen = self._seen, self._stamp()
        if changed := self._seen == earlier != self._read:
            self._read = self._seen
        return changed

    def _stamp(self) -> list[tuple[int, int, int]] | None:
        with contextlib.suppress(OSError):
            return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, self._files)]
        return None


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
