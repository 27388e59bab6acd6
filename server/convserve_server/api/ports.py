"""Listening on a port, and the limit on connections."""

import contextlib
import resource
import socket

from convserve_server.errors import ServeError

_BACKLOG = 2048
_MAX_CONNECTIONS = 8192


def allow_more_descriptors() -> None:
    """The usual soft limit, 1,024, is for programs that call select()."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS has a further limit.
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (max(soft, min(hard, 3 * _MAX_CONNECTIONS)), hard)
        )


def max_connections() -> int:
    """For each port, which leaves descriptors for the other and for loading models."""
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 2 // 5, _MAX_CONNECTIONS)


def listen(host: str, port: int, option: str) -> socket.socket:
    bare = host.strip("[]")
    family = socket.AF_INET6 if ":" in bare else socket.AF_INET
    try:
        return socket.create_server(
            (bare, port), family=family, backlog=_BACKLOG, dualstack_ipv6=bare == "::"
        )
    except (OSError, TypeError, ValueError) as error:
        raise cant_listen(host, port, option, error) from error


def cant_listen(host: str, port: int, option: str, cause: Exception) -> ServeError:
    return ServeError(
        f"Can't listen on {address(host, port)}: {cause}. Choose another {option} or --host."
    )


def address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
