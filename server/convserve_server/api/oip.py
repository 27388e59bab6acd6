"""The Open Inference Protocol's view of a model, for both of its transports."""

import importlib.metadata
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from convserve_models.inference.predictor import PROBABILITIES, Answer
from convserve_models.inference.session import EMBEDDING, LOGITS, Floats
from convserve_proto import MAX_IMAGES_PER_MESSAGE, byte_tensors
from convserve_server.api.offload import CHUNK_VALUES, offloaded
from convserve_server.errors import InvalidRequestError, RequestError
from convserve_server.repository.model import Input, InputKind, Model, Outcome, Served
from convserve_server.scheduling.service import FutureOutcomes, Service, check_count, whole_number
from convserve_server.telemetry.call import Call

SERVER_METADATA: dict[str, Any] = {
    "name": "convserve",
    "version": importlib.metadata.version("convserve"),
    "extensions": ["classification", "model_configuration", "binary_tensor_data"],
}
_PLATFORM = "onnxruntime_onnx"
# NAME:tensor is NAME, described to tools that insist on one input and one output.
_TENSOR_VIEW = ":tensor"
_MAX_LISTED = 16

Json = dict[str, Any]
TensorData = bytes | memoryview | Sequence[Any] | Floats  # Raw, or its elements.


class InputTensor(NamedTuple):
    name: str
    datatype: str
    shape: Sequence[int]
    data: TensorData


class OutputRequest(NamedTuple):
    name: str
    classes: int = 0  # Above 0, it asks for that many top classes, as text.


class OutputTensor(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, int]
    values: Floats | list[str]

    @property
    def raw(self) -> bytes:
        if isinstance(self.values, list):
            return byte_tensors.pack(text.encode() for text in self.values)
        return self.values.astype("<f4", copy=False).tobytes()


