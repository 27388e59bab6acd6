"""The page at /, in a real browser."""

import contextlib
import io
import json
import shutil
import signal

import numpy as np
import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect, sync_playwright

from shades import export_shades
from support import CAT, SEVEN, encode, needs, serving, shade

pytestmark = needs("chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    errors = []
    with contextlib.closing(browser.new_page()) as opened:
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert not errors


def choose(page, data, name="picture.png"):
    page.locator("#file").set_input_files({"name": name, "mimeType": "image/png", "buffer": data})


def expect_best(page, label):
    expect(page.locator(".label").first).to_have_text(label)


def enter_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def test_it_classifies_and_keeps_text_as_text(page, shades_bundle, lenet_bundle, tmp_path):
    markup = "<img src=x onerror=document.title=1>"
    manifest = shutil.copytree(shades_bundle, tmp_path / "shades") / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"shade 9"', json.dumps(markup)))
    with serving(manifest.parent, lenet_bundle, env={"CONVSERVE_API_KEY": "key"}) as server:
        page.goto(server.url)
        enter_key(page, "key")
        page.get_by_label("Model").select_option(label="shades v1")
        page.evaluate(
            """([bytes, name]) => {
                const dataTransfer = new DataTransfer();
                dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
                document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
            }""",
            [list(shade(9)), f"{markup}.png"],
        )
        expect(page.locator(".label")).to_have_count(5)
        expect_best(page, markup)
        expect(page.locator("#name")).to_have_text(f"{markup}.png")
        expect(page.locator("#timing")).to_contain_text("Inference (fp32 on cpu)")
        widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
        assert widths[0] > widths[1] > widths[4]
        assert (page.locator("img").count(), page.title()) == (2, "convserve")

        enter_key(page, "\N{LEFT SINGLE QUOTATION MARK}key")
        expect(page.get_by_role("alert")).to_contain_text("not valid for this server")
        expect(page.locator(".label")).to_have_count(0)
        enter_key(page, "key")
        expect_best(page, markup)  # The choice of model has stayed.

        page.get_by_label("Model").select_option(label="lenet5 v1")
        page.locator("#file").set_input_files(SEVEN)
        expect_best(page, "7")
        choose(page, b"hello")
        expect(page.get_by_role("alert")).to_contain_text('It starts with the text "hello".')
        expect(page.locator(".label")).to_have_count(0)


def test_it_carries_on_when_the_server_is_back(page, shades_bundle):
    with serving(shades_bundle) as first:
        page.goto(first.url)
    choose(page, shade(3))
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    with serving(shades_bundle, "--http-port", first.http_address[1]):
        expect_best(page, "shade 3")
        expect(page.get_by_role("alert")).to_be_empty()


def test_a_file_that_changed_on_disk_and_versions_that_change(page, shades_bundle, tmp_path):
    shutil.copytree(shades_bundle, tmp_path / "reds/1")
    with serving(tmp_path / "reds") as server:
        page.goto(server.url)
        for number in (3, 30):
            (tmp_path / "a.png").write_bytes(shade(number))
            page.locator("#file").set_input_files(tmp_path / "a.png")
            expect_best(page, f"shade {number}")
        export_shades(tmp_path / "reds/2", gain=1.025)
        shutil.rmtree(tmp_path / "reds/1")
        expect(page.locator("option")).to_have_text(["reds v2"])
        expect_best(page, "shade 31")


def test_a_paused_server_shows_work_and_then_a_timeout(page, shades_bundle):
    with serving(shades_bundle) as server:
        page.clock.install()
        page.goto(server.url)
        expect(page.locator("option")).to_have_count(1)
        server.process.send_signal(signal.SIGSTOP)
        try:
            choose(page, shade(3))
            expect(page.get_by_role("status")).to_have_text("Classifying…")
            page.clock.fast_forward(21_000)
            expect(page.get_by_role("alert")).to_contain_text("no answer in 20 s")
        finally:
            server.process.send_signal(signal.SIGCONT)
        expect_best(page, "shade 3")


def test_tags_and_what_the_network_saw_of_a_tiff(page, tmp_path):
    picture, exif = Image.open(CAT).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    with serving(export_shades(tmp_path / "tags", head="sigmoid", order=[2, 60])) as server:
        page.goto(server.url)
        choose(page, encode(Image.new("RGB", (9, 9), (40, 0, 0)), "TIFF"))
        expect(page.locator("#tags")).to_have_text("Tags: shade 2")
        expect(page.locator("#caption")).to_contain_text("16 \N{MULTIPLICATION SIGN} 16")
        expect(page.locator("#seen")).to_have_js_property("naturalWidth", 16)

        _, seen = server.http("/v1/models/shades/preview", data := encode(picture, exif=exif))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        expected = upright.resize((16, 16), Image.Resampling.BILINEAR)
        np.testing.assert_allclose(Image.open(io.BytesIO(seen)), np.asarray(expected, int), atol=2)
        assert server.http("/v1/models/shades/preview", b"bad")[0] == 400
        assert server.metric("convserve_queued_images") == 0
