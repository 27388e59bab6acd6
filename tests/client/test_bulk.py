"""The window of `classify_many`, against a scripted server."""

from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve import InvalidImageError, UnavailableError
from convserve._transport.bulk import Bulk
from convserve._transport.retry import Replicas
from convserve._transport.route import Route
from convserve.feed import Fed, Feed, ReadAhead
from convserve_proto.v1 import classifier_pb2 as pb


def new_bulk(retries=4):
    return Bulk(pb.Query(), True, Replicas(Route(), retries), timeout=None)


def fill(bulk, feed):
    for _ in range(1025):  # A list gives one image each time, for as long as there is room.
        bulk.read_ahead.ask(feed)


def response(request, queue_ms=0):
    """Each image's bytes spell its class number. Any other image is refused."""
    outcomes = [
        {
            "classification": {
                "predictions": [{"index": int(data)}],
                "timing": {"queue_ms": queue_ms},
            }
        }
        if (data := image.encoded).isdigit()
        else {"error": {"code": 3}}
        for image in request.images
    ]
    return pb.ClassifyBatchResponse(outcomes=outcomes)


@given(st.lists(st.sampled_from(["good", "refused", "unreadable"]), max_size=60), st.randoms())
def test_each_image_yields_once_and_in_order_however_streams_break(kinds, rng):
    images = [{"good": b"%d" % n, "refused": b"x"}.get(kind) for n, kind in enumerate(kinds)]
    bulk, sent, found, breaks = new_bulk(), deque(), [], 5
    feed, (_, next_request) = Feed(images, bulk.add), bulk.new_stream()
    while bulk.read_ahead.unfinished():
        fill(bulk, feed)
        sent += iter(next_request, None)
        if breaks and rng.random() < 0.2:
            (_, next_request), sent, breaks = bulk.new_stream(), deque(), breaks - 1
        elif sent:
            bulk.receive(response(sent.popleft()))
        found += bulk.ready()
    assert [
        None if isinstance(o, InvalidImageError) else o.predictions[0].index for o in found
    ] == [n if kind == "good" else None for n, kind in enumerate(kinds)]


def test_the_window_grows_until_images_queue_and_then_shrinks():
    bulk = new_bulk()
    _, next_request = bulk.new_stream()

    def round_trip(queue_ms):
        fill(bulk, Feed([b"1"] * 2000, bulk.add))
        for request in list(iter(next_request, None)):
            bulk.receive(response(request, queue_ms))
        return len(list(bulk.ready()))

    assert [round_trip(0) for _ in range(10)] == [4, 8, 16, 32, 64, 128, 256, 512, 1024, 1024]
    assert [round_trip(500) for _ in range(2)] == [1024, 4]


def test_reading_ahead_stops_at_128_mib():
    read_ahead = ReadAhead(window=1024)
    posted = []

    def post(fed):
        posted.append(fed)
        read_ahead.add(fed)

    feed = Feed([bytes(50 * 2**20)] * 10, post)
    for _ in range(10):
        read_ahead.ask(feed)
    assert len(posted) == 3
    read_ahead.release_oldest()
    read_ahead.ask(feed)
    assert len(posted) == 4


def test_only_a_server_that_has_answered_is_waited_for():
    bulk = new_bulk(retries=1)
    bulk.add(Fed(b"1", pauses=True))
    bulk.pause_after(UnavailableError())
    with pytest.raises(UnavailableError):
        bulk.pause_after(UnavailableError())
    bulk.receive(pb.ClassifyBatchResponse())
    assert all(0 < bulk.pause_after(UnavailableError()) <= 1 for _ in range(50))
