"""Taking a port, or saying why it can't be had."""

import socket

from convserve_server.errors import ServeError


def listen(host: str, port: int, option: str) -> socket.socket:
    bare = host.strip("[]")
    family = socket.AF_INET6 if ":" in bare else socket.AF_INET
    try:
        return socket.create_server((bare, port), family=family, dualstack_ipv6=bare == "::")
    except (OSError, TypeError, ValueError) as error:
        raise cant_listen(host, port, option, error) from error


def cant_listen(host: str, port: int, option: str, cause: Exception) -> ServeError:
    return ServeError(
        f"Can't listen on {address(host, port)}: {cause}. Choose another {option} or --host."
    )


def address(host: str, port: int) -> str:
    return f"[{host.strip('[]')}]:{port}" if ":" in host else f"{host}:{port}"
