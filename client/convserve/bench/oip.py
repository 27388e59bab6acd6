"""The Open Inference Protocol, as the tester speaks it to any server of an image classifier."""

import contextlib
import heapq
import json
import math
from array import array
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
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

_Outputs = list[tuple[str, Sequence[Any]]]  # Each one's datatype and elements.


class _Input(NamedTuple):
    name: str
    datatype: str
    shape: list[int]


@dataclass(frozen=True)
class OipEndpoint:
    route: Route
    model: str
    version: str  # Empty for the server's choice.
    over_http: bool
    input: _Input

    @classmethod
    async def discover(
        cls, route: Route, model: str, version: str, over_http: bool, timeout: float
    ) -> Self:
        """Takes the model's BYTES input if it has one, and otherwise its FP32 image."""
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
                f"{model} has no input that the tester can fill: BYTES, or FP32 [N, 3, height, "
                f"width]. It has {[tuple(each) for each in inputs]}."
            )
        return cls(route, model, version, over_http, (files + tensors)[0])

    async def class_names(self, timeout: float) -> None:
        return None

    def encode(self, images: Sequence[bytes]) -> bytes:
        """The first two bytes are the number of images."""
        name, datatype, declared = self.input
        if datatype == "BYTES":
            shape, raw = [len(images), 1][: max(len(declared), 1)], byte_tensors.pack(images)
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
            return _replies(*_grpc_outputs(response), int.from_bytes(request[:2]))

        async def over_http(request: bytes, timeout: float) -> Outcomes:
            text, raw = byte_tensors.unpack(memoryview(request)[2:], 2) or (b"", b"")
            response = await post(text + raw, timeout, {OIP_HEADER_LENGTH: str(len(text))})
            if isinstance(response, Failure):
                return response
            return _replies(*_http_outputs(*response), int.from_bytes(request[:2]))

        if self.over_http:
            async with http_path(
                self.route, f"{_model_path(self.model, self.version)}/infer"
            ) as post:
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


def _grpc_outputs(response: bytes) -> tuple[_Outputs, str]:
    """With the head, which only convserve names."""
    message, outputs = pb.InferResponse.FromString(response), _Outputs()
    for number, tensor in enumerate(message.outputs):
        if code := _ARRAY_CODES.get(tensor.datatype):
            typed = tensor.contents
            outputs.append(
                (tensor.datatype, array(code, message.raw_output_contents[number]))
                if message.raw_output_contents
                else (
                    tensor.datatype,
                    typed.fp32_contents or typed.int_contents or typed.int64_contents,
                )
            )
    return outputs, message.parameters["head"].string_param


def _http_outputs(text: bytes, binary: bytes) -> tuple[_Outputs, str]:
    response, outputs = json.loads(text), _Outputs()
    for tensor in response["outputs"]:
        size = (tensor.get("parameters") or {}).get("binary_data_size", 0)
        raw, binary = binary[:size], binary[size:]
        if code := _ARRAY_CODES.get(tensor["datatype"]):
            outputs.append((tensor["datatype"], array(code, raw) if size else tensor["data"]))
    return outputs, (response.get("parameters") or {}).get("head", "")


def _replies(outputs: _Outputs, head: str, images: int) -> Outcomes:
    """An integer output is taken for ranked classes, and a float one for scores."""
    classes = next((values for kind, values in outputs if kind != "FP32"), ())
    scores = next((values for kind, values in outputs if kind == "FP32"), ())
    if not (width := len(classes or scores) // images):
        return Failure("UNKNOWN", "The response has no FP32, INT32 or INT64 output.")
    rows = [slice(start, start + width) for start in range(0, width * images, width)]
    if head == "sigmoid":
        return [with_tags(Reply(0), [*enumerate(scores[row])]) for row in rows]
    if not classes:
        return [_from_scores(list(scores[row])) for row in rows]
    if len(scores) == len(classes):
        return [reply_of(classes[row], scores[row]) for row in rows]
    return [Reply(classes[row][0]) for row in rows]


def _from_scores(scores: list[float]) -> Reply:
    """Probabilities or logits."""
    best = heapq.nlargest(_RANKED, scores)
    classes = [scores.index(score) for score in best]
    if min(scores) < 0 or best[0] > 1:
        best = [math.exp(score - best[0]) for score in best]
    return reply_of(classes, best)
