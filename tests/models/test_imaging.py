import contextlib
import io

import numpy as np
import pillow_heif
import png
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageOps
from torchvision import transforms

from convserve_models.bundle.presets import PRESETS
from convserve_models.errors import ImageError
from convserve_models.imaging import assemble, prepare
from convserve_models.imaging.picture import open_picture
from convserve_proto import RawImage
from support import CAT, encode, png_claiming

IMAGENET = PRESETS["imagenet"]
cat = Image.open(CAT).convert("RGB")


def torchvision_pixels(image, recipe=IMAGENET):
    size = recipe.shorter_side or (recipe.height, recipe.width)
    resize = transforms.Resize(size, transforms.InterpolationMode(recipe.interpolation))
    return np.asarray(transforms.CenterCrop(224)(resize(image.convert("RGB"))))


def difference(ours, reference):
    return np.abs(ours.astype(int) - reference)


def opened(data):
    return Image.open(io.BytesIO(data))


@given(
    st.integers(8, 700),
    st.integers(8, 700),
    st.sampled_from(["imagenet", "imagenet-235", "imagenet-squash"]),
)
@example(256, 257, "imagenet")
@example(224, 224, "imagenet-squash")
@example(224, 500, "imagenet-squash")
def test_pixels_are_torchvisions_at_any_size(width, height, preset):
    # Noise shows a shift of a fraction of a pixel. It stays clear of where bicubic would clip.
    noise = np.random.default_rng(0).integers(50, 206, (height, width, 3), np.uint8)
    ours = prepare(RawImage(height, width, 3, noise.tobytes()), PRESETS[preset])
    assert difference(ours, torchvision_pixels(Image.fromarray(noise), PRESETS[preset])).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("format", "size"),
    [
        ("JPEG", (451, 300)),
        ("JPEG", (2403, 2051)),
        ("PNG", (301, 450)),
        ("TIFF", (451, 300)),
        ("WEBP", (451, 300)),
        ("TIFF", (2403, 2051)),
    ],
)
def test_exif_orientation_and_reduced_decoding_keep_the_crop(orientation, format, size):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encode(cat.resize(size), format, exif=exif)
    reference = torchvision_pixels(ImageOps.exif_transpose(opened(data)))
    assert difference(prepare(data, IMAGENET), reference).mean() < 0.5


def test_real_files_in_every_orientation(data):
    upright, *turned = (
        prepare(p.read_bytes(), IMAGENET) for p in sorted(data.glob("orientation/*.jpg"))
    )
    assert len(turned) == 7
    assert all(difference(pixels, upright).mean() < 4 for pixels in turned)  # Each has its number.


