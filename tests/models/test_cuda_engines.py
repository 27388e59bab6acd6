"""The logic around the GPU, with the CPU standing in for it."""

import io
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from convserve_models.bundle import Bundle
from convserve_models.errors import ImageError
from convserve_models.imaging.pool import IN_THREAD
from convserve_models.inference.cuda.capture import capturing, using_gpu
from convserve_models.inference.cuda.decoder import GpuDecoder
from convserve_models.inference.cuda.plan import DeviceBatch
from convserve_models.inference.heads import SOFTMAX
from convserve_models.inference.network import Network
from convserve_models.inference.predictor import Answer, Predictor
from convserve_models.inference.session import Session
from convserve_proto import RawImage
from shades import SHADE_RECIPE
from support import encode, shade


@pytest.fixture
def bundle(shades_bundle):
    return Bundle.open(shades_bundle)


@pytest.fixture
def network(bundle):
    return Network.for_pixels(bundle, "fp32")


class CpuForGpu:
    """Stands in for the engine."""

    device, modes = "cuda", ((1, False), (32, False))

    def __init__(self, network, stage):
        self.session, self.stage = Session(network.graph.read_bytes(), network.weights, 1), stage

    def run(self, batch, alone):
        return self.session.run(self.stage.batch[: batch.rows])


def on(stage, network):
    decoder = GpuDecoder(SHADE_RECIPE, [stage], 4, IN_THREAD)
    network.check(predictor := Predictor("fp32", decoder, CpuForGpu(network, stage), SOFTMAX))
    return predictor


def best(predictor, inputs):
    outcomes = predictor.predict(inputs, [1] * len(inputs))
    return [
        o.classes[0] if isinstance(o, Answer) else "truncated" in str(o) and None for o in outcomes
    ]


class PillowStage:
    """Refuses JPEGs that are 13 pixels wide, as a GPU's decoder may refuse any."""

    def __init__(self, takes_jpegs, fails=False):
        self.takes_jpegs, self.fails = takes_jpegs, fails
        self.decoded, self.batch = 0, np.zeros((32, 16, 16, 3), np.uint8)

    def begin(self):
        self.rows = {}

    def add_pixels(self, number, pixels, geometry):
        data = pixels if isinstance(pixels, bytes) else pixels.tobytes()
        self.rows[number] = Image.frombytes("RGB", geometry[:2], data)

    def takes(self, jpeg, geometry):
        return geometry.width != 13

    def add_jpegs(self, jpegs):
        if not self.fails:
            self.rows |= {n: Image.open(io.BytesIO(data)) for n, data, _ in jpegs}
            self.decoded += len(jpegs)
        return not self.fails

    def send(self):
        for place, number in enumerate(sorted(self.rows)):
            self.batch[place] = self.rows[number].resize((16, 16))
        return DeviceBatch(0, len(self.rows), SimpleNamespace(synchronize=list))


def mixed_batch(count):
    def image(n):
        picture = Image.new("RGB", (13 if n % 5 == 1 else 20, 20), (4 * n + 2, 0, 0))
        jpeg = encode(picture, "JPEG", quality=100)
        return [jpeg, jpeg, jpeg[:-20], shade(n), RawImage(20, 20, 3, picture.tobytes())][n % 5]

    return [image(n) for n in range(count)]


@pytest.mark.parametrize(
    ("takes_jpegs", "fails", "on_gpu"), [(True, False, 12), (True, True, 0), (False, False, 0)]
)
def test_a_batch_is_split_between_gpu_and_cpu(network, takes_jpegs, fails, on_gpu):
    predictor = on(stage := PillowStage(takes_jpegs, fails), network)
    stage.decoded = 0
    for count in (1, 3, 12, 32):
        expected = [None if n % 5 == 2 else n for n in range(count)]
        assert best(predictor, mixed_batch(count)) == expected
    assert isinstance(predictor.predict([b"bad"], [1])[0], ImageError)
    assert stage.decoded == on_gpu


def test_the_gpu_is_not_used_while_another_model_is_captured(network):
    predictors = [on(PillowStage(takes_jpegs), network) for takes_jpegs in (True, False)]
    with ThreadPoolExecutor() as threads:
        with capturing():
            runs = [threads.submit(best, predictor, [shade(3)]) for predictor in predictors]
            assert not wait(runs, timeout=0.2).done
        assert [run.result(10) for run in runs] == [[3], [3]]
        with using_gpu():
            capture = threads.submit(capturing()(lambda: None))
            assert not wait([capture], timeout=0.2).done
        capture.result(10)
