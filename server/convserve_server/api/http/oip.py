"""The Open Inference Protocol's REST form, with the binary tensor extension."""

import re
from collections.abc import Callable

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from convserve_proto import OIP_HEADER_LENGTH
from convserve_server.api.http.bodies import json_response, read_body
from convserve_server.api.http.oip_body import InferBody, Parameters, parse_request
from convserve_server.api.offload import offloaded
from convserve_server.api.oip import (
    SERVER_METADATA,
    Endpoint,
    InputTensor,
    Json,
    Oip,
    OutputRequest,
    OutputTensor,
)
from convserve_server.scheduling.memory import Upload
from convserve_server.scheduling.service import Service, whole_number
from convserve_server.telemetry.call import Call

_BYTES_PER_VALUE = 20  # Of JSON.


def oip_routes(service: Service) -> list[web.RouteDef]:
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
        with Call("oip-http", request.headers) as call:
            endpoint = oip.find(call, *named(request))
            with Upload(service.memory) as upload:
                asked, inputs = await _parsed(request, await read_body(request, upload), endpoint)
                outputs = asked.outputs or []
                requests = [OutputRequest(o.name, o.options.classification) for o in outputs]
                reply, wanted = await oip.submit(call, endpoint, inputs, requests)
            del inputs  # The queue has its own copy of the images.
            outcomes = await reply
            header: Json = {
                "model_name": endpoint.name,
                "model_version": str(endpoint.model.version),
                "parameters": endpoint.facts(outcomes),
            } | ({} if asked.id is None else {"id": asked.id})
            usual = asked.options.binary_data_output
            choices = [output.options.binary_data for output in outputs] or [None]
            binary = [usual if choice is None else choice for choice in choices]
            return await offloaded(
                len(outcomes) * len(endpoint.model.labels),
                lambda: _response(header, endpoint.outputs(wanted, outcomes), binary),
            )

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


async def _parsed(
    request: web.Request, body: bytes, endpoint: Endpoint
) -> tuple[InferBody, list[InputTensor]]:
    header = request.headers.get(OIP_HEADER_LENGTH, "")
    length = whole_number(header, OIP_HEADER_LENGTH)
    if header and not length and not re.match(rb'\s*{\s*"', body):  # Triton's raw binary request.
        asked = InferBody([], parameters=Parameters(binary_data_output=True))
        return asked, [endpoint.raw_input(body)]
    values = (length or len(body)) // _BYTES_PER_VALUE
    return await offloaded(values, lambda: parse_request(body, length))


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
