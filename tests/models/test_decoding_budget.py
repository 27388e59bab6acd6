import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from convserve_models.errors import ImageError, PutOffError
from convserve_models.imaging import decode, picture
from convserve_models.imaging.budget import SMALL_BYTES, DecodingBudget, large_pictures_only_if
from shades import SHADE_RECIPE
from support import CAT, encode

LARGE = SMALL_BYTES + 1


def test_a_large_picture_waits_for_room_and_a_small_one_never_does():
    budget, admitted = DecodingBudget(2 * LARGE), threading.Event()

    def take(size):
        with budget.for_one_picture() as reserve:
            reserve(size)
            admitted.set()

    with ThreadPoolExecutor() as threads, budget.for_one_picture() as reserve:
        reserve(LARGE)
        reserve(2 * LARGE)  # In place of the first, or this would wait for ever.
        threads.submit(take, LARGE)
        assert not admitted.wait(0.2)
        threads.submit(take, SMALL_BYTES).result(10)
        admitted.clear()
    assert admitted.is_set()


def test_what_counts_is_what_is_really_unpacked():
    large = Image.new("RGB", (2400, 2000))
    with large_pictures_only_if(lambda: False):
        assert decode(encode(large, "JPEG"), SHADE_RECIPE).shape == SHADE_RECIPE.shape
        for data in (encode(large), encode(large, "JPEG", progressive=True)):
            with pytest.raises(PutOffError):
                decode(data, SHADE_RECIPE)


def test_a_huge_webp_gives_the_same_pixels_from_its_own_process(monkeypatch):
    (exif := Image.Exif())[0x0112] = 6
    image = Image.open(CAT).convert("RGBA").resize((2400, 2000))
    expected = decode(data := encode(image, "WEBP", method=0, exif=exif), SHADE_RECIPE)
    monkeypatch.setattr(picture, "_MAX_PIXELS_UNDER_GIL", 4_000_000)
    assert (decode(data, SHADE_RECIPE) == expected).all()
    with pytest.raises(ImageError, match="damaged"):
        decode(data[:40] + bytes(2000) + data[2040:-3000] + b"\xff" * 3000, SHADE_RECIPE)
    answers = iter([True, True, False])  # Before the wait, after it, and while it is decoded.
    with large_pictures_only_if(lambda: next(answers)), pytest.raises(PutOffError):
        decode(data, SHADE_RECIPE)
