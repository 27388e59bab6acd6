"""These need a GPU and the `cuda` extra. Those named test_cuda_* elsewhere need neither."""

import contextlib
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
import tritonclient.grpc as triton
from PIL import Image

from convserve import Client, ConvserveError, InvalidImageError
from convserve_models.bundle.presets import PRESETS
from convserve_models.imaging import prepare
from convserve_models.inference.cuda import plan
from convserve_proto import RawImage
from convserve_proto.files.images import find_images
from shades import SHADES
from support import (
    CAT,
    SEVEN,
    assert_refused,
    convserve,
    encode,
    eventually,
    serving,
    shade,
    top1,
    under_load,
)
from variety import KINDS, export_kind

pytestmark = pytest.mark.gpu

cat = Image.open(CAT).convert("RGB")


@pytest.fixture(scope="module", autouse=True, params=["0", "1"], ids=["plain", "fast path"])
def path(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CONVSERVE_CUDA_FAST_PATH", request.param)
        yield


@contextlib.contextmanager
def connected(*arguments):
    with serving(*arguments) as server, Client(server.target) as client:
        yield client


@pytest.fixture(scope="module")
def server(path, shades_bundle, lenet_bundle):
    with serving(shades_bundle, lenet_bundle, "--device", "auto", "--precision", "fast") as running:
        yield running


@pytest.fixture
def fast(server):
    with Client(server.target) as client:
        yield client


@pytest.mark.parametrize(
    "recipe",
    [
        PRESETS["imagenet"],
        PRESETS["imagenet-235"],
        msgspec.structs.replace(PRESETS["imagenet-squash"], width=100),
    ],
)
def test_the_gpu_gives_the_cpus_pixels(recipe):
    from convserve_models.inference.cuda.stage import Stage

    stage, sources = Stage(recipe, 0, takes_jpegs=True), []
    if not stage.takes_jpegs:
        pytest.skip("this GPU has no JPEG engine")
    stage.begin()
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        sources.append(encode(cat, "JPEG", exif=exif, subsampling=orientation % 3))
    sources += [encode(cat.convert("L"), "JPEG"), encode(cat.resize((2403, 2051)), "JPEG")]
    assert stage.add_jpegs([(n, s, plan.geometry_on_gpu(s, recipe)) for n, s in enumerate(sources)])
    jpegs = len(sources)
    for size in ((451, 300), (224, 224), (9, 700), (1, 1)):
        sources.append(raw := RawImage(size[1], size[0], 3, cat.resize(size).tobytes()))
        stage.add_pixels(len(sources) - 1, raw.data, plan.geometry_on_gpu(raw, recipe))
    assert stage.send().rows == len(sources)
    stage.stream.synchronize()

    differences = np.abs(
        stage.batch[: len(sources)].get().astype(int) - [prepare(s, recipe) for s in sources]
    )
    assert differences[:jpegs].mean(axis=(1, 2, 3)).max() < 0.8
    assert differences[jpegs:].max() <= 2


def test_auto_takes_cuda_and_fast_takes_fp16(fast):
    result = fast.classify(SEVEN, "lenet5")
    assert (result.device, result.precision, result.predictions[0].label) == ("cuda", "fp16", "7")


def test_each_caller_gets_its_own_answer_by_either_way(fast):
    def image(n):
        picture = Image.new("RGB", (64, 48), (4 * (n % SHADES) + 2, 0, 0))
        jpeg = encode(picture, "JPEG", quality=100)
        progressive = encode(picture, "JPEG", quality=100, progressive=True)
        return [jpeg, progressive, shade(n % SHADES), np.asarray(picture), jpeg[:-20]][n % 5]

    def caller(seed):
        numbers = random.Random(seed).choices(range(1000), k=300)
        for n, outcome in zip(
            numbers,
            fast.classify_many(map(image, numbers), "shades", return_exceptions=True),
            strict=True,
        ):
            if n % 5 == 4:
                assert isinstance(outcome, InvalidImageError)
            else:
                assert top1([outcome]) == [n % SHADES]

    with ThreadPoolExecutor(6) as callers:
        list(callers.map(caller, range(6)))


def test_corrupted_jpegs_do_not_harm_their_neighbours(fast):
    chance, good, images = (
        random.Random(0),
        encode(Image.new("RGB", (64, 48), (42, 0, 0)), "JPEG"),
        [],
    )
    for _ in range(300):
        data = bytearray(encode(cat.resize((160, 120)), "JPEG"))
        for _ in range(chance.randint(1, 8)):
            data[chance.randrange(2, len(data) - 2)] = chance.randrange(256)
        images += [bytes(data), good]
    outcomes = list(fast.classify_many(images, "shades", return_exceptions=True))
    assert top1(outcomes[1::2]) == [10] * 300
    assert not any(type(outcome) is ConvserveError for outcome in outcomes)


def test_a_jpeg_that_lost_pixels_shows_nothing_of_earlier_pictures(fast):
    whole, seen = encode(cat, "JPEG"), set()
    for red in (0, 120, 250):
        for _ in range(8):
            fast.classify(encode(Image.new("RGB", cat.size, (red, 0, 0)), "JPEG"), "shades")
        result = fast.classify(whole[: len(whole) // 4] + whole[-2:], "shades", embedding=True)
        seen.add(tuple(result.embedding))
    assert len(seen) == 1


def embeddings_and_probabilities(bundle, images, device, precision="fp32"):
    with connected(bundle, "--device", device, "--precision", precision) as model:
        results = [*model.classify_many(images, top_k=1000, embedding=True)]
        results.append(model.classify(images[0], top_k=1000, embedding=True))
    assert {result.device for result in results} == {device}
    probabilities = [
        [p.probability for p in sorted(r.predictions, key=lambda p: p.index)] for r in results
    ]
    return np.array([result.embedding for result in results]), np.array(probabilities)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_network_gives_the_cpus_outputs(kind, tmp_path):
    bundle, images = export_kind(kind, tmp_path), [encode(cat.rotate(8 * n)) for n in range(45)]
    expected = embeddings_and_probabilities(bundle, images, device="cpu")
    for precision, tolerance in (("fp32", 1e-3), ("fast", 0.05)):
        found = embeddings_and_probabilities(bundle, images, device="cuda", precision=precision)
        for ours, theirs in zip(found, expected, strict=True):
            assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()


def test_tensors_give_the_same_classes(server):
    reds = np.array([np.full((3, 16, 16), (4 * n + 2) / 255, np.float32) for n in range(50)])
    tensor = triton.InferInput("input", list(reds.shape), "FP32").set_data_from_numpy(reds)
    with triton.InferenceServerClient(server.target) as client:
        assert client.infer("shades", [tensor]).as_numpy("logits").argmax(1).tolist() == [
            *range(50)
        ]


def test_versions_are_captured_and_freed_under_load(shades_bundle, tmp_path):
    shutil.copytree(shades_bundle, tmp_path / "reds/1")
    with connected(tmp_path, "--device", "cuda", "--precision", "fast") as client:

        def call(n):
            jpeg = encode(
                Image.new("RGB", (64, 48), (4 * (n % SHADES) + 2, 0, 0)), "JPEG", quality=100
            )
            assert top1([client.classify(jpeg)]) == [n % SHADES]

        with under_load(call):
            for new in range(2, 6):
                shutil.copytree(shades_bundle, tmp_path / f"reds/{new}")
                shutil.rmtree(tmp_path / f"reds/{new - 1}")
                eventually(lambda new=new: [m.version for m in client.list_models()] == [new])


@pytest.mark.parametrize("model", ["resnet50", "mobilenet_v2", "efficientnet_b0"])
def test_real_weights_give_the_cpus_answers_under_load(model, data):
    photos = find_images(data / "unseen")
    with connected(model, "--device", "cpu") as client:
        expected = list(client.classify_many(photos))
    with connected(model, "--device", "cuda") as client:
        for ours, theirs in zip(client.classify_many(photos), expected, strict=True):
            assert (ours.device, ours.precision) == ("cuda", "fp32")
            assert ours.predictions[0].probability == pytest.approx(
                theirs.predictions[0].probability, abs=1e-4
            )
    with (
        connected(model, "--device", "cuda:0", "--precision", "fast") as client,
        ThreadPoolExecutor(3) as callers,
    ):
        for results in callers.map(lambda _: list(client.classify_many(photos)), range(3)):
            assert np.mean(np.equal(top1(results), top1(expected))) >= 0.98
            assert len({result.batch_size for result in results}) > 1


def test_an_unusable_gpu_is_refused_or_said_loudly(shades_bundle):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    serve = ("serve", shades_bundle, "--port", 0, "--device")
    assert_refused(
        convserve(*serve, "cuda", env=hidden), "CUDA can't be used", "CUDA_VISIBLE_DEVICES"
    )
    assert_refused(convserve(*serve, "cuda:99"), "GPU 99")
    with serving(shades_bundle, "--device", "auto", env=hidden) as server:
        assert "A GPU IS PRESENT BUT CAN'T BE USED" in server.log
        assert "fp32 on cpu" in server.log


def test_a_fatal_cuda_error_ends_the_server(shades_bundle):
    with (
        serving(shades_bundle, "--device", "cuda", fault="FailsOnGpu") as server,
        Client(server.target) as client,
    ):
        with pytest.raises(ConvserveError):
            list(client.classify_many([shade(1)] * 10_000))
        assert server.process.wait(60) != 0
        assert "no longer works on cuda" in server.log
