"""The API as a client in another language would see it, through the generated stubs alone."""

import random

import grpc
import numpy as np
import pytest
import torch
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from convserve import InvalidImageError
from convserve._transport import wire
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_proto.v1.classifier_pb2_grpc import ClassifierStub
from networks import shade_network
from shades import SHADES
from support import serving, shade

QUERY = pb.Query(model="shades")
Status = grpc.StatusCode


@pytest.fixture
def channel(server):
    with server.channel() as opened:
        yield opened


@pytest.fixture
def stub(channel):
    return ClassifierStub(channel)


def one(data, query=QUERY):
    return pb.ClassifyRequest(query=query, image=pb.Image(encoded=data))


def several(*files, query=QUERY):
    return pb.ClassifyBatchRequest(query=query, images=[pb.Image(encoded=f) for f in files])


def classes(response):
    return [
        o.classification.predictions[0].index if o.HasField("classification") else None
        for o in response.outcomes
    ]


def test_a_reply_has_pytorchs_probabilities_and_says_what_ran(stub):
    pixels = np.random.default_rng(0).integers(0, 40, (16, 16, 3), np.uint8)
    image = pb.Image(pixels=pb.Pixels(height=16, width=16, channels=3, data=pixels.tobytes()))
    reply = stub.Classify(pb.ClassifyRequest(query=QUERY, image=image))
    logits = shade_network()(torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255)
    probabilities, indices = logits[0].softmax(0).topk(5)
    assert [(p.index, p.label) for p in reply.predictions] == [
        (n, f"shade {n}") for n in indices.tolist()
    ]
    assert [p.probability for p in reply.predictions] == pytest.approx(
        probabilities.tolist(), abs=1e-4
    )
    assert (reply.model, reply.version, reply.precision, reply.device) == (
        "shades",
        1,
        "fp32",
        "cpu",
    )
    assert reply.batch_size == 1
    assert min(reply.timing.queue_ms, reply.timing.decode_ms, reply.timing.inference_ms) > 0


def test_top_k_past_the_classes_gives_them_all(stub):
    reply = stub.Classify(one(shade(3), pb.Query(model="shades", top_k=2**32 - 1)))
    assert len(reply.predictions) == SHADES
    assert sum(p.probability for p in reply.predictions) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(
    ("request_", "code", "cause"),
    [
        (one(b"text"), Status.INVALID_ARGUMENT, "not a JPEG"),
        (pb.ClassifyRequest(query=QUERY), Status.INVALID_ARGUMENT, "empty"),
        (one(shade(1), pb.Query(model="x" * 100_000)), Status.NOT_FOUND, "lenet5, shades"),
        (one(shade(1), pb.Query()), Status.NOT_FOUND, "The request names no model"),
        (one(shade(1), pb.Query(model="shades", version=2)), Status.NOT_FOUND, "no version 2"),
    ],
)
def test_statuses(stub, request_, code, cause):
    with pytest.raises(grpc.RpcError) as failure:
        stub.Classify(request_)
    assert failure.value.code() == code
    assert cause in failure.value.details()


def test_a_bad_image_fails_alone(stub):
    response = stub.ClassifyBatch(several(shade(1), b"text", shade(2), shade(3)[:50], shade(4)))
    assert classes(response) == [1, None, 2, None, 4]
    assert response.outcomes[1].error.code == Status.INVALID_ARGUMENT.value[0]


def test_batch_sizes_from_none_to_past_the_limit(stub):
    assert classes(stub.ClassifyBatch(several())) == []
    response = stub.ClassifyBatch(several(*[shade(9)] * 1024))
    assert classes(response) == [9] * 1024
    assert 1 < max(outcome.classification.batch_size for outcome in response.outcomes) <= 32
    with pytest.raises(grpc.RpcError, match="limit is 1024"):
        stub.ClassifyBatch(several(*[b""] * 1025))


def test_a_stream_answers_in_order_up_to_a_refused_request(stub):
    requests = [several(shade(n), b"", shade(n + 1)) for n in range(40)]
    call = stub.ClassifyStream(iter([*requests, several(shade(1), query=pb.Query(model="no"))]))
    assert [classes(next(call)) for _ in requests] == [[n, None, n + 1] for n in range(40)]
    with pytest.raises(grpc.RpcError) as failure:
        next(call)
    assert failure.value.code() == Status.NOT_FOUND


def test_no_answer_goes_to_the_wrong_caller_among_cancelled_and_bad_calls(stub):
    chance, calls = random.Random(0), []
    for _ in range(600):
        index, top_k = chance.randrange(SHADES), chance.randint(1, 9)
        data = shade(index) if chance.random() < 0.8 else b"bad"
        call = stub.Classify.future(one(data, pb.Query(model="shades", top_k=top_k)))
        if chance.random() < 0.3:
            call.cancel()
        elif data != b"bad":
            calls.append((index, top_k, call))
    for index, top_k, call in calls:
        predictions = call.result().predictions
        assert (predictions[0].index, len(predictions)) == (index, top_k)


def test_a_full_queue_refuses_calls_holds_streams_and_recovers(shades_bundle):
    slow = shade(5, size=(2000, 2000))
    with serving(shades_bundle, "--max-queue", 2) as server, server.channel() as channel:
        stub = ClassifierStub(channel)
        calls = [stub.Classify.future(one(slow)) for _ in range(40)]
        assert {call.code() for call in calls} == {Status.OK, Status.RESOURCE_EXHAUSTED}
        assert [classes(r) for r in stub.ClassifyStream(iter([several(slow)] * 8))] == [[5]] * 8

        abandoned = stub.ClassifyStream(iter([several(slow)] * 50))
        next(abandoned)
        abandoned.cancel()
        # This fits only in an empty queue, so nothing can have leaked.
        (response,) = stub.ClassifyStream(iter([several(*[shade(1)] * 3)]), timeout=30)
        assert classes(response) == [1, 1, 1]


def test_health_and_reflection(channel):
    for service in ("", "convserve.v1.Classifier"):
        reply = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert reply.status == reply.SERVING
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"convserve.v1.Classifier", "grpc.health.v1.Health"} <= set(database.get_services())
    service = DescriptorPool(database).FindServiceByName("convserve.v1.Classifier")
    assert "ClassifyStream" in service.methods_by_name


@pytest.mark.parametrize("method", ["Classify", "ClassifyBatch", "ClassifyStream", "ListModels"])
def test_bytes_that_are_no_message(channel, method):
    with pytest.raises(grpc.RpcError) as failure:
        channel.unary_unary(f"/convserve.v1.Classifier/{method}")(b"\xff\xff\xff")
    assert failure.value.code() == Status.INVALID_ARGUMENT


def test_a_message_past_the_limit_is_not_taken_for_overload(stub, server):
    with pytest.raises(InvalidImageError, match="too large"), wire.own_errors(server.target):
        stub.Classify(one(bytes(65 * 2**20)))
