"""Choosing the device and the precision, and saying why when it is not what was asked for."""

import importlib.metadata
import logging
from pathlib import Path

import onnxruntime

from convserve_models.bundle import Bundle
from convserve_models.errors import ModelError
from convserve_models.imaging.pool import IN_THREAD, DecoderPool
from convserve_models.inference import cuda
from convserve_models.inference.cpu import CpuEngine
from convserve_models.inference.cuda.plain import PlainEngine
from convserve_models.inference.cuda.provider import CUDA, UnsuitedNetworkError
from convserve_models.inference.draft import DraftedPredictor
from convserve_models.inference.engine import Decoder, Engine, ImageDecoder, TensorStacker
from convserve_models.inference.network import Network
from convserve_models.inference.predictor import Predictor

log = logging.getLogger(__name__)

_FASTEST = {"cpu": "int8", "cuda": "fp16"}
# Decoding holds the GIL for part of its time. That matters once the network could take this many
# images a second. Below it, handing images to helper processes costs more than it saves.
_MAX_THREADED_RATE = 3000
_REINSTALL = (
    "Run `pip uninstall onnxruntime onnxruntime-gpu`, and install convserve with the `cuda` extra "
    "and without `cpu`"
)


class Devices:
    """Opens a predictor for each bundle, warm and checked against its known answers.

    `device` is auto, cpu, cuda or cuda:N. `close` ends the predictors' helper processes.
    """

    driver = Path("/dev/nvidiactl")  # It exists where there is a GPU.

    def __init__(
        self, device: str, precision: str, cores: int, cuda_fast_path: bool = False
    ) -> None:
        self._kind, _, index = device.partition(":")
        self._gpu, self._fast = int(index or 0), precision != "fp32"
        self._drafted = precision == "fastest"
        self._cuda_fast_path, self.cores = cuda_fast_path, cores
        self._pool = DecoderPool(limit=cores)

    def open(self, bundle: Bundle) -> Predictor:
        real, manifest = self._open_real(bundle), bundle.manifest
        if not self._drafted:
            return real
        if real.engine.device != "cpu":
            log.warning(
                "A draft is used only on a CPU, so %s runs as with --precision fast.", manifest.name
            )
            return real
        if not (draft := manifest.draft):
            log.warning(
                "%s has no draft network, so it runs as with --precision fast. Add one with "
                "`convserve export --draft`.",
                manifest.name,
            )
            return real
        network = Network.for_draft(bundle, draft)
        small = _checked(network, TensorStacker(), CpuEngine.tuned(network, self.cores))
        return DraftedPredictor.of(
            real, manifest.preprocessing, small, draft.preprocessing, draft.threshold
        )

    def _open_real(self, bundle: Bundle) -> Predictor:
        if self._kind != "cpu":
            try:
                return self._on_cuda(bundle)
            except _NoCudaError as error:
                if self._kind == "cuda":
                    raise ModelError(f"CUDA can't be used. {error} Or use --device cpu.") from error
                if self.driver.exists():
                    log.warning(
                        "A GPU IS PRESENT BUT CAN'T BE USED. Falling back to the CPU. %s", error
                    )
        network = self._network(bundle, "cpu")
        engine = CpuEngine.tuned(network, self.cores)
        needs_helpers = self.cores > 1 and engine.images_per_s > _MAX_THREADED_RATE
        pool = self._pool if needs_helpers else IN_THREAD
        return _checked(network, ImageDecoder(bundle.manifest.preprocessing, pool), engine)

    def open_for_tensors(self, network: Network, beside: Predictor) -> Predictor:
        """On the same device."""
        engine: Engine = (
            CpuEngine.tuned(network, self.cores)
            if beside.engine.device == "cpu"
            else self._cuda_engine(network)
        )
        return _checked(network, TensorStacker(), engine)

    def close(self) -> None:
        self._pool.close()

    def _on_cuda(self, bundle: Bundle) -> Predictor:
        if CUDA not in onnxruntime.get_available_providers():
            cause = "This onnxruntime has no CUDA provider"
            if any(importlib.metadata.distributions(name="onnxruntime-gpu")):
                cause = "onnxruntime has overwritten onnxruntime-gpu"
            raise _NoCudaError(f"{cause}. {_REINSTALL}.")
        network, recipe = self._network(bundle, "cuda"), bundle.manifest.preprocessing
        try:
            engine = self._cuda_engine(network)
            if not self._cuda_fast_path:
                return _checked(network, ImageDecoder(recipe, self._pool), engine)
            decoder = cuda.open_decoder(
                recipe, network.precision, self._gpu, self.cores, self._pool
            )
            return _checked(network, decoder, engine)
        except UnsuitedNetworkError as error:
            raise _NoCudaError(str(error)) from error
        except ImportError as error:
            raise _NoCudaError(f"A library is missing ({error}). {_REINSTALL}.") from error
        except Exception as error:  # The libraries' errors share no base class.
            raise _NoCudaError(
                f"{str(error).rstrip('.')}. Check that `nvidia-smi` shows GPU {self._gpu}, with "
                "free memory and a driver for CUDA 13, and that CUDA_VISIBLE_DEVICES does not "
                "hide it."
            ) from error

    def _cuda_engine(self, network: Network) -> Engine:
        if self._cuda_fast_path:
            return cuda.open_engine(network, self._gpu)
        return PlainEngine(network, self._gpu, self.cores)

    def _network(self, bundle: Bundle, device: str) -> Network:
        """A bundle holds only the variants that passed their checks."""
        manifest, fastest = bundle.manifest, _FASTEST[device]
        if self._fast and fastest in manifest.variants:
            return Network.for_pixels(bundle, fastest, device)
        if self._fast and device == "cpu":
            log.warning(
                "%s has no int8 variant, so it runs in FP32. Add one with "
                "`convserve export --calibrate IMAGE_DIR`.",
                manifest.name,
            )
        elif self._fast:
            log.warning("%s failed export's fp16 check, so it runs in FP32.", manifest.name)
        return Network.for_pixels(bundle, "fp32", device)


def _checked(network: Network, decoder: Decoder, engine: Engine) -> Predictor:
    network.check(predictor := Predictor(network.precision, decoder, engine, network.head))
    return predictor


class _NoCudaError(Exception):
    """Its message gives the cause and the remedy."""
