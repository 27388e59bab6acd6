"""The logic around the GPU, with the CPU standing in for it."""

import contextlib
import io
import logging
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from convserve_models.bundle import Bundle
from convserve_models.cuda.capture import capturing, using_gpu
from convserve_models.cuda.plan import PADDED_SIZES
from convserve_models.imaging import RawImage
from convserve_server import devices
from convserve_server.cuda_engine import CudaEngine
from convserve_server.cuda_fast_engine import CudaFastEngine
from convserve_server.decoder_pool import DecoderPool
from convserve_server.errors import ServeError
from support import encode, has_cuda_provider, shade


@pytest.fixture
def bundle(shades_bundle):
    return Bundle.open(shades_bundle)


@pytest.fixture
def decoders():
    with contextlib.closing(DecoderPool(limit=0)) as pool:
        yield pool


class Recording:
    def __init__(self, bundle):
        self.session, self.sizes = bundle.session("fp32", 1), set()

    def run(self, batch, rows=None, stream=None):
        self.sizes.add(len(batch))
        return self.session.run(batch[:rows])


class PillowStage:
    """Refuses JPEGs that are 13 pixels wide, as a GPU's decoder may refuse any."""

    stream, decoded, batch = None, 0, np.zeros((32, 16, 16, 3), np.uint8)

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


def assert_rows_and_failures_keep_their_places(engine):
    for count in (1, 3, 12, 32):
        logits, failures, _ = engine.infer(mixed_batch(count), alone=False)
        assert sorted(failures) == [*range(2, count, 5)]
        assert all("cut short" in cause for cause in failures.values())
        assert logits.argmax(axis=1).tolist() == [n for n in range(count) if n not in failures]
    assert engine.infer([b"bad"], alone=True).logits is None


def test_the_plain_engine_runs_only_warm_sizes(bundle, decoders):
    engine = CudaEngine(bundle, "fp32", gpu := Recording(bundle), 2, decoders)
    assert gpu.sizes == set(PADDED_SIZES)
    assert_rows_and_failures_keep_their_places(engine)
    assert gpu.sizes == set(PADDED_SIZES)


@pytest.mark.parametrize(("precision", "on_gpu"), [("fp16", 12), ("fp32", 0)])
def test_the_fast_engine_splits_a_batch_between_gpu_and_cpu(bundle, decoders, precision, on_gpu):
    engine = CudaFastEngine(
        bundle, precision, Recording(bundle), [stage := PillowStage()], 4, decoders
    )
    stage.decoded = 0
    assert_rows_and_failures_keep_their_places(engine)
    assert stage.decoded == on_gpu


def test_the_plain_engine_takes_tensors(bundle, decoders):
    tensors = bundle.for_tensors()
    engine = CudaEngine(tensors, "fp32", Recording(tensors), 2, decoders)
    reds = [np.full((3, 16, 16), (4 * n + 2) / 255, np.float32) for n in (5, 9, 30)]
    assert engine.infer(reds, alone=True).logits.argmax(axis=1).tolist() == [5, 9, 30]


def test_no_engine_uses_the_gpu_while_another_model_is_captured(bundle, decoders):
    gpu = Recording(bundle)
    engines = [
        CudaEngine(bundle, "fp32", gpu, 2, decoders),
        CudaFastEngine(bundle, "fp32", gpu, [PillowStage()], 2, decoders),
    ]
    with ThreadPoolExecutor() as threads:
        with capturing():
            runs = [threads.submit(engine.infer, [shade(3)], True) for engine in engines]
            assert not wait(runs, timeout=0.2).done
        assert [run.result(10).logits.argmax() for run in runs] == [3, 3]
        with using_gpu():
            capture = threads.submit(capturing()(lambda: None))
            assert not wait([capture], timeout=0.2).done
        capture.result(10)


@pytest.mark.skipif(has_cuda_provider(), reason="needs the CPU build of onnxruntime")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_is_listed_but_does_not_start(
    bundle, decoders, monkeypatch, caplog, tmp_path
):
    """Left to itself, onnxruntime would run this on the CPU."""
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(devices, "_DRIVER", tmp_path)

    def engine_for(device):
        return devices.Engines(device, "fp32", False, 1, decoders).open(bundle)

    with pytest.raises(ServeError, match=r"CUDA can't be used.*nvidia-smi"):
        engine_for("cuda:1")
    with caplog.at_level(logging.WARNING):
        assert engine_for("auto").device == "cpu"
    assert "A GPU IS PRESENT" in caplog.text
