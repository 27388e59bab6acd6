"""More work than the server can do, and more bytes than it should hold."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from convserve import Client, DeadlineExceededError, InvalidImageError, OverloadedError
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub
from convserve_server.api.uploads import Uploads
from support import eventually, png_claiming, serving, shade, top1


def request(data):
    return pb.ClassifyRequest(image=pb.Image(encoded=data))


def test_abandoned_work_is_skipped_and_health_answers_meanwhile(gated, gate):
    with gated() as server, server.channel() as channel, Client(server.target) as client:
        stub = ClassifierStub(channel)
        first = stub.Classify.future(request(shade(1)))
        eventually(lambda: "running" in server.log)
        cancelled = stub.Classify.future(request(shade(2)))
        eventually(lambda: server.metric("convserve_queued_images") == 2)
        cancelled.cancel()
        with pytest.raises(DeadlineExceededError):
            client.classify(shade(3), timeout=1)
        for status in ("CANCELLED", "DEADLINE_EXCEEDED"):
            eventually(lambda s=status: server.metric("convserve_requests_total", status=s) == 1)
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert (health.status, server.http("/readyz")[0]) == (health.SERVING, 200)

        gate.unlink()
        assert top1([first.result()]) == [1]
        eventually(lambda: server.metric("convserve_queued_bytes") == 0)
        assert server.log.count("running") == 1


def test_a_call_that_could_not_be_answered_in_time_is_refused_at_once(gated, gate):
    with gated() as server, server.channel() as channel:
        images = [pb.Image(encoded=shade(1))] * 1000
        bulk = ClassifierStub(channel).ClassifyBatch.future(pb.ClassifyBatchRequest(images=images))
        eventually(lambda: server.metric("convserve_queued_images") == 1000)
        with Client(server.target, retries=0) as client, ThreadPoolExecutor() as thread:
            with pytest.raises(OverloadedError, match="deadline"):
                client.classify(shade(2), timeout=3)
            unhurried = thread.submit(client.classify, shade(2), timeout=600)
            eventually(lambda: server.metric("convserve_queued_images") == 1001)
            gate.unlink()
            assert top1([unhurried.result()]) == [2]
        assert len(bulk.result().outcomes) == 1000


def test_only_what_may_pass_is_retried(gated, gate, connect):
    with gated("--max-queue", 1) as server, server.channel() as channel:

        def count(status):
            return server.metric("convserve_requests_total", status=status)

        blocker = ClassifierStub(channel).Classify.future(request(shade(1)))
        eventually(lambda: "running" in server.log)
        with pytest.raises(OverloadedError):
            connect(server.target, retries=2).classify(shade(2))
        assert count("RESOURCE_EXHAUSTED") == 3
        assert server.http("/v1/models/shades/classify", shade(2))[0] == 429

        client = connect(server.target, retries=100)
        with ThreadPoolExecutor() as thread:
            thread.submit(
                lambda: eventually(lambda: count("RESOURCE_EXHAUSTED") > 4) and gate.unlink()
            )
            assert top1([client.classify(shade(2)), blocker.result()]) == [2, 1]
        with pytest.raises(InvalidImageError):
            client.classify(b"bad")
        assert count("INVALID_ARGUMENT") == 1


def test_a_flood_of_large_files_is_not_all_held_at_once(gated, gate):
    photo = request(shade(5) + bytes(30_000_000)).SerializeToString()
    with gated() as server, server.channel() as channel:
        classify = channel.unary_unary("/convserve.v1.Classifier/Classify")
        calls = [classify.future(photo) for _ in range(100)]
        eventually(lambda: sum(call.done() for call in calls) == 100 - 2**29 // len(photo))
        gate.unlink()
        assert {call.code() for call in calls} == {
            grpc.StatusCode.OK,
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        }
        assert peak_megabytes(server) < 1800  # They come to 3,000.


def peak_megabytes(server):
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1e3


def test_images_past_the_limit_are_refused_under_a_cap_on_memory(shades_bundle):
    with serving(shades_bundle) as server, Client(server.target) as client:
        client.classify(shade(1))
        process = psutil.Process(server.process.pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 2**27,) * 2)
        for size in ((12_000, 12_000), (60_000, 60_000), (1, 100_000)):
            with pytest.raises(InvalidImageError, match="too large"):
                client.classify(png_claiming(*size))


def test_senders_that_stall_do_not_stop_the_others(server, client):
    hold = threading.Event()
    with server.channel() as channel:
        classify = channel.stream_unary("/convserve.v1.Classifier/Classify")
        stalled = [classify.future(iter(hold.wait, True)) for _ in range(40)]
        assert top1([client.classify(shade(3), "shades")]) == [3]
        hold.set()
        assert {call.code() for call in stalled} == {grpc.StatusCode.INVALID_ARGUMENT}


def test_turns_are_bounded_go_to_the_newest_and_survive_cancellation():
    async def scenario():
        uploads, inside, leave = Uploads(cores=1, lease=600), [], asyncio.Semaphore(0)

        async def upload(number):
            with await uploads.turn():
                inside.append(number)
                await leave.acquire()

        tasks = [asyncio.create_task(upload(n)) for n in range(20)]
        await asyncio.sleep(0)
        assert inside == [*range(16)]
        tasks[18].cancel()
        leave.release()
        await asyncio.sleep(0)
        tasks[19].cancel()  # After its turn came, and before it woke.
        for _ in range(5):
            await asyncio.sleep(0)
        assert inside[16:] == [17]

    asyncio.run(scenario())
