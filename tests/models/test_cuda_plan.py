import io
import re

import numpy as np
import pytest
from PIL import Image, ImageOps

from convserve_models.cuda import plan
from convserve_models.imaging import RawImage, prepare
from convserve_models.presets import PRESETS
from convserve_models.runtime import MAX_BATCH
from support import CAT, ROOT, encode

RECIPE = PRESETS["imagenet"]
cat = Image.open(CAT).convert("RGB")


def test_every_batch_fits_a_graph_and_is_at_least_half_of_it():
    for images in range(1, MAX_BATCH + 1):
        assert images <= plan.padded_size(images) < 2 * images


def test_orders_have_the_kernels_fields():
    struct = re.search(
        r"struct Order {(.*?)}",
        (ROOT / "models/convserve_models/cuda/resample.cu").read_text(),
        re.S,
    )
    assert tuple(re.findall(r"(\w+)[,;]", struct[1]))[1:] == plan.ORDER.names[1:]
    assert plan.ORDER.names[2:] == plan.Geometry._fields


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_geometry_carried_out_by_pillow_gives_the_cpus_pixels(orientation):
    (exif := Image.Exif())[0x0112] = orientation
    data = encode(cat, "JPEG", exif=exif)
    order = plan.geometry_on_gpu(data, RECIPE)
    box = (order.left, order.top, order.left + order.crop_width, order.top + order.crop_height)
    image = Image.open(io.BytesIO(data)).resize((224, 224), Image.Resampling.BILINEAR, box)
    image = image.transpose(Image.Transpose.TRANSPOSE) if order.transpose else image
    image = ImageOps.mirror(image) if order.mirror else image
    image = ImageOps.flip(image) if order.flip else image
    assert np.abs(np.asarray(image, int) - prepare(data, RECIPE)).max() <= 2


@pytest.mark.parametrize(
    "source",
    [
        encode(cat),
        encode(cat, "JPEG")[:-500],
        encode(cat, "JPEG", progressive=True),
        encode(cat, "JPEG", keep_rgb=True),
        encode(cat.convert("CMYK"), "JPEG"),
        b"\xff\xd8junk\xff\xd9",
        RawImage(2, 2, 3, bytes(11)),
        RawImage(2, 2, 4, bytes(16)),
        RawImage(600, 600, 3, bytes(600 * 600 * 3)),
    ],
    ids=["png", "cut", "progressive", "rgb", "cmyk", "junk", "short", "rgba", "large"],
)
def test_what_the_gpu_might_misread_goes_the_cpus_way(source):
    assert plan.geometry_on_gpu(source, RECIPE) is None
