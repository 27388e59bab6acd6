"""Which web pages may call a server that has no key."""

import http.server
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from support import SERVER_ENV, assert_refused, convserve, needs, serving, shade

CLASSIFY = "/v1/models/shades/classify"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "models.example.com"}, 200),
        ({"Host": "localhost:8080", "Origin": "http://localhost:8080"}, 200),
        ({"Host": "10.0.0.7:8080", "Origin": "http://10.0.0.7:8080"}, 200),
        ({"Host": "[::1]:8080", "Origin": "http://[::1]:8080"}, 200),
        ({"Host": "gpu-box:8080", "Origin": "http://gpu-box:8080"}, 200),
        ({"Host": "models.example.com", "Origin": "https://models.example.com"}, 200),
        ({"X-Forwarded-Host": "models.example.com", "Origin": "https://models.example.com"}, 200),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://models.example.com"}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://[bad"}, 403),
        ({"Host": "rebound.example:8080", "Origin": "http://rebound.example:8080"}, 403),
        ({"X-Convserve-Page": "1", "Origin": "http://rebound.example:8080"}, 403),
    ],
)
def test_programs_and_the_servers_own_page_are_answered(server, headers, status):
    found, reply = server.http(CLASSIFY, shade(1), headers)
    assert (found, "--cors-origin" in reply.get("error", "")) == (status, status == 403)


@needs("chromium")
def test_a_browser_lets_only_a_listed_site_read_answers(shades_bundle):
    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()

    fetch = """([url, bytes]) => fetch(url, {
        method: "POST", body: new Uint8Array(bytes), headers: { Authorization: "Bearer key" },
    }).then((reply) => reply.json()).then(({ predictions }) => predictions[0].index, () => null)"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        listed, other = (f"http://{host}:{site.server_port}" for host in ("127.0.0.1", "localhost"))
        with (
            serving(
                shades_bundle, "--cors-origin", f"{listed}/", env={"CONVSERVE_API_KEY": "key"}
            ) as server,
            sync_playwright() as playwright,
        ):
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            for origin, answer in ((listed, 7), (other, None)):
                page.goto(origin)
                assert page.evaluate(fetch, [server.url + CLASSIFY, list(shade(7))]) == answer
        site.shutdown()


def test_an_origin_without_its_scheme_is_refused(shades_bundle):
    process = convserve("serve", shades_bundle, "--cors-origin", "example.com", env=SERVER_ENV)
    assert_refused(process, "https://app.example.com")
