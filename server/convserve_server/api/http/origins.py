"""Which web pages may call the server. Only browsers send `Origin`."""

import contextlib
import ipaddress
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from convserve_server.errors import ForbiddenError, ServeError
from convserve_server.settings import Settings

# Nobody outside can register a name under these.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".lan", ".home.arpa", ".svc")
_PAGE_HEADER = "X-Convserve-Page"  # Another site's page can't send this without a preflight.
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


class Origins:
    def __init__(self, settings: Settings) -> None:
        self._allowed = {_checked(origin) for origin in settings.cors_origin}
        self._own_names = {settings.host.lower(), socket.gethostname().lower()}

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        if not self._lists(origin := headers.get("Origin")):
            return {}
        return {
            "Access-Control-Allow-Origin": str(origin),
            "Access-Control-Allow-Methods": "GET, POST",
            "Access-Control-Allow-Headers": headers.get("Access-Control-Request-Headers", ""),
            "Access-Control-Expose-Headers": "*",
            "Access-Control-Max-Age": "600",
            "Vary": "Origin",
        }

    def check(self, headers: Mapping[str, str]) -> None:
        """For a server without keys, which any page that its user visits could otherwise call."""
        if (origin := headers.get("Origin")) is None or self._lists(origin):
            return
        with contextlib.suppress(ValueError):
            if self._is_own_page(origin, headers):
                return
        raise ForbiddenError(
            f"Pages from {origin[:200]} may not call this server. To allow them, start it with "
            "--cors-origin and that address."
        )

    def _lists(self, origin: str | None) -> bool:
        return origin is not None and not self._allowed.isdisjoint(("*", origin))

    def _is_own_page(self, origin: str, headers: Mapping[str, str]) -> bool:
        # Browsers send this only to HTTPS and loopback addresses, and pages can't set it.
        if site := headers.get("Sec-Fetch-Site"):
            same = site in ("same-origin", "none")
        else:
            hosts = headers.get("Host"), headers.get("X-Forwarded-Host")
            same = _PAGE_HEADER in headers or urlsplit(origin).netloc in filter(None, hosts)
        # With DNS rebinding, another site's name leads here. It can't do that over HTTPS.
        return same and (origin.startswith("https:") or self._is_private(origin))

    def _is_private(self, origin: str) -> bool:
        name = urlsplit(origin).hostname or "."
        if "." not in name or name.endswith(_PRIVATE_SUFFIXES) or name in self._own_names:
            return True
        return bool(ipaddress.ip_address(name))  # Any other name raises ValueError.


def _checked(origin: str) -> str:
    """In the form that browsers send."""
    scheme, separator, place = origin.strip().lower().removesuffix("/").partition("://")
    if scheme in ("*", "null") and not separator:
        return scheme
    if not (scheme and place) or "/" in place or "*" in place:
        raise ServeError(
            f"--cors-origin {origin!r} is not an origin. Give a site's scheme and host, as in "
            "https://app.example.com, or * for every site."
        )
    return f"{scheme}://{place.removesuffix(_DEFAULT_PORTS.get(scheme, ''))}"
