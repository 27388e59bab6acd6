"""A session on onnxruntime's CUDA provider, with all real computation on the GPU."""

import contextlib
import ctypes
import io
import logging
from typing import NamedTuple

import onnxruntime

from convserve_models.errors import ModelError
from convserve_models.inference.network import Network
from convserve_models.inference.session import load_graph

log = logging.getLogger(__name__)

CUDA = "CUDAExecutionProvider"

# onnxruntime leaves arithmetic on shapes to the CPU by design. These operators do that work, and
# the provider has kernels for them where they work on activations.
_SHAPE_OPERATORS = frozenset(
    "Add Cast Ceil Concat ConstantOfShape Div Equal Expand Floor Gather Greater Identity Less Max "  # noqa: SIM905
    "Min Mod Mul Neg Range ReduceProd Reshape Shape Size Slice Split Sqrt Squeeze Sub Unsqueeze "
    "Where".split()
)


class CudaSession(NamedTuple):
    session: onnxruntime.InferenceSession
    captures: bool  # Whether its runs are captured as CUDA graphs.


class UnsuitedNetworkError(ModelError):
    """The GPU works, but can't run this network."""


def capturing_session(network: Network, gpu: int, stream: int) -> CudaSession:
    options = {
        "user_compute_stream": str(stream),
        "fuse_conv_bias": int(network.precision == "fp16"),
    }
    try:
        return CudaSession(open_session(network, gpu, enable_cuda_graph=1, **options), True)
    except ModelError as error:
        if "cannot use the graph capture feature" not in str(error):
            raise
    session = open_session(network, gpu, **options)
    log.warning(
        "The network in %s branches or needs the CPU as it runs, so it runs without CUDA graphs.",
        network.graph.parent,
    )
    return CudaSession(session, False)


def open_session(network: Network, gpu: int, **options: object) -> onnxruntime.InferenceSession:
    _load_libraries()
    graph, half = network.graph.read_bytes(), network.precision == "fp16"
    # TF32 keeps 10 bits, which is not PyTorch's FP32 answer. But without it the provider drops
    # every tensor-core engine, whatever the type.
    options |= {"device_id": gpu, "use_tf32": int(half)}
    session = load_graph(graph, network.weights, (CUDA, options), threads=1)
    # Tensor cores take channels-last. But asking for it also moves any arithmetic on shapes to the
    # GPU, and every run would then wait to fetch its results.
    if half and not _operators_on_cpu(session):
        del session
        session = load_graph(
            graph, network.weights, (CUDA, options | {"prefer_nhwc": 1}), threads=1
        )
    if computing := sorted(_operators_on_cpu(session) - _SHAPE_OPERATORS):
        raise UnsuitedNetworkError(
            f"onnxruntime has no CUDA kernel for this network's {', '.join(computing)}, and would "
            "run that part on the CPU."
        )
    return session


def _load_libraries() -> None:
    """Raises OSError naming one that is missing, which onnxruntime would only print."""
    onnxruntime.set_default_logger_severity(4)
    with contextlib.redirect_stdout(io.StringIO()):
        onnxruntime.preload_dlls()  # NVIDIA's libraries from pip are not on the loader's path.
    for library in (
        "libcuda.so.1",
        "libcudart.so.13",
        "libcublasLt.so.13",
        "libcublas.so.13",
        "libcurand.so.10",
        "libcudnn.so.9",
    ):
        ctypes.CDLL(library)


def _operators_on_cpu(session: onnxruntime.InferenceSession) -> set[str]:
    parts = session.get_provider_graph_assignment_info()
    return {node.op_type for part in parts if part.ep_name != CUDA for node in part.get_nodes()}
