import time

import numpy as np
import psutil
import pytest

from convserve_models.imaging import pool as decoder_pool
from convserve_models.imaging.batch import decode_batch
from convserve_proto import RawImage
from shades import SHADE_RECIPE
from support import shade

IMAGES = [shade(1), b"bad", RawImage(1, 1, 3, b"abc"), shade(2)]


def helpers():
    children = [c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE]
    return [child for child in children if decoder_pool.__name__ in child.cmdline()]


@pytest.fixture
def by_a_helper(monkeypatch):
    """Decodes until a helper, and not the calling thread, has done it."""
    pool = decoder_pool.DecoderPool(limit=1)
    monkeypatch.setattr(decoder_pool, "decode_batch", lambda *_: None)

    def decode(images):
        deadline = time.monotonic() + 60
        while (decoded := pool.decode(images, SHADE_RECIPE)) is None:
            assert time.monotonic() < deadline
            time.sleep(0.02)
        return decoded

    yield decode
    pool.close()
    assert not helpers()


@pytest.mark.parametrize("images", [IMAGES, [b"bad"]], ids=["mixed", "all bad"])
def test_a_helper_gives_what_a_thread_gives(by_a_helper, images):
    theirs, ours = by_a_helper(images), decode_batch(images, SHADE_RECIPE)
    assert theirs.failures == ours.failures
    assert theirs.pixels.tobytes() == ours.pixels.tobytes()


def test_a_dead_helper_is_replaced(by_a_helper):
    before = by_a_helper(IMAGES)
    (first,) = helpers()
    first.kill()
    after = by_a_helper(IMAGES)
    assert np.array_equal(after.pixels, before.pixels)
    assert after.failures == before.failures
    assert len(helpers()) == 1


def test_a_helper_leaves_a_large_picture_to_the_server(by_a_helper, monkeypatch):
    by_a_helper(IMAGES)
    monkeypatch.setattr(decoder_pool, "decode_batch", lambda *_: "by the server")
    assert by_a_helper([shade(1, size=(2400, 2000))]) == "by the server"
