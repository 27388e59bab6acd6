"""The convserve.v1 gRPC API, as an adapter over the service."""

from collections.abc import Sequence

import grpc

from convserve_proto import ImageSource, RawImage
from convserve_proto.v1 import classifier_pb2 as pb
from convserve_server.api.grpc.exchange import Pending
from convserve_server.api.grpc.handlers import Handler, Handlers
from convserve_server.repository.model import Model, Outcome, Served, only_answer
from convserve_server.scheduling.service import FutureOutcomes, Service, check_count
from convserve_server.telemetry.call import Call

_API = "grpc"


def native_methods(service: Service, handlers: Handlers) -> dict[str, Handler]:
    async def submit(call: Call, query: pb.Query, images: Sequence[pb.Image]) -> FutureOutcomes:
        model = service.find(call, query.model, query.version)
        check_count(len(images))
        return await service.submit(
            call, model, [_source(i) for i in images], query.top_k, embedding=query.embedding
        )

    async def classify(request: pb.ClassifyRequest, call: Call) -> Pending:
        return Pending(await submit(call, request.query, [request.image]), _classification)

    async def classify_batch(request: pb.ClassifyBatchRequest, call: Call) -> Pending:
        return Pending(await submit(call, request.query, request.images), _response)

    def list_models(request: pb.ListModelsRequest) -> pb.ListModelsResponse:
        repository = service.repository
        return pb.ListModelsResponse(
            models=(_info(m, repository.is_default(m)) for m in repository.models)
        )

    def list_labels(request: pb.ListLabelsRequest) -> pb.ListLabelsResponse:
        return pb.ListLabelsResponse(
            labels=service.repository.find(request.model, request.version).labels
        )

    return {
        "Classify": handlers.unary(_API, pb.ClassifyRequest, classify),
        "ClassifyBatch": handlers.unary(_API, pb.ClassifyBatchRequest, classify_batch),
        "ClassifyStream": handlers.stream(_API, pb.ClassifyBatchRequest, classify_batch),
        "ListModels": handlers.query(pb.ListModelsRequest, list_models),
        "ListLabels": handlers.query(pb.ListLabelsRequest, list_labels),
    }


def _info(model: Model, default: bool) -> pb.ModelInfo:
    return pb.ModelInfo(
        name=model.name,
        version=model.version,
        precision=model.precision,
        device=model.device,
        classes=len(model.labels),
        input_height=model.preprocessing.height,
        input_width=model.preprocessing.width,
        input_channels=model.preprocessing.channels,
        draft=model.has_draft,
        head=model.head,
        is_default=default,
    )


def _classification(outcomes: list[Outcome]) -> pb.Classification:
    return _fill(pb.Classification(), only_answer(outcomes))


def _source(image: pb.Image) -> ImageSource:
    if image.HasField("pixels"):
        pixels = image.pixels
        return RawImage(pixels.height, pixels.width, pixels.channels, pixels.data)
    return image.encoded


def _response(outcomes: list[Outcome]) -> pb.ClassifyBatchResponse:
    response = pb.ClassifyBatchResponse()
    for outcome in outcomes:
        if isinstance(outcome, Served):
            _fill(response.outcomes.add().classification, outcome)
        else:
            code, _ = grpc.StatusCode[outcome.status].value
            response.outcomes.add(error=pb.Error(code=code, message=str(outcome)))
    return response


def _fill(message: pb.Classification, served: Served) -> pb.Classification:
    model, answer, timing = served.model, served.answer, message.timing
    add, labels = message.predictions.add, model.labels
    for index, probability in zip(answer.classes, answer.probabilities, strict=True):
        each = add()  # Keyword arguments are slower.
        each.index, each.label, each.probability = index, labels[index], probability
    message.model, message.version = model.name, model.version
    message.precision, message.device = model.precision, model.device
    message.batch_size, message.draft = answer.batch.size, answer.draft
    timing.queue_ms, timing.decode_ms, timing.inference_ms = served.stages_ms
    if served.with_embedding:
        message.embedding.extend(served.embedding)
    return message
