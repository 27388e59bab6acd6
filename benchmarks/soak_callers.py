"""The soak's trials of one caller that could stall or starve the others."""

import asyncio
import contextlib
import gzip
import http.client
import io
import json
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc
from PIL import Image

import inputs
import servers
from convserve import Client
from convserve._transport.route import Route
from convserve.bench.workload import built_in_images, load_samples
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1 import oip_pb2
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub
from trials import Findings, outcome_of, repeating

PHOTO = load_samples(built_in_images())[0].data
BOUND_MB, MIB = 2500, 2**20
CLASSIFY = "/v1/models/resnet50/classify"


def batch(count: int, image: bytes = PHOTO, top_k: int = 0) -> pb.ClassifyBatchRequest:
    return pb.ClassifyBatchRequest(query={"top_k": top_k}, images=[{"encoded": image}] * count)


def seconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@contextlib.contextmanager
def connected(*options: str) -> Iterator[tuple[servers.Server, grpc.Channel, Client]]:
    with (
        servers.convserve("resnet50", "fast", "cpu", *options) as server,
        Route(server.target).channels(grpc)[0] as channel,
        Client(server.target, retries=0) as client,
    ):
        yield server, channel, client


def slowest_lone_call(client: Client) -> float:
    return max(seconds_of(lambda: client.classify(PHOTO)) for _ in range(20))


def growth_mb(server: servers.Server, before: float) -> float:
    """By the kernel's own high-water mark, which misses no peak."""
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6 - before


def family_mb(server: servers.Server) -> float:
    with contextlib.suppress(psutil.NoSuchProcess):
        return sum(p.memory_info().rss for p in [server.process, *server.process.children()]) / 1e6
    return 0


def post(server: servers.Server, path: str, body: bytes, **headers: str) -> int:
    with contextlib.closing(http.client.HTTPConnection(server.http_target)) as connection:
        connection.request("POST", path, body, headers)
        (response := connection.getresponse()).read()
        return response.status


def stalled_upload(server: servers.Server, sent: int) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.http_port))
    head = f"POST {CLASSIFY} HTTP/1.1\r\nHost: x\r\nContent-Length: {60 * MIB}\r\n\r\n"
    with contextlib.suppress(OSError):  # It has been shed.
        connection.sendall(head.encode())
        connection.sendall(bytes(sent))
    return connection


def bulk_senders(data: Path, work: Path) -> Findings:
    with connected() as (_, channel, client):
        stub = ClassifierStub(channel)
        for title, start in (
            ("one request of 1,024 images", lambda: stub.ClassifyBatch.future(batch(1024))),
            ("a stream of such requests", lambda: stub.ClassifyStream(iter([batch(1024)] * 50))),
        ):
            bulk = start()
            time.sleep(1)
            slowest, running = slowest_lone_call(client), bulk.cancel()
            yield running and slowest < 0.5, f"a lone call behind {title}: {slowest:.2f} s at most"
        with repeating(lambda: client.classify(PHOTO), threads=16) as calls:
            time.sleep(1)
            fat = stub.ClassifyStream(iter([batch(1024)]), timeout=180)
            other_seconds = seconds_of(lambda: list(client.classify_many([PHOTO] * 20)))
            fat_seconds = seconds_of(lambda: next(fat))
        yield (
            other_seconds < fat_seconds,
            f"beside 16 steady callers ({len(calls):,} calls), a stream of 20 images took "
            f"{other_seconds:.1f} s, and one message of 1,024 another {fat_seconds:.1f} s",
        )


def silent_callers(data: Path, work: Path) -> Findings:
    async def run(server: servers.Server, client: Client, method: str) -> float:
        async with Route(server.target).channels(grpc.aio)[0] as channel:
            calls = [
                channel.stream_stream(f"/convserve.v1.Classifier/{method}")() for _ in range(1000)
            ]
            await asyncio.sleep(2)
            slowest = await asyncio.to_thread(slowest_lone_call, client)
            assert not any(call.done() for call in calls)
            return slowest

    with connected() as (server, _, client):
        for method, title in (("ClassifyStream", "silent streams"), ("Classify", "stalled calls")):
            slowest = asyncio.run(run(server, client, method))
            yield slowest < 0.2, f"a lone call beside 1,000 {title}: {slowest:.2f} s at most"


