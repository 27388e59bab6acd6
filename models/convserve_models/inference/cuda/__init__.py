"""Running on an NVIDIA GPU. `engine`, `stage` and `nvjpeg` need the `cuda` extra to import."""

import sys

from convserve_models.bundle.manifest import Preprocessing
from convserve_models.imaging.pool import DecoderPool
from convserve_models.inference.cuda.capture import using_gpu
from convserve_models.inference.cuda.decoder import GpuDecoder
from convserve_models.inference.cuda.plan import BATCHES_UNDER_WAY
from convserve_models.inference.engine import Decoder, Engine
from convserve_models.inference.network import Network

# The thread that feeds the GPU would otherwise wait up to 5 ms, several times a batch, for the GIL.
_SWITCH_SECONDS = 0.0005


def open_engine(network: Network, gpu: int) -> Engine:
    from convserve_models.inference.cuda.engine import CudaEngine

    sys.setswitchinterval(_SWITCH_SECONDS)
    return CudaEngine(network, gpu)


def open_decoder(
    recipe: Preprocessing, precision: str, gpu: int, cores: int, pool: DecoderPool
) -> Decoder:
    from convserve_models.inference.cuda.stage import Stage

    # FP32 promises PyTorch's answers, and the GPU's JPEG decoder rounds differently.
    takes_jpegs = precision == "fp16" and recipe.channels == 3 and recipe.fit != "digit"
    with using_gpu():
        stages = [Stage(recipe, gpu, takes_jpegs) for _ in range(BATCHES_UNDER_WAY)]
    return GpuDecoder(recipe, stages, cores, pool)
