"""Choosing the device and the precision, and saying why when it is not what was asked for."""

import importlib.metadata
import logging
from pathlib import Path

import onnxruntime

from convserve_models.bundle import Bundle
from convserve_models.cuda.capture import using_gpu
from convserve_models.runtime import CUDA, Session, cuda_provider
from convserve_server.cpu_engine import CpuEngine
from convserve_server.cuda_engine import CudaEngine
from convserve_server.cuda_fast_engine import CudaFastEngine
from convserve_server.decoder_pool import DecoderPool
from convserve_server.engine import Engine
from convserve_server.errors import ServeError

log = logging.getLogger(__name__)

_FASTEST = {"cpu": "int8", "cuda": "fp16"}
_DRIVER = Path("/dev/nvidiactl")
_REINSTALL = (
    "Run `pip uninstall onnxruntime onnxruntime-gpu`, and install convserve with the `cuda` extra "
    "and without `cpu`"
)


class Engines:
    """Makes an engine for each bundle. `device` is auto, cpu, cuda or cuda:N."""

    def __init__(
        self, device: str, precision: str, cuda_fast_path: bool, cores: int, decoders: DecoderPool
    ) -> None:
        self._kind, _, index = device.partition(":")
        self._gpu, self._fast = int(index or 0), precision == "fast"
        self._cuda_fast_path, self._cores, self._decoders = cuda_fast_path, cores, decoders

    def open(self, bundle: Bundle) -> Engine:
        if self._kind != "cpu":
            try:
                return self._on_cuda(bundle)
            except _NoCudaError as error:
                if self._kind == "cuda":
                    raise ServeError(f"CUDA can't be used. {error} Or use --device cpu.") from error
                if _DRIVER.exists():
                    log.warning("A GPU IS PRESENT BUT CAN'T BE USED, so the CPU is. %s", error)
        return CpuEngine(bundle, self._precision(bundle, "cpu"), self._cores, self._decoders)

    def open_for_tensors(self, bundle: Bundle, beside: Engine) -> Engine:
        """On the same device, and in the same precision."""
        bundle = bundle.for_tensors()
        if beside.device == "cpu":
            return CpuEngine(bundle, beside.precision, self._cores, self._decoders)
        return self._plain_cuda(bundle, beside.precision)

    def _plain_cuda(self, bundle: Bundle, precision: str) -> Engine:
        graph, weights = bundle.graph(precision), bundle.weights(precision)
        with using_gpu():
            session = Session(graph, weights, threads=1, provider=cuda_provider(self._gpu))
        return CudaEngine(bundle, precision, session, self._cores, self._decoders)

    def _on_cuda(self, bundle: Bundle) -> Engine:
        if CUDA not in onnxruntime.get_available_providers():
            cause = "This onnxruntime has no CUDA provider"
            if any(importlib.metadata.distributions(name="onnxruntime-gpu")):
                cause = "onnxruntime has overwritten onnxruntime-gpu"
            raise _NoCudaError(f"{cause}. {_REINSTALL}.")
        precision, shared = self._precision(bundle, "cuda"), (self._cores, self._decoders)
        try:
            if self._cuda_fast_path:
                return CudaFastEngine.on_gpu(bundle, precision, self._gpu, *shared)
            return self._plain_cuda(bundle, precision)
        except ImportError as error:
            raise _NoCudaError(f"A library is missing ({error}). {_REINSTALL}.") from error
        except Exception as error:  # Three libraries, whose errors share no base class.
            raise _NoCudaError(
                f"{str(error).rstrip('.')}. Check that `nvidia-smi` shows GPU {self._gpu}, with "
                "free memory and a driver for CUDA 13, and that CUDA_VISIBLE_DEVICES does not "
                "hide it."
            ) from error

    def _precision(self, bundle: Bundle, device: str) -> str:
        """A bundle holds only the variants that passed their checks."""
        manifest, fastest = bundle.manifest, _FASTEST[device]
        if self._fast and fastest in manifest.variants:
            return fastest
        if self._fast and device == "cpu":
            log.warning(
                "%s has no int8 variant, so it is served in FP32. Make one with `convserve export`"
                " and its --calibrate IMAGE_DIR.",
                manifest.name,
            )
        elif self._fast:
            log.warning("%s failed export's fp16 check, so it is served in FP32.", manifest.name)
        return "fp32"


class _NoCudaError(Exception):
    """The cause, and the cure."""
