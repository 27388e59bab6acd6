"""What the clients and a loaded model return."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Prediction:
    index: int
    label: str
    probability: float


@dataclass(frozen=True, slots=True)
class Timing:
    """The time spent in each stage. Decoding and inference are timed for the whole batch."""

    queue_ms: float
    decode_ms: float
    inference_ms: float


@dataclass(frozen=True, slots=True)
class Result:
    """The top classes for one image, most probable first, and which model answered."""

    predictions: list[Prediction]
    model: str
    version: int
    precision: str
    device: str
    batch_size: int
    timing: Timing
    draft: bool = False  # Whether the draft network answered.
    embedding: list[float] | None = None  # The input of the last dense layer, if asked for.


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    version: int
    precision: str
    device: str
    classes: int
    input_shape: tuple[int, int, int]  # Height, width, channels.
    draft: bool = False  # Whether a draft network answers some of the images.
    head: str = "softmax"  # Or "sigmoid", where each class has a probability of its own.
    is_default: bool = False  # Whether it answers the calls that name no version.
