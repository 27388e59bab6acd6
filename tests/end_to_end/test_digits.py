import gzip
import struct

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from convserve import Client
from convserve_models.errors import ModelError
from convserve_models.train.mnist import read_mnist
from support import SEVEN, assert_refused, convserve, encode, serving, top1

FONT = ImageFont.load_default(200)


def drawn(digit, size=(400, 300), at=(120, 20), font=FONT):
    image = Image.new("L", size, 255)
    ImageDraw.Draw(image).text(at, str(digit), fill=0, font=font)
    return image


def photographed(image):
    """Blue ink on grainy paper, off center, lit from one side, with a speck of dirt."""
    page = Image.new("L", (1600, 1200), 255)
    page.paste(image.resize((900, 700), Image.Resampling.BICUBIC), (100, 400))
    ImageDraw.Draw(page).ellipse((1400, 100, 1410, 110), fill=0)
    color = np.asarray(ImageOps.colorize(page, "#304090", "#e8e0d0"))
    light = np.linspace(1, 0.55, page.width)[:, np.newaxis]
    grain = np.random.default_rng(0).normal(0, 4, (page.height, page.width, 1))
    return encode((color * light + grain).clip(0, 255).astype(np.uint8), "JPEG")


def on_transparency(image):
    canvas = Image.new("RGBA", image.size, "black")
    canvas.putalpha(ImageOps.invert(image))
    return encode(canvas)


@pytest.mark.parametrize(
    "supply",
    [
        encode,
        ImageOps.invert,
        photographed,
        on_transparency,
        lambda image: image.resize((40, 30)),
        lambda image: image.crop(ImageOps.invert(image).getbbox()),
    ],
    ids=["dark", "light", "photo", "transparent", "tiny", "tight"],
)
def test_digits_as_people_supply_them(client, supply):
    images = (supply(drawn(n)) for n in range(10))
    assert top1(client.classify_many(images, "lenet5")) == [*range(10)]


def test_mnist_through_grpc_in_either_polarity_and_enlarged(client, data):
    digits, labels = read_mnist(data / "mnist", "t10k")
    answers = np.array(top1(client.classify_many(digits, "lenet5")))
    assert (answers == labels).mean() >= 0.99
    assert top1(client.classify_many(255 - digits[:2000], "lenet5")) == answers[:2000].tolist()
    large = (Image.fromarray(255 - digit).resize((280, 280)) for digit in digits[:500])
    assert (top1(client.classify_many(large, "lenet5")) == answers[:500]).mean() >= 0.99


@pytest.fixture(scope="module")
def small_mnist(tmp_path_factory):
    """Printed digits in MNIST's format: one part gzipped, and one named as some tools unpack it."""
    folder, rng = tmp_path_factory.mktemp("mnist"), np.random.default_rng(0)
    labels = (np.arange(400) % 10).astype(np.uint8)
    turned = [ImageOps.invert(drawn(n)).rotate(rng.uniform(-15, 15)) for n in labels]
    images = np.array([image.resize((28, 28)) for image in turned])
    for kind, values in (("images", images), ("labels", labels)):
        idx = (
            struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape)
            + values.tobytes()
        )
        (folder / f"train-{kind}-idx{values.ndim}-ubyte.gz").write_bytes(gzip.compress(idx))
        (folder / f"t10k-{kind}.idx{values.ndim}-ubyte").write_bytes(idx)
    return folder


def test_train_export_quantize_and_serve(small_mnist, tmp_path):
    weights, bundle, images = tmp_path / "own.safetensors", tmp_path / "bundle", tmp_path / "images"
    train = ("train", "lenet5", "--data", small_mnist, "--out", weights)
    assert convserve(*train).returncode == 0
    assert_refused(convserve(*train), "--force")

    images.mkdir()
    digits, labels = read_mnist(small_mnist, "t10k")
    for n, digit in enumerate(digits):
        (images / f"{n:03}.png").write_bytes(encode(digit))
    (images / "labels.txt").write_text("\n".join(map(str, labels)))
    (names := tmp_path / "names.txt").write_text("\n".join(f"digit {n}" for n in range(10)))
    process = convserve(
        *("export", "lenet5", "--out", bundle, "--name", "own", "--weights", weights),
        *("--labels", names, "--calibrate", images, "--min-speedup", "0"),
    )
    assert process.returncode == 0, process.stderr
    assert all(
        word in process.stderr for word in ("same top-1", "correct, against", "MB", "x as fast")
    )

    for choice, precision in (("fp32", "fp32"), ("fast", "int8")):
        with serving(bundle, "--precision", choice) as server, Client(server.target) as client:
            result = client.classify(SEVEN)
        assert (result.model, result.precision) == ("own", precision)
        assert result.predictions[0].label == "digit 7"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other", "has no train-images"),
        ("train-images-idx3-ubyte.gz", "damaged"),
        ("train-images-idx3-ubyte", "damaged"),
    ],
)
def test_unusable_mnist_files(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"<html>Not found</html>")
    with pytest.raises(ModelError, match=message):
        read_mnist(tmp_path, "train")
