"""`classify_many` on sources that wait, such as a camera or a queue."""

import asyncio
import io
import queue
import time

import pytest

import convserve
from convserve import AsyncClient, InvalidImageError
from support import serving, shade, top1


def take_turns(classifier, **options):
    """The producer makes each image only after it has the answer to the previous one."""
    frames = queue.Queue()
    frames.put(shade(0))
    found = []
    for result in classifier.classify_many(
        iter(lambda: frames.get(timeout=20), None), "shades", **options
    ):
        found += top1([result])
        frames.put(shade(len(found)) if len(found) < 5 else None)
    return found


def test_a_producer_may_wait_for_each_answer(server, connect):
    assert take_turns(connect(server.target)) == [*range(5)]


def test_a_producer_may_wait_for_each_answer_of_a_loaded_model(shades_bundle):
    with convserve.load(shades_bundle) as model:
        assert take_turns(model) == [*range(5)]


def test_an_async_producer_may_wait_for_each_answer(server):
    async def scenario():
        answered = asyncio.Queue()

        async def frames():
            for n in range(5):
                yield shade(n)
                assert await answered.get() == [n]

        async with AsyncClient(server.target) as client:
            async for result in client.classify_many(frames(), "shades"):
                answered.put_nowait(top1([result]))
        assert answered.empty()

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_the_timeout_does_not_run_while_the_source_is_idle(server, connect):
    def frames():
        yield shade(1)
        time.sleep(1.5)
        yield shade(2)

    assert top1(connect(server.target).classify_many(frames(), "shades", timeout=1)) == [1, 2]


def test_an_idle_stream_outlives_its_server(shades_bundle, connect):
    frames = queue.Queue()
    with serving(shades_bundle, "--drain-timeout", 0) as first:
        results = connect(first.target).classify_many(iter(frames.get, None))
        frames.put(shade(1))
        assert top1([next(results)]) == [1]
    with serving(shades_bundle, "--port", first.port):
        frames.put(shade(2))
        frames.put(None)
        assert top1(results) == [2]


def test_file_objects_and_labels(server, connect):
    client, file = connect(server.target), io.BytesIO(shade(4))
    assert top1([client.classify(file, "shades")]) == [4]
    for wrong, remedy in ((file, "seek"), (io.StringIO("x"), "'rb'")):
        with pytest.raises(InvalidImageError, match=remedy):
            client.classify(wrong, "shades")
    assert client.labels("lenet5") == [*"0123456789"]