def memory(data: Path, work: Path) -> Findings:
    fat = batch(1, PHOTO + bytes(60 * MIB)).SerializeToString()

    async def stream(target: str) -> str:
        async with Route(target).channels(grpc.aio)[0] as channel:
            call = channel.stream_stream("/convserve.v1.Classifier/ClassifyStream")(
                iter([batch(1).SerializeToString(), fat]), timeout=120
            )
            with contextlib.suppress(grpc.RpcError):
                _ = [reply async for reply in call]
            # grpc.aio reports a write to a call that has just been ended as its own failure.
            cut_short = "error from Core" in (await call.details() or "")
            return "RESOURCE_EXHAUSTED" if cut_short else (await call.code()).name

    async def streams(target: str, count: int) -> Counter[str]:
        return Counter(await asyncio.gather(*(stream(target) for _ in range(count))))

    for count in (40, 120):
        with connected() as (server, channel, _):
            before = server.megabytes()
            bulk = [ClassifierStub(channel).ClassifyBatch.future(batch(1024)) for _ in range(4)]
            time.sleep(1)
            ends = asyncio.run(streams(server.target, count))
            growth = growth_mb(server, before)
            yield (
                growth < BOUND_MB and set(ends) <= {"OK", "RESOURCE_EXHAUSTED"},
                f"{count} streams of 60 MiB on a full queue: {growth:,.0f} MB more; {dict(ends)}",
            )
            del bulk

    with connected() as (server, _, client), ThreadPoolExecutor(120) as threads:
        before = server.megabytes()
        held = list(threads.map(stalled_upload, [server] * 120, [59 * MIB] * 120))
        slowest, growth = slowest_lone_call(client), growth_mb(server, before)
        yield (
            growth < BOUND_MB and slowest < 0.5,
            f"{len(held)} HTTP uploads stalled at 59 MiB: {growth:,.0f} MB more, and a lone call "
            f"took {slowest:.2f} s at most",
        )

    large = PHOTO + bytes(60 * MIB)
    with (
        connected() as (server, _, _),
        Client(server.target) as client,
        ThreadPoolExecutor(40) as threads,
    ):
        before = server.megabytes()
        answers = sum(
            threads.map(
                lambda _: len([*client.classify_many([PHOTO, large], timeout=120)]), range(40)
            )
        )
        growth = growth_mb(server, before)
        yield (
            growth < BOUND_MB and answers == 80,
            f"our client got {answers} of 80 answers on 40 such streams: {growth:,.0f} MB more",
        )


def long_steps(data: Path, work: Path) -> Findings:
    infer, count = "/v2/models/resnet50/infer", 32 * 3 * 224 * 224

    def tensor(shape: list[int], datatype: str, name: str, values: bytes) -> bytes:
        described = json.dumps({"name": name, "datatype": datatype, "shape": shape})
        return b'{"inputs": [%b, "data": [%b]}]}' % (described[:-1].encode(), values)

    bomb = gzip.compress(bytes(64 * MIB), 9) * 128
    numbers = tensor([32, 3, 224, 224], "FP32", "input", b",".join([b"0.123456789"] * count))
    text = tensor([1], "BYTES", "image", b'"%b"' % (b"A" * 59_000_000))
    typed = oip_pb2.InferRequest(model_name="resnet50")
    typed.inputs.add(
        name="input", datatype="FP32", shape=[32, 3, 224, 224]
    ).contents.fp32_contents.extend([0.5] * count)
    typed_bytes = typed.SerializeToString()
    everything = batch(1024, top_k=10**6).SerializeToString()

    with connected() as (server, channel, _), ThreadPoolExecutor(1) as thread:
        check = health_pb2_grpc.HealthStub(channel).Check

        def call(method: str, request: bytes) -> str:
            with Route(server.target).channels(grpc)[0] as own:
                return own.unary_unary(method).future(request).code().name

        native = "/convserve.v1.Classifier/ClassifyBatch"
        for title, step in (
            (
                "8 MB of gzip that holds 8 GB",
                lambda: post(server, CLASSIFY, bomb, **{"Content-Encoding": "gzip"}),
            ),
            ("58 MB of JSON numbers", lambda: post(server, infer, numbers)),
            ("59 MB of base64", lambda: post(server, infer, text)),
            (
                "32 tensors as typed gRPC contents",
                lambda: call("/inference.GRPCInferenceService/ModelInfer", typed_bytes),
            ),
            ("30 million empty images", lambda: call(native, b"\x12\0" * 30_000_000)),
            ("every class of 1,024 images", lambda: call(native, everything)),
        ):
            with repeating(
                lambda: seconds_of(lambda: check(health_pb2.HealthCheckRequest())), pause=0.01
            ) as probes:
                status = thread.submit(step).result()
                time.sleep(1)
            yield max(probes) < 0.2, f"{title} ({status}): health took {max(probes):.2f} s at most"


