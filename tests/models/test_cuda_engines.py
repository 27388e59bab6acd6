"""The logic around the GPU, with the CPU standing in for it."""

import io
import logging
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from convserve_models.bundle import Bundle
from convserve_models.errors import ImageError, ModelError
from convserve_models.imaging.pool import IN_THREAD
from convserve_models.inference.cuda.capture import capturing, using_gpu
from convserve_models.inference.cuda.fast import GpuDecoder, GraphEngine
from convserve_models.inference.cuda.plain import CudaEngine
from convserve_models.inference.cuda.plan import PADDED_SIZES
from convserve_models.inference.devices import Devices
from convserve_models.inference.engine import ImageDecoder, TensorStacker
from convserve_models.inference.heads import SOFTMAX
from convserve_models.inference.network import Network
from convserve_models.inference.predictor import Answer, Predictor
from convserve_models.inference.session import Session
from convserve_proto import RawImage
from shades import SHADE_RECIPE
from support import encode, has_cuda_provider, shade


@pytest.fixture
def bundle(shades_bundle):
    return Bundle.open(shades_bundle)


@pytest.fixture
def network(bundle):
    return Network.for_pixels(bundle, "fp32")


class Recording:
    """Stands in for a session on the GPU."""

    outputs = ("logits",)

    def __init__(self, network):
        self.session, self.sizes = Session(network.graph.read_bytes(), network.weights, 1), set()

    def run(self, batch):
        self.sizes.add(len(batch))
        return self.session.run(batch)


class Graphs(Recording):
    def run(self, batch, rows, stream):
        return super().run(batch[:rows])["logits"]


def plain(network, decoder=None):
    decoder = decoder or ImageDecoder(SHADE_RECIPE, IN_THREAD)
    predictor = Predictor("fp32", decoder, CudaEngine(gpu := Recording(network), 2), SOFTMAX)
    network.check(predictor)
    return predictor, gpu


def fast(network, stage, takes_jpegs):
    decoder = GpuDecoder(SHADE_RECIPE, [stage], 4, IN_THREAD, takes_jpegs)
    network.check(predictor := Predictor("fp32", decoder, GraphEngine(Graphs(network)), SOFTMAX))
    return predictor


def best(predictor, inputs):
    outcomes = predictor.predict(inputs, [1] * len(inputs))
    return [
        o.classes[0] if isinstance(o, Answer) else "cut short" in str(o) and None for o in outcomes
    ]


class PillowStage:
    """Refuses JPEGs that are 13 pixels wide, as a GPU's decoder may refuse any."""

    stream, decoded, batch = (
        SimpleNamespace(synchronize=list),
        0,
        np.zeros((32, 16, 16, 3), np.uint8),
    )

    def begin(self):
        self.rows = {}

    def add_pixels(self, number, pixels, geometry):
        data = pixels if isinstance(pixels, bytes) else pixels.tobytes()
        self.rows[number] = Image.frombytes("RGB", geometry[:2], data)

    def add_jpegs(self, jpegs):
        taken = {n: Image.open(io.BytesIO(data)) for n, data, size in jpegs if size.width != 13}
        self.rows |= taken
        self.decoded += len(taken)
        return [n for n, *_ in jpegs if n not in taken]

    def send(self):
        for place, number in enumerate(sorted(self.rows)):
            self.batch[place] = self.rows[number].resize((16, 16))
        return sorted(self.rows)


def mixed_batch(count):
    def image(n):
        picture = Image.new("RGB", (13 if n % 5 == 1 else 20, 20), (4 * n + 2, 0, 0))
        jpeg = encode(picture, "JPEG", quality=100)
        return [jpeg, jpeg, jpeg[:-20], shade(n), RawImage(20, 20, 3, picture.tobytes())][n % 5]

    return [image(n) for n in range(count)]


def assert_rows_and_failures_keep_their_places(predictor):
    for count in (1, 3, 12, 32):
        assert best(predictor, mixed_batch(count)) == [
            None if n % 5 == 2 else n for n in range(count)
        ]
    assert isinstance(predictor.predict([b"bad"], [1])[0], ImageError)


def test_the_plain_engine_runs_only_warm_sizes(network):
    predictor, gpu = plain(network)
    assert gpu.sizes == set(PADDED_SIZES)
    assert_rows_and_failures_keep_their_places(predictor)
    assert gpu.sizes == set(PADDED_SIZES)


@pytest.mark.parametrize(("takes_jpegs", "on_gpu"), [(True, 12), (False, 0)])
def test_the_fast_path_splits_a_batch_between_gpu_and_cpu(network, takes_jpegs, on_gpu):
    predictor = fast(network, stage := PillowStage(), takes_jpegs)
    stage.decoded = 0
    assert_rows_and_failures_keep_their_places(predictor)
    assert stage.decoded == on_gpu


def test_the_plain_engine_takes_tensors(bundle):
    predictor, _ = plain(Network.for_tensors(bundle, "fp32"), TensorStacker())
    reds = [np.full((3, 16, 16), (4 * n + 2) / 255, np.float32) for n in (5, 9, 30)]
    assert best(predictor, reds) == [5, 9, 30]


def test_no_engine_uses_the_gpu_while_another_model_is_captured(network):
    predictors = [plain(network)[0], fast(network, PillowStage(), False)]
    with ThreadPoolExecutor() as threads:
        with capturing():
            runs = [threads.submit(best, predictor, [shade(3)]) for predictor in predictors]
            assert not wait(runs, timeout=0.2).done
        assert [run.result(10) for run in runs] == [[3], [3]]
        with using_gpu():
            capture = threads.submit(capturing()(lambda: None))
            assert not wait([capture], timeout=0.2).done
        capture.result(10)


@pytest.mark.skipif(has_cuda_provider(), reason="needs the CPU build of onnxruntime")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start(bundle, monkeypatch, caplog, tmp_path):
    """Left to itself, onnxruntime would run this on the CPU."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(Devices, "driver", tmp_path)

    def engine_for(device):
        return Devices(device, "fp32", 1).open(bundle).engine

    with pytest.raises(ModelError, match=r"CUDA can't be used.*nvidia-smi"):
        engine_for("cuda:1")
    with caplog.at_level(logging.WARNING):
        assert engine_for("auto").device == "cpu"
    assert "A GPU IS PRESENT" in caplog.text
