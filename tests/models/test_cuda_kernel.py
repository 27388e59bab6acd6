"""The resampling kernel, compiled as plain C++ and run one thread after another."""

import ctypes
import shutil
import subprocess

import msgspec
import numpy as np
import pytest
from PIL import Image

from convserve_models.bundle.presets import PRESETS
from convserve_models.imaging import prepare
from convserve_models.imaging.picture import open_picture
from convserve_models.inference.cuda import plan
from convserve_proto import RawImage
from support import CAT, ROOT, encode

pytestmark = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

HARNESS = """
#include <algorithm>
#include <cmath>
using std::max;
using std::min;
#define __device__
#define __global__
struct { int x, y; } blockIdx, blockDim, threadIdx;
#include "resample.cu"
extern "C" void launch(const Order* orders, unsigned char* batch, int images) {
    blockDim.x = 256;
    for (blockIdx.y = 0; blockIdx.y < images; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x <= WIDTH * HEIGHT / 256; ++blockIdx.x)
            for (threadIdx.x = 0; threadIdx.x < 256; ++threadIdx.x) resample(orders, batch);
}
"""


@pytest.mark.parametrize(
    "recipe",
    [
        PRESETS["imagenet"],
        PRESETS["imagenet-235"],
        msgspec.structs.replace(PRESETS["imagenet-squash"], width=100),
    ],
    ids=["bilinear", "bicubic", "oblong"],
)
def test_the_kernel_gives_the_cpus_pixels(recipe, tmp_path):
    flags = [*plan.kernel_options(recipe), f"-I{ROOT}/models/convserve_models/inference/cuda"]
    command = ["c++", "-O2", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "kernel.so", *flags]
    subprocess.run(command, input=HARNESS, text=True, check=True)

    cat, sources = Image.open(CAT).convert("RGB").resize((421, 300)), []
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        sources.append(encode(cat, "JPEG", exif=exif))
    sources += [
        RawImage(h, w, 3, cat.resize((w, h)).tobytes()) for w, h in ((224, 224), (9, 400), (1, 1))
    ]
    stored = [open_picture(source, 3).decode(1)[0] for source in sources]
    geometries = [plan.geometry_on_gpu(source, recipe) for source in sources]
    expected = [prepare(source, recipe) for source in sources]
    # Pixels that the CPU has prepared must come through as they are.
    stored.append(np.ascontiguousarray(expected[0]))
    geometries.append(plan.unchanged(recipe))

    pairs = zip(stored, geometries, strict=True)
    orders = np.array(
        [(p.ctypes.data, p.strides[0], *geometry) for p, geometry in pairs], plan.ORDER
    )
    batch = np.zeros((len(orders), *recipe.shape), np.uint8)
    ctypes.CDLL(tmp_path / "kernel.so").launch(orders.ctypes, batch.ctypes, len(orders))
    assert np.abs(batch[:-1].astype(int) - expected).max() <= 2
    assert np.array_equal(batch[-1], expected[0])
