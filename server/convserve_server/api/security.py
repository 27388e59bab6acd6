"""Who may call: TLS, clients' certificates and API keys, for both ports."""

import hashlib
import hmac
import ssl

import grpc

from convserve_proto.files.credentials import read_keys, read_pem, tls_context
from convserve_server.errors import ServeError, UnauthenticatedError
from convserve_server.settings import Settings


class Security:
    def __init__(self, settings: Settings) -> None:
        self._digests = [_digest(key) for key in read_keys(settings.api_key_file)]
        self.needs_key = bool(self._digests)
        cert, key, ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
        self.needs_certificate = ca is not None
        self.http_tls: ssl.SSLContext | None = None
        self.grpc_tls: grpc.ServerCredentials | None = None
        if cert or key:
            self.http_tls = tls_context(ssl.Purpose.CLIENT_AUTH, ca, cert, key)
            if ca:  # Probes have no certificate, so each route checks for one.
                self.http_tls.verify_mode = ssl.CERT_OPTIONAL
            pair = read_pem(key) or b"", read_pem(cert) or b""
            self.grpc_tls = grpc.ssl_server_credentials([pair], read_pem(ca), ca is not None)
        elif ca:
            raise ServeError("--tls-client-ca needs --tls-cert and --tls-key.")

    def check_key(self, authorization: str) -> None:
        """Takes the header's value. Digests are compared, so that time tells not even a length."""
        if not self.needs_key:
            return
        scheme, _, key = authorization.partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(
                "This server needs an API key. Send it in the header `authorization: Bearer KEY`."
            )
        offered = _digest(key.strip())
        if not sum(hmac.compare_digest(offered, digest) for digest in self._digests):
            raise UnauthenticatedError("The API key is not one of this server's. Check it.")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
