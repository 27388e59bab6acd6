import asyncio
import contextlib
import inspect
import io
import itertools
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import convserve
from convserve import AsyncClient, Client
from shades import SHADES
from support import CAT, SEVEN, Blocking, encode, serving, shade, top1


@pytest.fixture
def client(connect, server):
    return connect(server.target)


@pytest.fixture(params=[Client, Blocking, convserve.load], ids=["Client", "AsyncClient", "load"])
def classifier(request, server, shades_bundle):
    source = shades_bundle if request.param is convserve.load else server.target
    with contextlib.closing(request.param(source)) as opened:
        yield opened


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_both_clients_and_a_loaded_model_have_the_same_methods():
    def methods(kind):
        public = {name: f for name, f in vars(kind).items() if not name.startswith("_")}
        return {
            name: [(p.name, p.default) for p in inspect.signature(f).parameters.values()]
            for name, f in public.items()
        }

    assert methods(Client) == methods(AsyncClient) == methods(convserve.LocalModel)


def test_every_kind_of_input_gives_the_files_answer(client):
    client.wait_ready()
    expected = client.classify(CAT, "shades", top_k=3).predictions
    image = Image.open(CAT)
    array = np.asarray(image.convert("RGB"))
    for same in (
        str(CAT),
        CAT.read_bytes(),
        bytearray(CAT.read_bytes()),
        image,
        array,
        np.asfortranarray(array),
    ):
        assert client.classify(same, model="shades", top_k=3).predictions == expected


def test_pil_images_of_any_mode_give_their_files_answer(client):
    seven, turned = Image.open(SEVEN), Image.Exif()
    turned[0x0112] = 6
    files = [encode(seven.convert(mode)) for mode in ("1", "P", "LA", "RGBA")] + [
        encode(seven.convert("CMYK"), "TIFF"),
        encode(np.asarray(seven).astype(np.uint16) * 257),
        encode(seven.convert("P"), transparency=250),
        encode(seven.rotate(90), "JPEG", exif=turned),
    ]
    for data in files:
        from_file, from_pil = (
            client.classify(image, "lenet5").predictions[0]
            for image in (data, Image.open(io.BytesIO(data)))
        )
        assert from_pil.label == from_file.label == "7"
        assert from_pil.probability == pytest.approx(from_file.probability, abs=1e-3)


def test_a_photo_past_grpcs_default_limit(client):
    assert top1([client.classify(np.full((3000, 4000, 3), 42, np.uint8), "shades")]) == [10]


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (lambda: "missing.jpg", "No such file"),
        (lambda: CAT.parent, "directory"),
        (lambda: b"text", "not a JPEG"),
        (lambda: bytes(65 * 2**20), "64 MiB"),
        (lambda: np.zeros((9, 9, 3), np.float32), "uint8"),
        (lambda: np.zeros((3, 9, 9), np.uint8), "transpose"),
        (lambda: np.zeros((2, 9, 9, 3), np.uint8), "one image"),
        (lambda: np.zeros(9, np.uint8), "shape"),
        (lambda: Image.open(io.BytesIO(CAT.read_bytes()[:60_000])), "truncated"),
        (lambda: None, "NoneType is not an image"),
    ],
)
def test_invalid_images(client, image, cause):
    with pytest.raises(convserve.InvalidImageError, match=cause):
        client.classify(image(), "shades")


def test_an_unknown_model_raises_even_with_return_exceptions(client):
    with pytest.raises(convserve.ModelNotFoundError, match="lenet5, shades"):
        client.classify(CAT, "other")
    with pytest.raises(convserve.ModelNotFoundError):
        list(client.classify_many([CAT], "other", return_exceptions=True))


def test_no_server(connect, closed_port):
    client = connect(closed_port, retries=1)
    for call in (
        lambda: client.classify(CAT),
        lambda: list(client.classify_many([CAT])),
        lambda: client.wait_ready(timeout=0.2),
    ):
        with pytest.raises(convserve.UnavailableError, match="convserve serve"):
            call()


def test_a_frozen_server_times_out(client, server):
    client.wait_ready()
    server.process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(convserve.DeadlineExceededError):
            client.classify(CAT, "shades", timeout=0.2)
        with pytest.raises(convserve.DeadlineExceededError):
            list(client.classify_many([CAT], "shades", timeout=0.2))
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_a_server_that_dies_in_a_stream_and_stays_away(connect, shades_bundle):
    with serving(shades_bundle) as server:
        results = connect(server.target).classify_many(itertools.repeat(shade(1)), timeout=2)
        next(results)
        server.process.kill()
        with pytest.raises(convserve.UnavailableError):
            list(results)


def test_classify_many_keeps_order_with_errors_in_place(client):
    images = [{0: b"bad", 1: "missing.png"}.get(n % 7) or shade(n % SHADES) for n in range(1500)]
    outcomes = list(client.classify_many(images, "shades", return_exceptions=True))
    found = [
        None if isinstance(o, convserve.InvalidImageError) else o.predictions[0].index
        for o in outcomes
    ]
    assert found == [n % SHADES if n % 7 > 1 else None for n in range(1500)]
    assert list(client.classify_many([], "shades")) == []


def test_errors_are_raised_in_their_turn(classifier):
    def failing():
        yield from (shade(1), shade(2))
        raise KeyError("the caller's own")

    for images, error in (
        ([shade(1), shade(2), b"bad", shade(3)], convserve.InvalidImageError),
        (failing(), KeyError),
    ):
        results = classifier.classify_many(images, "shades")
        assert top1(itertools.islice(results, 2)) == [1, 2]
        with pytest.raises(error):
            next(results)


def test_classify_many_reads_a_bounded_way_ahead(classifier):
    read, image = [], shade(1)
    endless = (read.append(n) or image for n in itertools.count())
    results = classifier.classify_many(endless, "shades")
    assert not read
    for taken in range(3000):
        next(results)
        assert len(read) <= taken + 1024


def test_an_async_source_and_concurrent_calls(server):
    async def shades():
        for n in range(20):
            await asyncio.sleep(0)
            yield shade(n)

    async def scenario():
        async with AsyncClient(server.target) as client:
            streamed = [result async for result in client.classify_many(shades(), "shades")]
            return streamed + await asyncio.gather(
                *(client.classify(shade(n), "shades") for n in range(20))
            )

    assert top1(asyncio.run(scenario())) == [*range(20)] * 2


def test_mistaken_arguments(client):
    with pytest.raises(TypeError, match="iterable of images"):
        client.classify_many("cat.jpg")
    with pytest.raises(ValueError, match="top_k"):
        client.classify(CAT, top_k=0)
    with pytest.raises(ValueError, match="HOST:PORT"):
        Client("http://127.0.0.1:50051")


def test_loopback_ignores_a_proxy_and_the_client_needs_no_heavy_package(server, closed_port):
    script = f"""
import sys, convserve
print(convserve.Client({server.target!r}).classify({str(SEVEN)!r}, "lenet5").predictions[0].label)
print(sorted({{"numpy", "PIL", "onnxruntime", "torch"}} & sys.modules.keys()))
"""
    env = {"http_proxy": f"http://{closed_port}"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True) == "7\n[]\n"


def test_a_forked_child_opens_its_own_connection(server):
    script = f"""
import os, convserve
client = convserve.Client({server.target!r})
def ask():
    print(client.classify({str(SEVEN)!r}, "lenet5").predictions[0].label, flush=True)
ask()
if not os.fork():
    ask()
    os._exit(0)
os.wait()
ask()
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=60) == b"7\n" * 3
