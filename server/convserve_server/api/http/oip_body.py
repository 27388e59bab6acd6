"""Reading an inference request of the Open Inference Protocol, as its many clients write it."""

import binascii
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from msgspec import Raw, Struct

from convserve_models.inference.session import Floats
from convserve_proto import MAX_IMAGES_PER_MESSAGE, OIP_HEADER_LENGTH
from convserve_server.api.offload import CHUNK_VALUES
from convserve_server.api.oip import InputTensor, TensorData, check_listed
from convserve_server.errors import InvalidRequestError

_MAX_VALUES = 5_000_000
_MAX_OBJECTS = 2 * MAX_IMAGES_PER_MESSAGE
_MAX_SHAPE_BYTES = 1000
_CHUNK_BYTES = 10 * CHUNK_VALUES
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class Parameters(Struct, frozen=True):
    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool = False
    classification: int = 0


class _Part(Struct, kw_only=True):
    parameters: Parameters | None = None

    @property
    def options(self) -> Parameters:
        return self.parameters or Parameters()


class _Output(_Part):
    name: str


class _Input(_Part):
    name: str
    datatype: str
    shape: Raw
    data: Raw = Raw(b"[]")


class InferBody(_Part):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None


class _Wrapped(Struct):
    b64: str  # As TensorFlow Serving and KServe's first protocol have it.


def parse_request(body: bytes, json_length: int) -> tuple[InferBody, list[InputTensor]]:
    """`json_length` is 0 if the body is all JSON. The InferBody keeps none of the data."""
    end = json_length or len(body)
    text, binary = memoryview(body)[:end], memoryview(body)[end:]
    if _count(text, b",") >= _MAX_VALUES or _count(text, b"{") > _MAX_OBJECTS:
        raise InvalidRequestError(
            f"The JSON has over {_MAX_VALUES:,} values, or {_MAX_OBJECTS:,} objects. Send the "
            "tensor as binary data."
        )
    try:
        request = msgspec.json.decode(text, type=InferBody)
        check_listed(len(request.inputs), len(request.outputs or []))
        tensors = []
        data: TensorData
        for each in request.inputs:
            if (size := each.options.binary_data_size) is None:
                data = _elements(each)
            elif 0 <= size <= len(binary):
                data, binary = binary[:size], binary[size:]
            else:
                raise InvalidRequestError(
                    f"binary_data_size is {size:,}, but {len(binary):,} bytes follow the JSON. "
                    f"Check it and the header {OIP_HEADER_LENGTH}."
                )
            shape = msgspec.json.decode(memoryview(each.shape)[:_MAX_SHAPE_BYTES], type=list[int])
            tensors.append(InputTensor(each.name, each.datatype, shape, data))
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(
            f"The body is not an inference request: {str(error)[:200]}. In JSON, a file is written "
            f"in base64; binary data needs the header {OIP_HEADER_LENGTH}."
        ) from error
    request.inputs.clear()
    return request, tensors


def _chunks(text: memoryview) -> Iterator[bytes]:
    return (
        bytes(text[start : start + _CHUNK_BYTES]) for start in range(0, len(text), _CHUNK_BYTES)
    )


def _count(text: memoryview, character: bytes) -> int:
    return sum(chunk.count(character) for chunk in _chunks(text))


def _elements(tensor: _Input) -> Sequence[bytes] | Floats:
    """JSON data may be flat or nested. Neither base64 nor a number has brackets of its own."""
    text = memoryview(tensor.data)
    flat = (chunk.translate(None, b"[]") for chunk in _chunks(text))
    if tensor.datatype == "BYTES":
        if _count(text, b",") > _MAX_OBJECTS:
            raise InvalidRequestError(
                f"The request has over {MAX_IMAGES_PER_MESSAGE} images. Split it into smaller "
                "requests."
            )
        files = msgspec.json.decode(b"".join([b"[", *flat, b"]"]), type=list[str | _Wrapped])
        return [*map(_file, files)]
    parts, rest = [], b""
    for chunk in flat:
        whole, _, rest = (rest + chunk).rpartition(b",")
        parts.append(_numbers(whole))
        if len(rest) > _CHUNK_BYTES:
            raise ValueError("a number is too long")
    return np.concatenate([*parts, _numbers(rest)])


def _numbers(text: bytes) -> Floats:
    return np.array(msgspec.json.decode(b"[%b]" % text, type=list[float]), np.float32)


def _file(element: str | _Wrapped) -> bytes:
    """From base64 in either alphabet, perhaps in lines or in a data URL."""
    text = element if isinstance(element, str) else element.b64
    parts, rest = [], b""
    first = text.find(",") + 1 if text.startswith("data:") else 0
    for start in range(first, len(text), _CHUNK_BYTES):
        plain = rest + text[start : start + _CHUNK_BYTES].encode().translate(_URL_SAFE, b" \r\n")
        whole = len(plain) - len(plain) % 4
        parts.append(binascii.a2b_base64(plain[:whole], strict_mode=True))
        rest = plain[whole:]
    return b"".join([*parts, binascii.a2b_base64(rest, strict_mode=True)])