@dataclass(frozen=True)
class Endpoint:
    """A model under the name that the caller gave it."""

    name: str
    model: Model

    def facts(self, outcomes: list[Outcome]) -> dict[str, str]:
        """A response's parameters."""
        facts = {"precision": self.model.precision, "device": self.model.device}
        if self.model.head != "softmax":
            facts["head"] = self.model.head
        if self.model.has_draft:
            drafted = (isinstance(each, Served) and each.answer.draft for each in outcomes)
            facts["draft"] = ",".join("true" if each else "false" for each in drafted)
        return facts

    def metadata(self, versions: list[int]) -> Json:
        def described(name: str, datatype: str, dims: list[int]) -> Json:
            return {"name": name, "datatype": datatype, "shape": [-1, *dims]}

        return {
            "name": self.name,
            "versions": [str(version) for version in versions],
            "platform": _PLATFORM,
            "inputs": [described(*tensor) for tensor in self._inputs],
            "outputs": [described(*tensor) for tensor in self._outputs],
        }

    def config(self) -> Json:
        def described(name: str, datatype: str, dims: list[int]) -> Json:
            kind = "TYPE_STRING" if datatype == "BYTES" else "TYPE_FP32"
            return {"name": name, "data_type": kind, "dims": dims}

        inputs = [described(*tensor) for tensor in self._inputs]
        for each in inputs:
            each["format"] = "FORMAT_NCHW" if each["name"] == "input" else "FORMAT_NONE"
            each["optional"] = len(inputs) > 1
        return {
            "name": self.name,
            "platform": _PLATFORM,
            "backend": "onnxruntime",
            "max_batch_size": MAX_IMAGES_PER_MESSAGE,
            "input": inputs,
            "output": [described(*tensor) for tensor in self._outputs],
        }

    @property
    def _tensor_shape(self) -> list[int]:
        height, width, channels = self.model.preprocessing.shape
        return [channels, height, width]

    @property
    def _inputs(self) -> list[tuple[str, str, list[int]]]:
        both = [("image", "BYTES", [1]), ("input", "FP32", self._tensor_shape)]
        return both[self.name.endswith(_TENSOR_VIEW) :]

    @property
    def _outputs(self) -> list[tuple[str, str, list[int]]]:
        both = [(name, "FP32", [len(self.model.labels)]) for name in ("probabilities", "logits")]
        return both[self.name.endswith(_TENSOR_VIEW) :]

    def raw_input(self, body: bytes) -> InputTensor:
        """For a request that is one input's bytes and nothing else."""
        if self.name.endswith(_TENSOR_VIEW):
            return InputTensor("input", "FP32", [1, *self._tensor_shape], body)
        return InputTensor("image", "BYTES", [1], [body])

    def unpack(self, tensors: Sequence[InputTensor]) -> tuple[InputKind, Sequence[Input]]:
        if len(tensors) != 1:
            raise self._misfit(
                f"The request has {len(tensors)} inputs. If your tool sends every input that the "
                f"metadata lists, use the model name {self.model.name}{_TENSOR_VIEW}"
            )
        name, datatype, shape, data = tensors[0]
        count, *dims = shape[:8] or [-1]
        check_count(count)
        if count > 0 and (name, datatype) == ("image", "BYTES") and dims in ([], [1]):
            return InputKind.IMAGES, _files(data, count)
        if count > 0 and (name, datatype) == ("input", "FP32") and dims == self._tensor_shape:
            return InputKind.TENSORS, list(_floats(data, shape))
        raise self._misfit(
            f"The input {name[:100]!r} has the type {datatype[:20]!r} and the shape {[*shape[:8]]}"
        )

    def _misfit(self, cause: str) -> InvalidRequestError:
        return InvalidRequestError(
            f"{cause}. {self.model.name} takes exactly one input: 'image', BYTES [N, 1] of encoded "
            f"files, or 'input', FP32 [N, {str(self._tensor_shape)[1:]} of preprocessed pixels."
        )

    def outputs(
        self, wanted: Sequence[OutputRequest], outcomes: list[Outcome]
    ) -> list[OutputTensor]:
        """The protocol has no place for one image's error, so the first fails the request."""
        answers = []
        for number, outcome in enumerate(outcomes):
            if isinstance(outcome, InvalidRequestError):
                raise InvalidRequestError(f"Image {number}: {outcome}")
            if isinstance(outcome, RequestError):
                raise outcome
            answers.append(outcome.answer)
        return [self._output(name, classes, answers) for name, classes in wanted]

    def _output(self, name: str, classes: int, answers: list[Answer]) -> OutputTensor:
        values = np.array([answer.output(name) for answer in answers])
        if not classes:
            return OutputTensor(name, "FP32", (len(values), values.shape[1]), values)
        texts = [
            f"{row[index]:f}:{index}:{self.model.labels[index]}"
            for row, answer in zip(values, answers, strict=True)
            for index in answer.classes[:classes]
        ]
        return OutputTensor(name, "BYTES", (len(answers), len(texts) // len(answers)), texts)


def _files(data: TensorData, count: int) -> Sequence[bytes]:
    files = byte_tensors.unpack(data, count) if isinstance(data, bytes | memoryview) else [*data]
    if files is None or len(files) != count:
        raise InvalidRequestError(
            f"The input 'image' does not contain the {count} files that its shape gives. In raw "
            "data, each file must follow its length, written as 4 little-endian bytes."
        )
    return files


def _floats(data: TensorData, shape: Sequence[int]) -> Floats:
    raw = isinstance(data, bytes | memoryview)
    if len(data) != (size := math.prod(shape) * (4 if raw else 1)):
        unit = "bytes" if raw else "numbers"
        raise InvalidRequestError(
            f"FP32 {list(shape)} takes {size:,} {unit}, but {len(data):,} were sent."
        )
    if isinstance(data, bytes | memoryview):
        return np.frombuffer(data, "<f4").reshape(shape)
    parts = (data[start : start + CHUNK_VALUES] for start in range(0, size, CHUNK_VALUES))
    return np.concatenate([np.array(part, np.float32) for part in parts]).reshape(shape)


def check_listed(inputs: int, outputs: int) -> None:
    """Call it before unpacking, because a message has room for millions of empty entries."""
    if max(inputs, outputs) > _MAX_LISTED:
        raise InvalidRequestError("A request may have only one input and up to three outputs.")


class Oip:
    def __init__(self, service: Service) -> None:
        self._service = service

    def find(self, call: Call, name: str, version: str) -> Endpoint:
        # Triton's tools send -1 for the latest.
        number = whole_number("" if version == "-1" else version, "The model's version")
        model = self._service.find(call, name.removesuffix(_TENSOR_VIEW), number)
        return Endpoint(name or model.name, model)

    def describe(self, name: str, version: str) -> Endpoint:
        """For what is not counted as one of the model's requests."""
        return self.find(Call(""), name, version)

    def model_ready(self, name: str, version: str) -> bool:
        try:
            self.describe(name, version)
        except RequestError:
            return False
        return True

    def metadata(self, name: str, version: str) -> Json:
        endpoint = self.describe(name, version)
        return endpoint.metadata(self._service.repository.versions_of(endpoint.model.name))

    def index(self) -> list[Json]:
        models = self._service.repository.models
        return [{"name": m.name, "version": str(m.version), "state": "READY"} for m in models]

    async def submit(
        self,
        call: Call,
        endpoint: Endpoint,
        inputs: Sequence[InputTensor],
        outputs: Sequence[OutputRequest],
    ) -> tuple[FutureOutcomes, Sequence[OutputRequest]]:
        """The future of the outcomes, and the outputs to build from them."""
        typed = sum(
            len(each.data) for each in inputs if not isinstance(each.data, bytes | memoryview)
        )
        kind, items = await offloaded(typed, lambda: endpoint.unpack(inputs))
        names = [output.name for output in outputs]
        if len({PROBABILITIES, LOGITS, EMBEDDING}.intersection(names)) < len(names):
            raise InvalidRequestError(
                f"The request asks for the outputs {', '.join(names)[:200]!r}. Choose from "
                "'probabilities', 'logits' and 'embedding', and name each only once."
            )
        if any(classes < 0 or (classes and name == EMBEDDING) for name, classes in outputs):
            raise InvalidRequestError(
                "The parameter `classification` must be a positive number of classes, and applies "
                "only to 'probabilities' and 'logits'."
            )
        usual = OutputRequest(PROBABILITIES if kind is InputKind.IMAGES else LOGITS)
        top_k = max([1, *(output.classes for output in outputs)])
        reply = await self._service.submit(
            call, endpoint.model, items, top_k, kind, EMBEDDING in names
        )
        return reply, outputs or [usual]
