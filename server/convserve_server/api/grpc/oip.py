"""The Open Inference Protocol over gRPC, in Triton's dialect."""

import asyncio

from convserve_proto.v1 import oip_pb2 as pb
from convserve_server.api.grpc.exchange import Pending
from convserve_server.api.grpc.handlers import Handler, Handlers
from convserve_server.api.oip import SERVER_METADATA, InputTensor, Oip, OutputRequest, check_listed
from convserve_server.errors import InvalidRequestError, RequestError
from convserve_server.repository.model import Outcome
from convserve_server.scheduling.service import Service
from convserve_server.telemetry.call import Call

_API = "oip-grpc"


def oip_methods(service: Service, handlers: Handlers) -> dict[str, Handler]:
    oip = Oip(service)

    async def infer(request: pb.InferRequest, call: Call) -> Pending:
        endpoint, id = oip.find(call, request.model_name, request.model_version), request.id
        check_listed(len(request.inputs), len(request.outputs))
        reply, wanted = await oip.submit(call, endpoint, _inputs(request), _outputs(request))

        def respond(outcomes: list[Outcome]) -> pb.InferResponse:
            response = pb.InferResponse(
                model_name=endpoint.name, model_version=str(endpoint.model.version), id=id
            )
            for name, value in endpoint.facts(outcomes).items():
                response.parameters[name].string_param = value
            for tensor in endpoint.outputs(wanted, outcomes):
                response.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
                response.raw_output_contents.append(tensor.raw)
            return response

        return Pending(reply, respond)

    async def infer_in_stream(request: pb.InferRequest, call: Call) -> Pending:
        """Here an error is a response like any other, and the stream goes on."""
        id = request.id

        def failure(error: RequestError) -> pb.StreamInferResponse:
            call.status = error.status
            return pb.StreamInferResponse(error_message=str(error), infer_response={"id": id})

        try:
            reply, respond = await infer(request, call)
        except RequestError as error:
            refusal, reply = failure(error), asyncio.Future()
            reply.set_result([])
            return Pending(reply, lambda _: refusal)

        def respond_in_stream(outcomes: list[Outcome]) -> pb.StreamInferResponse:
            try:
                response = respond(outcomes)
            except RequestError as error:
                return failure(error)
            assert isinstance(response, pb.InferResponse)
            return pb.StreamInferResponse(infer_response=response)

        return Pending(reply, respond_in_stream)

    query = handlers.query
    return {
        "ServerLive": query(pb.Empty, lambda _: pb.Verdict(yes=not service.failure)),
        "ServerReady": query(pb.Empty, lambda _: pb.Verdict(yes=service.ready)),
        "ServerMetadata": query(pb.Empty, lambda _: pb.ServerMetadata(**SERVER_METADATA)),
        "RepositoryIndex": query(pb.Empty, lambda _: pb.RepositoryIndex(models=oip.index())),
        "ModelReady": query(
            pb.ModelRequest, lambda r: pb.Verdict(yes=oip.model_ready(r.name, r.version))
        ),
        "ModelMetadata": query(
            pb.ModelRequest, lambda r: pb.ModelMetadata(**oip.metadata(r.name, r.version))
        ),
        "ModelConfig": query(
            pb.ModelRequest,
            lambda r: pb.ModelConfigResponse(config=oip.describe(r.name, r.version).config()),
        ),
        "ModelInfer": handlers.unary(_API, pb.InferRequest, infer),
        "ModelStreamInfer": handlers.stream(_API, pb.InferRequest, infer_in_stream),
    }


def _inputs(request: pb.InferRequest) -> list[InputTensor]:
    raw = request.raw_input_contents
    if raw and len(raw) != len(request.inputs):
        raise InvalidRequestError("raw_input_contents needs one entry for each input, or none.")
    tensors = []
    for number, tensor in enumerate(request.inputs):
        contents = tensor.contents
        typed = contents.bytes_contents if tensor.datatype == "BYTES" else contents.fp32_contents
        data = raw[number] if raw else typed
        tensors.append(InputTensor(tensor.name, tensor.datatype, tensor.shape, data))
    return tensors


def _outputs(request: pb.InferRequest) -> list[OutputRequest]:
    asked = (
        (output.name, output.parameters.get("classification") or pb.Parameter())
        for output in request.outputs
    )
    return [OutputRequest(name, k.int64_param or k.uint64_param) for name, k in asked]
