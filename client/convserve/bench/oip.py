"""The load tester's endpoint for any image classifier behind the Open Inference Protocol."""

import contextlib
import heapq
import json
import math
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self
from urllib.parse import quote

from convserve._transport import wire
from convserve._transport.route import Route
from convserve.bench.endpoint import Failure, Outcomes, Reply, Send, reply_of, with_tags
from convserve.bench.transports import grpc_method, http_path
from convserve.bench.workload import imagenet_tensor
from convserve.errors import ConvserveError
from convserve_proto import OIP_HEADER_LENGTH, OIP_SERVICE_NAME, byte_tensors
from convserve_proto.v1 import oip_pb2 as pb

_ARRAY_CODES = {"FP32": "f", "INT32": "i", "INT64": "q"}
_RANKED = 5

_Outputs = list[tuple[str, Sequence[Any]]]  # Each output's datatype and elements.


class _Response(NamedTuple):
    outputs: _Outputs
    # Parameters that only convserve sends. They are empty for other servers.
    head: str
    draft: str  # "true" or "false" for each image, separated by commas.


class _Input(NamedTuple):
    name: str
    datatype: str
    shape: list[int]

    def __str__(self) -> str:
        return f"{self.name} ({self.datatype} {self.shape})"


@dataclass(frozen=True)
class OipEndpoint:
    route: Route
    model: str
    version: str  # Empty for the server's default.
    over_http: bool
    input: _Input

    @classmethod
    async def discover(
        cls, route: Route, model: str, version: str, over_http: bool, timeout: float
    ) -> Self:
        """Chooses the model's BYTES input if it has one, and otherwise its FP32 image input."""
        inputs = await (_http_inputs if over_http else _grpc_inputs)(route, model, version, timeout)
        if isinstance(inputs, Failure):
            raise wire.status_error(str(route), *inputs)
        files = [each for each in inputs if each.datatype == "BYTES"]
        tensors = [
            each
            for each in inputs
            if each.datatype == "FP32" and each.shape[-3:-2] == [3] and min(each.shape[-2:]) > 0
        ]
        if not files + tensors:
            raise ConvserveError(
                f"The tester needs an input of type BYTES, or FP32 [N, 3, height, width]. The "
                f"inputs of {model} are: {', '.join(map(str, inputs)) or 'none'}."
            )
        return cls(route, model, version, over_http, (files + tensors)[0])

    async def class_names(self, timeout: float) -> None:
        return None

    def encode(self, images: Sequence[bytes]) -> bytes:
        """Puts the number of images in two bytes before the request, to split the reply by."""
        name, datatype, declared = self.input
        if datatype == "BYTES":
            shape = [len(images), 1] if len(declared) > 1 else [len(images)]
            raw = byte_tensors.pack(images)
        else:
            shape = [len(images), *declared[-3:]][-len(declared) :]
            raw = b"".join(imagenet_tensor(data, *declared[-2:]) for data in images)
        tensor: dict[str, Any] = {"name": name, "datatype": datatype, "shape": shape}
        if self.over_http:
            tensor["parameters"] = {"binary_data_size": len(raw)}
            text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
            request = byte_tensors.pack([text.encode(), raw])
        else:
            message = pb.InferRequest(
                model_name=self.model,
                model_version=self.version,
                inputs=[tensor],
                raw_input_contents=[raw],
            )
            request = message.SerializeToString()
        return len(images).to_bytes(2) + request

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Send]:
        async def over_grpc(request: bytes, timeout: float) -> Outcomes:
            if isinstance(response := await infer(request[2:], timeout), Failure):
                return response
            return _replies(_grpc_response(response), int.from_bytes(request[:2]))

        async def over_http(request: bytes, timeout: float) -> Outcomes:
            text, raw = byte_tensors.unpack(memoryview(request)[2:], 2) or (b"", b"")
            response = await post(text + raw, timeout, {OIP_HEADER_LENGTH: str(len(text))})
            if isinstance(response, Failure):
                return response
            return _replies(_http_response(*response), int.from_bytes(request[:2]))

        if self.over_http:
            path = f"{_model_path(self.model, self.version)}/infer"
            async with http_path(self.route, path) as post:
                yield over_http
        else:
            async with grpc_method(self.route, f"/{OIP_SERVICE_NAME}/ModelInfer") as infer:
                yield over_grpc