@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("RGB", "MPO", {"save_all": True, "append_images": [cat.rotate(90)]}),
        ("RGB", "JPEG", {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7fbroken"}),
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {}),
        ("P", "GIF", {}),
        ("1", "PNG", {}),
        ("RGB", "BMP", {}),
        ("RGB", "AVIF", {}),
        ("RGB", "HEIF", {}),
        ("RGB", "WEBP", {"save_all": True, "append_images": [cat.rotate(90)]}),
        ("CMYK", "TIFF", {"compression": "tiff_lzw"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_formats_and_modes(mode, format, options):
    data = encode(cat.convert(mode), format, **options)
    assert difference(prepare(data, IMAGENET), torchvision_pixels(opened(data))).mean() < 0.5


@pytest.mark.parametrize("format", ["HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_phones_formats_are_turned_once(format, orientation):
    """They store the turn in the container, and may repeat it in EXIF."""
    stored = cat.resize((96, 64))
    stored.getexif()[0x0112] = orientation
    data = encode(stored, format, exif=stored.getexif().tobytes(), quality=90)
    reference = torchvision_pixels(ImageOps.exif_transpose(stored))
    assert difference(prepare(data, IMAGENET), reference).mean() < 3


def test_a_ten_bit_heic_is_scaled():
    deep = np.asarray(cat.resize((96, 64))).astype(np.uint16) * 257
    pillow_heif.from_bytes("RGB;16", (96, 64), deep.tobytes()).save(
        file := io.BytesIO(), quality=90
    )
    reference = torchvision_pixels(cat.resize((96, 64)))
    assert difference(prepare(file.getvalue(), IMAGENET), reference).mean() < 3


def assert_shown_as_pypng_reads_it(data):
    width, height, rows, info = png.Reader(bytes=data).asRGBA()
    rgba = np.array(list(rows)).reshape(height, width, 4) / (2 ** info["bitdepth"] - 1)
    over_white = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])
    assert np.abs(open_picture(data, 3).decode(1)[0] - over_white).max() < 2


def test_pngsuite(data):
    files = sorted(data.glob("pngsuite/*.png"))
    assert len(files) > 40
    for path in files:
        assert_shown_as_pypng_reads_it(path.read_bytes())


@pytest.mark.parametrize(
    ("channels", "depth"), [(1, 1), (1, 2), (1, 4), (1, 8), (1, 16), (3, 8), (3, 16)]
)
def test_a_transparent_colour_at_any_depth(channels, depth):
    key, other = (2**depth // 5 or depth - 1,) * channels, (2 ** (depth - 1),) * channels
    writer = png.Writer(2, 1, greyscale=channels == 1, bitdepth=depth, transparent=key)
    writer.write(file := io.BytesIO(), [key + other])
    assert_shown_as_pypng_reads_it(file.getvalue())


def test_a_cmyk_jpeg_is_not_inverted():
    red = encode(Image.new("CMYK", (32, 32), (0, 255, 255, 0)), "JPEG")
    assert difference(prepare(red, IMAGENET), (255, 0, 0)).max() <= 2


def test_harmless_flaws_that_strict_decoding_refuses():
    sound = encode(cat, "JPEG")
    flawed = sound.replace(b"\xff\xc4", b"junk\xff\xc4", 1) + b"trailing"
    assert difference(prepare(flawed, IMAGENET), prepare(sound, IMAGENET)).max() <= 1


def test_sixteen_bit_grey_is_scaled():
    grey = np.asarray(cat.convert("L"))
    deep = encode(grey.astype(np.uint16) * 257)
    assert np.array_equal(prepare(deep, IMAGENET), prepare(encode(grey), IMAGENET))


def test_colour_under_transparency_stays_hidden():
    hidden = cat.copy()
    hidden.putalpha(0)
    assert prepare(encode(hidden), IMAGENET).min() == 255
    assert prepare(RawImage(cat.height, cat.width, 4, hidden.tobytes()), IMAGENET).min() == 255
    assert prepare(encode(Image.new("P", (9, 9)), transparency=0), IMAGENET).min() == 255


@pytest.mark.parametrize("size", [(1, 1), (1, 20_000), (20_000, 1)])
@pytest.mark.parametrize("preset", PRESETS)
def test_extreme_shapes(size, preset):
    pixels = prepare(encode(Image.new("RGB", size, "black")), PRESETS[preset])
    assert (pixels.shape, pixels.max()) == (PRESETS[preset].shape, 0)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "empty"),
        (b"<html>Not found</html>", "not a JPEG"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "header is damaged"),
        *(
            (encode(cat, kind)[:10_000], "damaged")
            for kind in ("HEIF", "AVIF", "WEBP", "GIF", "BMP")
        ),
        (encode(cat, "JPEG", progressive=True) + b"\xff\xda\0" * 100, "100 scans"),
        (encode(cat, "JPEG")[:6000], "truncated"),
        (encode(cat)[:60_000], "truncated"),
        (png_claiming(12_000, 12_000), "too large"),
        (png_claiming(60_000, 60_000), "too large"),
        (png_claiming(1, 100_000), "too large"),
        (encode(np.ones((9, 9), np.float32), "TIFF"), "floating-point"),
        (RawImage(2, 2, 3, bytes(11)), "12 bytes"),
        (RawImage(2, 2, 2, bytes(8)), "channels"),
        (RawImage(0, 2, 3, b""), "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_refusals_name_their_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        prepare(source, IMAGENET)


@given(
    st.sampled_from(["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF"]),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), min_size=1, max_size=4),
)
@pytest.mark.filterwarnings("ignore")
def test_a_corrupted_file_gives_pixels_or_an_image_error(format, changes):
    data = bytearray(encode(cat.resize((40, 30)), format))
    for position, value in changes:
        data[position % len(data)] = value
    with contextlib.suppress(ImageError):
        assert prepare(bytes(data), IMAGENET).shape == IMAGENET.shape


@given(
    st.lists(arrays(np.uint8, st.sampled_from([(28, 28, 1), (3, 70, 1), (70, 65, 1)])), max_size=6)
)
def test_a_digit_is_framed_the_same_in_any_company(pages):
    recipe = PRESETS["digit"]
    for page, frame in zip(pages, assemble(pages, recipe), strict=True):
        assert np.array_equal(frame, assemble([page], recipe)[0])


def test_a_digit_is_cropped_and_scaled_as_pillow_would():
    ink = np.random.default_rng(0).integers(128, 256, (50, 30), np.uint8)
    frame = prepare(encode(np.pad(ink, ((3, 9), (20, 5)))), PRESETS["digit"])[..., 0]
    expected = np.asarray(Image.fromarray(ink).resize((12, 20), Image.Resampling.BILINEAR))
    assert (
        difference(frame, np.pad(expected * (255 / expected.max()), ((6, 6), (10, 10)))).max() <= 2
    )
