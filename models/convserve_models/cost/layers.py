"""A network's cost, layer by layer. `Account` is also the schema of a bundle's layers.json.

Released bundles must keep opening: add fields with defaults.
"""

from typing import Literal

from msgspec import Struct

from convserve_models.errors import ModelError

LAYERS_FILE = "layers.json"

Shape = tuple[int, ...]
Size = tuple[int, int]  # Height and width.
Kind = Literal[
    "conv",
    "deconv",  # A transposed convolution.
    "dense",
    "matmul",  # A product of two activations, as in attention.
    "max pool",
    "avg pool",
    "norm",
    "flatten",
    "other",  # Any other use of parameters, such as a position embedding.
    "unused",  # Parameters that do not affect the output, such as an auxiliary head's.
]


class Window(Struct, frozen=True, kw_only=True):
    """How a filter moves over its input. Each shape has a value for each axis."""

    filter: Shape
    stride: Shape
    padding: Shape  # Before each axis, and then after each.
    dilation: Shape
    groups: int = 1


class Layer(Struct, frozen=True, kw_only=True):
    name: str
    kind: Kind
    window: Window | None = None
    output_shape: Shape  # For one image, channels last.
    parameters: int  # Shared ones belong to the first layer that uses them.
    multiply_adds: int  # For one image.


class Account(Struct, frozen=True, kw_only=True):
    input_shape: Shape  # For one image, channels last.
    layers: list[Layer]  # In execution order, with unique names.
    uncounted: list[str] = []  # Operators whose multiply-adds are missing from `layers`.


class MisfitError(ModelError):
    """A layer can't accept its input. The message is a clause, for the caller to complete."""


def check_fit(layer: str, takes: int, gets: int) -> None:
    if takes != gets:
        raise MisfitError(f"{layer} takes {takes:,} values, but would get {gets:,}")


def sides(shape: Shape) -> str:
    return "x".join(map(str, shape))