def _model_path(model: str, version: str) -> str:
    return f"/v2/models/{quote(model, '')}" + (f"/versions/{version}" if version else "")


async def _grpc_inputs(
    route: Route, model: str, version: str, timeout: float
) -> list[_Input] | Failure:
    async with grpc_method(route, f"/{OIP_SERVICE_NAME}/ModelMetadata") as call:
        reply = await call(
            pb.ModelRequest(name=model, version=version).SerializeToString(), timeout
        )
    if isinstance(reply, Failure):
        return reply
    inputs = pb.ModelMetadata.FromString(reply).inputs
    return [_Input(each.name, each.datatype, list(each.shape)) for each in inputs]


async def _http_inputs(
    route: Route, model: str, version: str, timeout: float
) -> list[_Input] | Failure:
    async with http_path(route, _model_path(model, version)) as get:
        reply = await get(None, timeout, {})
    if isinstance(reply, Failure):
        return reply
    try:
        return [_Input(*map(each.get, _Input._fields)) for each in json.loads(reply[0])["inputs"]]
    except (ValueError, KeyError, TypeError):
        return Failure("UNIMPLEMENTED", "It sent no model metadata.")


def _grpc_response(response: bytes) -> _Response:
    message = pb.InferResponse.FromString(response)
    outputs = _Outputs()
    for number, tensor in enumerate(message.outputs):
        if not (code := _ARRAY_CODES.get(tensor.datatype)):
            continue
        values: Sequence[Any]
        if message.raw_output_contents:
            values = array(code, message.raw_output_contents[number])
        else:
            typed = tensor.contents
            values = typed.fp32_contents or typed.int_contents or typed.int64_contents
        outputs.append((tensor.datatype, values))
    parameters = message.parameters
    return _Response(outputs, parameters["head"].string_param, parameters["draft"].string_param)


def _http_response(text: bytes, binary: bytes) -> _Response:
    response = json.loads(text)
    outputs = _Outputs()
    for tensor in response["outputs"]:
        size = (tensor.get("parameters") or {}).get("binary_data_size", 0)
        raw, binary = binary[:size], binary[size:]
        if code := _ARRAY_CODES.get(tensor["datatype"]):
            outputs.append((tensor["datatype"], array(code, raw) if size else tensor["data"]))
    parameters = response.get("parameters") or {}
    return _Response(outputs, parameters.get("head", ""), parameters.get("draft", ""))


def _replies(response: _Response, images: int) -> Outcomes:
    if not (replies := _answers(response.outputs, response.head, images)):
        return Failure("UNKNOWN", "The response has no FP32, INT32 or INT64 output.")
    if not response.draft:
        return replies
    pairs = zip(replies, response.draft.split(","), strict=True)
    return [reply._replace(draft=flag == "true") for reply, flag in pairs]


def _answers(outputs: _Outputs, head: str, images: int) -> list[Reply]:
    """Reads an integer output as ranked classes, and a float output as scores."""
    classes = next((values for kind, values in outputs if kind != "FP32"), ())
    scores = next((values for kind, values in outputs if kind == "FP32"), ())
    if not (width := len(classes or scores) // images):
        return []
    rows = [slice(start, start + width) for start in range(0, width * images, width)]
    if head == "sigmoid":
        return [with_tags(Reply(0), [*enumerate(scores[row])]) for row in rows]
    if not classes:
        return [_from_scores(list(scores[row])) for row in rows]
    if len(scores) == len(classes):
        return [reply_of(classes[row], scores[row]) for row in rows]
    return [Reply(classes[row][0]) for row in rows]


def _from_scores(scores: list[float]) -> Reply:
    """The scores may be probabilities or logits."""
    best = heapq.nlargest(_RANKED, scores)
    classes = [scores.index(best[0])]
    for previous, score in pairwise(best):  # int8 networks often give two classes the same score.
        classes.append(scores.index(score, classes[-1] + 1 if score == previous else 0))
    if min(scores) < 0 or best[0] > 1:
        best = [math.exp(score - best[0]) for score in best]
    return reply_of(classes, best)
