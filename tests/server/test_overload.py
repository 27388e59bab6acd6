"""More work than the server can do, and more bytes than it should hold."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from convserve import AsyncClient, Client, DeadlineExceededError, InvalidImageError, OverloadedError
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub
from convserve_server.api.grpc.exchange import Exchange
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
        calls = [ClassifierStub(channel).Classify.future(request(shade(1))) for _ in range(1000)]
        eventually(lambda: server.metric("convserve_queued_images") == 1000)
        with Client(server.target, retries=0) as client, ThreadPoolExecutor() as thread:
            with pytest.raises(OverloadedError, match="deadline"):
                client.classify(shade(2), timeout=3)
            unhurried = thread.submit(client.classify, shade(2), timeout=600)
            eventually(lambda: server.metric("convserve_queued_images") == 1001)
            gate.unlink()
            assert top1([unhurried.result()]) == [2]
        assert top1(call.result() for call in calls) == [1] * 1000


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
        eventually(lambda: sum(call.done() for call in calls) >= 100 - 9)  # 250 MB, and one more.
        gate.unlink()
        assert {call.code() for call in calls} == {
            grpc.StatusCode.OK,
            grpc.StatusCode.RESOURCE_EXHAUSTED,
        }
        assert peak_megabytes(server) < 2500  # They come to 3,000.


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


def test_a_lone_call_goes_ahead_of_most_of_a_large_request(gated, gate):
    with gated() as server, server.channel() as channel:
        stub = ClassifierStub(channel)
        bulk = stub.ClassifyBatch.future(
            pb.ClassifyBatchRequest(images=[{"encoded": shade(1)}] * 1024)
        )
        eventually(lambda: "running" in server.log)
        lone = stub.Classify.future(request(shade(2)))
        eventually(lambda: server.metric("convserve_queued_images") == 1025)
        gate.unlink()
        waits = [each.classification.timing.queue_ms for each in bulk.result().outcomes]
        assert lone.result().timing.queue_ms < sorted(waits)[100]


def test_large_pictures_go_one_at_a_time_and_stop_when_their_caller_leaves(gated, gate):
    large = {"encoded": shade(3, size=(2400, 2000))}
    with gated() as server, server.channel() as channel:
        stub = ClassifierStub(channel)
        bulk = stub.ClassifyBatch.future(pb.ClassifyBatchRequest(images=[large] * 12))
        eventually(lambda: "running" in server.log)
        small = stub.Classify.future(request(shade(2)))
        eventually(lambda: server.log.count("running") == 2)  # While the large one holds the core.
        bulk.cancel()
        eventually(lambda: server.metric("convserve_requests_total", status="CANCELLED"))
        gate.unlink()
        assert top1([small.result()]) == [2]
        eventually(lambda: server.metric("convserve_queued_images") == 0)
        assert server.log.count("running") == 2


def test_uploads_are_shed_within_the_bound_and_our_client_resumes(shades_bundle):
    fat = shade(5) + bytes(20_000_000)
    with serving(shades_bundle, "--max-memory", "600MB") as server, contextlib.ExitStack() as stack:
        before, head = peak_megabytes(server), b"POST /v1/models/shades/classify HTTP/1.1\r\n"
        for _ in range(50):
            upload = stack.enter_context(socket.create_connection(server.http_address))
            upload.sendall(head + b"Host: x\r\nContent-Length: 30000000\r\n\r\n" + fat)
        assert server.metric("convserve_requests_total", status="RESOURCE_EXHAUSTED") > 20
        with Client(server.target) as client, ThreadPoolExecutor(20) as threads:
            streams = threads.map(lambda n: top1(client.classify_many([shade(n), fat])), range(20))
            assert list(streams) == [[n, 5] for n in range(20)]
            assert peak_megabytes(server) < before + 600
            with pytest.raises(InvalidImageError, match="--max-memory leaves 420 MB"):
                client.classify(png_claiming(10_000, 10_000))


def test_the_async_client_resumes_after_it_is_shed(shades_bundle):
    fat = shade(5) + bytes(30_000_000)

    async def stream(client, n):
        return top1([result async for result in client.classify_many([shade(n), fat])])

    async def scenario(target):
        async with AsyncClient(target) as client:
            return await asyncio.gather(*(stream(client, n) for n in range(12)))

    with serving(shades_bundle, "--max-memory", "400MB") as server:
        assert asyncio.run(scenario(server.target)) == [[n, 5] for n in range(12)]


def test_silent_connections_make_room_for_callers(shades_bundle):
    with serving(shades_bundle) as server, contextlib.ExitStack() as stack:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_NOFILE, (128, 128))
        silent = [
            stack.enter_context(socket.create_connection(server.http_address)) for _ in range(200)
        ]
        assert server.http("/readyz") == (200, {"ready": True})
        with Client(server.target, retries=0) as client:
            assert top1([client.classify(shade(1))]) == [1]
        assert silent[0].recv(1) == b""


def test_a_request_of_millions_of_parts_is_refused_unparsed(server):
    with server.channel() as channel, pytest.raises(grpc.RpcError, match="thousands of parts"):
        channel.unary_unary("/convserve.v1.Classifier/ClassifyBatch")(b"\x12\0" * 2_000_000)


def test_a_stream_that_is_shed_does_not_wait_for_its_earlier_answers(gated):
    """Or gRPC would go on receiving for as long as the queue is slow."""
    requests = [
        pb.ClassifyBatchRequest(images=[{"encoded": shade(1) + bytes(size)}])
        for size in (0, 30_000_000)
    ]
    with gated("--max-memory", "400MB") as server, server.channel() as channel:
        calls = [ClassifierStub(channel).ClassifyStream(iter(requests)) for _ in range(20)]
        eventually(lambda: sum(call.done() for call in calls) >= 10)
        assert {call.code() for call in calls if call.done()} == {
            grpc.StatusCode.RESOURCE_EXHAUSTED
        }


def test_a_call_is_shed_even_while_the_event_loop_is_held_up():
    """Or gRPC would go on receiving while the loop copies other callers' large messages."""
    ended, seen = threading.Event(), []

    async def handle(requests, context):
        (exchange := Exchange(context)).shed()
        seen.append(ended.wait(10))
        await exchange.shedding

    def call(port):
        options = [("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            code = channel.unary_unary("/test/Shed").future(b"").code()
        ended.set()
        return code

    async def scenario():
        methods = {"Shed": grpc.stream_unary_rpc_method_handler(handle)}
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("test", methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            return await asyncio.to_thread(call, port)
        finally:
            await server.stop(1)

    assert (asyncio.run(scenario()), seen) == (grpc.StatusCode.RESOURCE_EXHAUSTED, [True])
