"""The servers' addresses, and the TLS settings and API key for calling them."""

import contextlib
import ipaddress
import json
import ssl
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import grpc

from convserve_proto import DEFAULT_HOST, DEFAULT_PORT, KEEPALIVE_MS
from convserve_proto.files.credentials import StrPath, parse_keys, read_keys, read_pem, tls_context
from convserve_proto.files.errors import CredentialsError

DEFAULT_TARGET = f"{DEFAULT_HOST}:{DEFAULT_PORT}"

Target = str | Sequence[str]

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # With gRPC's default backoff, it could take two minutes to notice that a server has started.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # Despite its name, the time allowed to connect.
    ("grpc.use_local_subchannel_pool", 1),  # Don't inherit another client's backoff.
    # Spread calls over all addresses of a host name, and resolve it again when a connection ends.
    ("grpc.service_config", json.dumps({"loadBalancingConfig": [{"round_robin": {}}]})),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),  # Detects a host that vanishes during a call.
]


@dataclass(frozen=True)
class Tls:
    """The PEM files for a TLS connection.

    Give `ca` if a private certificate authority signed the server's certificate. Give `cert` and
    `key` if the server requires a client certificate.
    """

    ca: StrPath | None = None
    cert: StrPath | None = None
    key: StrPath | None = None

    def context(self) -> ssl.SSLContext:
        return tls_context(ssl.Purpose.SERVER_AUTH, self.ca, self.cert, self.key)


class Route:
    """Raises ValueError if the target, the API key or a certificate is invalid."""

    def __init__(
        self,
        target: Target = DEFAULT_TARGET,
        tls: Tls | bool | None = None,
        api_key: str | None = None,
    ) -> None:
        self.addresses = _addresses(target)
        self.tls = Tls() if tls is True else tls or None
        if self.tls:
            self.tls.context()  # Checks the files. gRPC would not say what is wrong with them.
        keys = read_keys(None) if api_key is None else parse_keys(api_key, "api_key")
        if keys and tls is None and not all(map(_is_local, self.addresses)):
            raise CredentialsError(
                f"The API key would be sent to {self} in the clear. Use TLS (--tls, or tls=True). "
                "If you trust the network, pass --no-tls, or tls=False."
            )
        self.headers = tuple(("authorization", f"Bearer {key}") for key in keys[:1])

    def __str__(self) -> str:
        return ",".join(self.addresses)

    def channels(self, api: ModuleType, *more_options: tuple[str, int]) -> list[Any]:
        """Opens a channel to each address. `api` is the module `grpc` or `grpc.aio`."""

        def channel(address: str) -> Any:
            # gRPC would send even loopback calls, and so the images, through $http_proxy.
            proxy = "grpc.enable_http_proxy", int(not _is_local(address))
            options = [*_OPTIONS, proxy, *more_options]
            if not (tls := self.tls):
                return api.insecure_channel(address, options)
            credentials = grpc.ssl_channel_credentials(*map(read_pem, (tls.ca, tls.key, tls.cert)))
            return api.secure_channel(address, credentials, options)

        return [channel(address) for address in self.addresses]


def _addresses(target: Target) -> list[str]:
    if not isinstance(target, str):
        addresses = list(target)
    elif target.startswith(("ipv4:", "ipv6:")):  # gRPC's own syntax for a list of addresses.
        addresses = [target]
    else:
        addresses = [part.strip() for part in target.split(",")]
    for address in addresses or [""]:
        is_url = address.startswith(("http://", "https://", "grpc://"))
        if is_url or address.isdigit() or not address:
            raise ValueError(
                f"The target must be HOST:PORT, such as {DEFAULT_TARGET}, not {address!r}."
            )
    return addresses


def _is_local(address: str) -> bool:
    with contextlib.suppress(ValueError):
        host = urlsplit(f"//{address.rpartition('/')[2]}").hostname or ""
        if host == "localhost":
            return True
        ip = ipaddress.ip_address(host)
        return ip.is_loopback or ip.is_unspecified
    return False
