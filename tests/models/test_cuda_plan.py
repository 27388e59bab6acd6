import pytest
from PIL import Image

from convserve_models.bundle.presets import PRESETS
from convserve_models.inference.cuda import plan
from convserve_models.inference.session import MAX_BATCH
from convserve_proto import RawImage
from support import CAT, encode

RECIPE = PRESETS["imagenet"]
cat = Image.open(CAT).convert("RGB")


def test_every_batch_fits_a_graph_and_is_at_least_half_of_it():
    for images in range(1, MAX_BATCH + 1):
        assert images <= plan.padded_size(images) < 2 * images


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