def connections(data: Path, work: Path) -> Findings:
    with connected() as (server, _, _), contextlib.ExitStack() as stack:
        server.process.rlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        for _ in range(1100):
            stack.enter_context(socket.create_connection(("127.0.0.1", server.http_port)))
        with Client(server.target, retries=0) as client:
            slowest = max(
                slowest_lone_call(client), seconds_of(lambda: post(server, CLASSIFY, PHOTO))
            )
        yield (
            slowest < 0.5,
            "1,100 silent connections and 1,024 descriptors: "
            f"new callers of both ports took {slowest:.2f} s at most",
        )


def huge_pictures(data: Path, work: Path) -> Findings:
    Image.new("RGBA", (16_000, 8_000), (9, 9, 9, 9)).save(
        file := io.BytesIO(), "WEBP", lossless=True, method=0
    )
    with connected("--drain-timeout=2") as (server, channel, client):
        before = server.megabytes()
        with repeating(lambda: family_mb(server), pause=0.01) as sizes:
            outcome = outcome_of(client, file.getvalue())
        huge = ClassifierStub(channel).ClassifyBatch.future(batch(12, file.getvalue()))
        time.sleep(1)
        with repeating(lambda: family_mb(server), pause=0.05) as later:
            slowest = max(slowest_lone_call(client) for _ in range(10))
        huge.cancel()
        growth = max(sizes + later) - before
        server.process.terminate()
        stopping = seconds_of(server.process.wait)
    yield (
        growth < BOUND_MB and slowest < 0.5 and stopping < 4 and not isinstance(outcome, Exception),
        f"12 WebPs of 128 MP: {growth:,.0f} MB more, a lone call took {slowest:.2f} s at most, and "
        f"SIGTERM with a 2 s drain took {stopping:.1f} s",
    )


def stop_while_loading(data: Path, work: Path) -> Findings:
    with tempfile.TemporaryDirectory() as model:
        bundle = inputs.bundle("resnet50")
        for version in range(1, 31):
            Path(model, str(version)).symlink_to(bundle)
        command = [sys.executable, "-m", "convserve", "serve", model, "--port=0", "--http-port=0"]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
            process.stderr.readline()
            process.terminate()
            seconds = seconds_of(process.communicate)
    yield (
        seconds < 3 and not process.returncode,
        f"SIGTERM while 30 versions load took {seconds:.1f} s",
    )


def impossible_rate(data: Path, work: Path) -> Findings:
    with connected() as (server, _, _):
        options = [f"--target={server.target}", "--rate=1000000", "--duration=2"]
        started = time.perf_counter()
        said = subprocess.run(
            [sys.executable, "-m", "convserve", "bench", *options], capture_output=True, text=True
        )
        seconds = time.perf_counter() - started
    yield (
        seconds < 7 and "The tester was the bottleneck" in said.stdout + said.stderr,
        f"bench at a million a second for 1 + 2 s ended after {seconds:.1f} s",
    )


TRIALS = (
    bulk_senders,
    silent_callers,
    memory,
    long_steps,
    connections,
    huge_pictures,
    stop_while_loading,
    impossible_rate,
)
