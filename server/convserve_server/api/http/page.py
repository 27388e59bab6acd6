"""The page at /, for trying the server."""

import base64
import hashlib
from pathlib import Path

from aiohttp import web

_HTML = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
_SCRIPT = _HTML.partition("<script>")[2].partition("</script>")[0]
_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()
_POLICY = (
    f"default-src 'none'; script-src 'sha256-{_HASH}'; style-src 'unsafe-inline'; "
    "img-src blob: data:; connect-src 'self'; frame-ancestors 'none'"
)


async def page(request: web.Request) -> web.Response:
    headers = {"Content-Security-Policy": _POLICY}
    return web.Response(text=_HTML, content_type="text/html", headers=headers)
