import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from convserve_models.imaging import decode
from convserve_models.imaging.budget import SMALL_PIXELS, NoBudgetError, PixelBudget
from shades import SHADE_RECIPE
from support import encode

LARGE = SMALL_PIXELS + 1


def test_a_large_picture_waits_for_room_and_a_small_one_never_does():
    budget, admitted = PixelBudget(2 * LARGE), threading.Event()

    def take(pixels):
        with budget.for_one_picture() as reserve:
            reserve(pixels)
            admitted.set()

    with ThreadPoolExecutor() as threads, budget.for_one_picture() as reserve:
        reserve(LARGE)
        reserve(2 * LARGE)  # In place of the first, or this would wait for ever.
        threads.submit(take, LARGE)
        assert not admitted.wait(0.2)
        threads.submit(take, SMALL_PIXELS).result(10)
        admitted.clear()
    assert admitted.is_set()


def test_what_counts_is_what_is_really_unpacked():
    large, nothing = Image.new("RGB", (2400, 2000)), PixelBudget(0)
    assert decode(encode(large, "JPEG"), SHADE_RECIPE, nothing).shape == SHADE_RECIPE.shape
    for data in (encode(large), encode(large, "JPEG", progressive=True)):
        with pytest.raises(NoBudgetError):
            decode(data, SHADE_RECIPE, nothing)
