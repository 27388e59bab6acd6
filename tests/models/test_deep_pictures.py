"""Valid files that decoders tend to misread: the right pixels, or a refusal that says why."""

import io
import itertools

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from convserve_models.errors import ImageError
from convserve_models.imaging.picture import open_picture
from support import CAT, encode

RGB = np.asarray(Image.open(CAT).convert("RGB").resize((64, 48)))
GREY = RGB[..., 1]


def pixels(data):
    return open_picture(data, 3).decode(1)[0].astype(int)


def tiff(samples, **options):
    tifffile.imwrite(file := io.BytesIO(), samples, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("depth", "photometric", "planar", "order", "compression"),
    list(
        itertools.product(
            ["u1", "u2"], ["rgb", "minisblack", "miniswhite"], [False, True], "<>", [None, "zlib"]
        )
    ),
)
def test_no_tiff_layout_is_misread(depth, photometric, planar, order, compression):
    shown = RGB if photometric == "rgb" else GREY
    stored = (255 - shown if photometric == "miniswhite" else shown).astype(depth)
    stored *= np.iinfo(depth).max // 255
    options = {"photometric": photometric, "byteorder": order, "compression": compression}
    if planar := planar and photometric == "rgb":
        stored, options["planarconfig"] = stored.transpose(2, 0, 1), "separate"
    data = tiff(stored, **options)
    if depth == "u2" and planar and not compression:
        with pytest.raises(ImageError, match="The TIFF is planar"):
            pixels(data)
    else:
        assert np.abs(pixels(data) - np.atleast_3d(shown)).max() <= 1


def test_a_packed_12_bit_tiff():
    bits = (GREY[..., None].astype(np.uint16) << 4 >> np.arange(11, -1, -1)) & 1
    rows = np.packbits(bits.astype(np.uint8)).reshape(len(GREY), -1)
    with tifffile.TiffFile(file := io.BytesIO(tiff(rows))) as opened:
        opened.pages[0].tags["ImageWidth"].overwrite(GREY.shape[1])
        opened.pages[0].tags["BitsPerSample"].overwrite(12)
    assert np.array_equal(pixels(file.getvalue())[..., 0], GREY)


def test_samples_with_no_known_range_are_refused_by_name():
    for samples in (np.float32(RGB), np.float32(GREY), np.int8(GREY)):
        with pytest.raises(ImageError, match="floating-point"):
            pixels(tiff(samples, photometric="rgb" if samples.ndim == 3 else "minisblack"))
    twelve_bits = encode(RGB, "JPEG").replace(b"\xff\xc0\0\x11\x08", b"\xff\xc1\0\x11\x0c")
    with pytest.raises(ImageError, match="12-bit samples"):
        pixels(twelve_bits)


JPEGS = [
    encode(RGB, "JPEG"),
    encode(GREY, "JPEG", optimize=True),
    encode(RGB, "JPEG", progressive=True),
    encode(RGB, "JPEG", restart_marker_rows=1),
]


@given(
    st.sampled_from(JPEGS), st.sampled_from([b"", bytes(500), b"\0\0\0\x18ftypmp42"]), st.binary()
)
def test_a_jpeg_that_lacks_only_its_end_marker_is_whole(whole, trailer, more):
    assert np.array_equal(pixels(whole[:-2] + trailer + more * bool(trailer)), pixels(whole))


@given(st.sampled_from(JPEGS), st.floats(0.3, 0.98), st.sampled_from([b"", bytes(5000)]))
def test_a_jpeg_that_lost_pixels_is_refused(whole, kept, padding):
    with pytest.raises(ImageError):
        pixels(whole[: int(kept * len(whole))] + padding)


def test_a_progressive_jpeg_that_lost_a_whole_scan_is_refused():
    with pytest.raises(ImageError, match="truncated"):
        pixels(JPEGS[2].rpartition(b"\xff\xda")[0])
