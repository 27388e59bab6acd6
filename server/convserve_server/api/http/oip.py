"""The Open Inference Protocol's REST form, with the binary tensor extension."""

from collections.abc import Callable, Sequence

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from msgspec import Raw, Struct, field

from convserve_proto import OIP_HEADER_LENGTH
from convserve_server.api.http.bodies import Bodies, json_response
from convserve_server.api.oip import (
    SERVER_METADATA,
    InputTensor,
    Json,
    Oip,
    OutputRequest,
    OutputTensor,
    check_listed,
)
from convserve_server.errors import InvalidRequestError
from convserve_server.scheduling.service import Service, whole_number
from convserve_server.telemetry.call import Call

# Each takes 32 bytes while it is read, all in one hold of the GIL.
_MAX_JSON_ELEMENTS = 5_000_000


class _Parameters(Struct):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0


class _Output(Struct):
    name: str
    parameters: _Parameters = field(default_factory=_Parameters)


class _Input(Struct):
    name: str
    datatype: str
    shape: list[int]
    data: Raw = Raw(b"[]")
    parameters: _Parameters = field(default_factory=_Parameters)


class _InferBody(Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters = field(default_factory=_Parameters)


def oip_routes(service: Service, bodies: Bodies) -> list[web.RouteDef]:
    oip = Oip(service)

    def named(request: web.Request) -> tuple[str, str]:
        return request.match_info["name"], request.match_info.get("version", "")

    def query(answer: Callable[[web.Request], object]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            return json_response(answer(request))

        return handle

    async def ready(request: web.Request) -> web.Response:
        name, version = named(request)
        return json_response({"name": oip.describe(name, version).name, "ready": True})

    async def infer(request: web.Request) -> web.Response:
        with Call("oip-http") as call:
            endpoint = oip.find(call, *named(request))
            length = whole_number(request.headers.get(OIP_HEADER_LENGTH, ""), OIP_HEADER_LENGTH)
            asked, inputs = _parse(await bodies.whole(request), length)
            outputs = asked.outputs or []
            requests = [OutputRequest(o.name, o.parameters.classification) for o in outputs]
            reply, wanted = await oip.submit(call, endpoint, inputs, requests)
            header: Json = {
                "model_name": endpoint.name,
                "model_version": str(endpoint.model.version),
            } | ({} if asked.id is None else {"id": asked.id})
            usual = asked.parameters.binary_data_output
            choices = [output.parameters.binary_data for output in outputs] or [None]
            binary = [usual if choice is None else choice for choice in choices]
            del asked, inputs, outputs  # The queue has its own copy of the images.
            header["parameters"] = endpoint.facts(outcomes := await reply)
            return _response(header, endpoint.outputs(wanted, outcomes), binary)

    routes = [
        web.get("/v2", query(lambda _: SERVER_METADATA)),
        web.post("/v2/repository/index", query(lambda _: oip.index())),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            web.get(model, query(lambda r: oip.metadata(*named(r)))),
            web.get(f"{model}/config", query(lambda r: oip.describe(*named(r)).config())),
            web.get(f"{model}/ready", ready),
            web.post(f"{model}/infer", infer),
        ]
    return routes


def _parse(body: bytes, json_length: int) -> tuple[_InferBody, list[InputTensor]]:
    end = json_length or len(body)
    if body.count(b",", 0, end) >= _MAX_JSON_ELEMENTS:
        raise InvalidRequestError(
            f"The JSON has over {_MAX_JSON_ELEMENTS:,} values. Send the tensor as binary data."
        )
    text, binary = memoryview(body)[:end], memoryview(body)[end:]
    try:
        request = msgspec.json.decode(text, type=_InferBody)
        check_listed(len(request.inputs), len(request.outputs or []))
        tensors = []
        for each in request.inputs:
            if (size := each.parameters.binary_data_size) is None:
                data: memoryview | Sequence[bytes] | Sequence[float] = _elements(each)
            elif 0 <= size <= len(binary):
                data, binary = binary[:size], binary[size:]
            else:
                raise InvalidRequestError(
                    f"binary_data_size is {size:,}, but {len(binary):,} bytes follow the JSON. "
                    f"Check it and the header {OIP_HEADER_LENGTH}."
                )
            tensors.append(InputTensor(each.name, each.datatype, each.shape, data))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InvalidRequestError(
            f"The body is not an inference request: {str(error)[:200]}. In JSON, a file is written "
            f"in base64; binary data needs the header {OIP_HEADER_LENGTH}."
        ) from error
    return request, tensors


def _elements(tensor: _Input) -> Sequence[bytes] | Sequence[float]:
    """JSON data may be flat or nested. Neither base64 nor a number has brackets of its own."""
    flat = b"[%b]" % bytes(tensor.data).translate(None, b"[]")
    if tensor.datatype == "BYTES":
        return msgspec.json.decode(flat, type=list[bytes])
    return msgspec.json.decode(flat, type=list[float])


def _response(header: Json, tensors: list[OutputTensor], binary: list[bool]) -> web.Response:
    header["outputs"], blocks = [], []
    for tensor, as_binary in zip(tensors, binary, strict=True):
        entry: Json = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
        if as_binary:
            blocks.append(tensor.raw)
            entry["parameters"] = {"binary_data_size": len(blocks[-1])}
        else:
            values = tensor.values
            entry["data"] = values if isinstance(values, list) else values.ravel().tolist()
        header["outputs"].append(entry)
    if not blocks:
        return json_response(header)
    text = msgspec.json.encode(header)
    return web.Response(body=b"".join([text, *blocks]), headers={OIP_HEADER_LENGTH: str(len(text))})
