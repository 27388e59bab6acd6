"""The counting rules, which are the same for PyTorch networks and ONNX graphs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from msgspec.structs import replace

from convserve_models.cost.layers import Account, Kind, Layer, Shape, Window

Weights = Mapping[str, int]  # The size of each parameter tensor, by its name.


@dataclass(frozen=True)
class Step:
    """One operation on a batch of images. Its shapes are in the framework's own axis order."""

    name: str
    source: Shape
    output: Shape
    weights: Weights


def window(
    filter: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    dilation: Sequence[int] = (),
    groups: int = 1,
) -> Window:
    """Builds a Window, filling in values that are omitted or given once for several axes."""

    def repeated(values: Sequence[int], count: int) -> Shape:
        return tuple(values) * (count // len(values))

    return Window(
        filter=tuple(filter),
        stride=repeated(stride or [1], len(filter)),
        padding=repeated(padding or [0], 2 * len(filter)),
        dilation=repeated(dilation or [1], len(filter)),
        groups=groups,
    )


class Ledger:
    """Turns the steps of one run into layers."""

    def __init__(self, batch: int) -> None:
        self.layers: list[Layer] = []
        self.uncounted: set[str] = set()
        self._batch = batch
        self._counted_weights: set[str] = set()
        self._name_uses: Counter[str] = Counter()
        # Only a filter reveals a tensor's channel axis. Later tensors are recognized by shape.
        self._channels_first: set[Shape] = set()

    def convolution(self, step: Step, kernel: Shape, moves: Window, transposed: bool) -> None:
        """`kernel` is [filters, channels / groups, *filter]; transposed, the first two swap."""
        self._channels_first.add(step.output)
        uses = prod(step.source if transposed else step.output)
        self._add(step, "deconv" if transposed else "conv", moves, uses * prod(kernel[1:]))

    def product(self, step: Step, terms: int, weighted: bool) -> None:
        """Records a matrix product in which each output value is a sum of `terms` products."""
        self._add(step, "dense" if weighted else "matmul", None, prod(step.output) * terms)

    def pool(self, step: Step, kind: Kind, moves: Window | None) -> None:
        self._channels_first.add(step.output)
        self._add(step, kind, moves)

    def mean(self, step: Step, axes: Sequence[int]) -> None:
        """Records a mean over the height and width as global pooling, and ignores other means."""
        reduced = sorted(axis % 4 for axis in axes) if len(step.source) == 4 else []
        if reduced == [2, 3]:
            self.pool(step, "avg pool", window(step.source[2:]))
        elif reduced == [1, 2]:
            self._add(step, "avg pool", window(step.source[1:3]))

    def norm(self, step: Step, channels_first: bool) -> None:
        if channels_first:
            self._channels_first.add(step.output)
        self._add(step, "norm")

    def reshape(self, step: Step) -> None:
        if len(step.source) > 2 and step.output == (self._batch, prod(step.source[1:])):
            self._add(step, "flatten")

    def other(self, step: Step, kind: Kind = "other") -> None:
        """Records any other operation, such as an activation, only if it has new parameters."""
        if step.weights.keys() - self._counted_weights:
            self._add(step, kind)

    def bias(self, step: Step, index: int) -> None:
        """Adds to a layer's parameters a bias that the graph applies in a separate step."""
        layer = self.layers[index]
        self.layers[index] = replace(layer, parameters=layer.parameters + self._claim(step.weights))

    def account(self, input_shape: Shape) -> Account:
        return Account(
            input_shape=input_shape, layers=self.layers, uncounted=sorted(self.uncounted)
        )

    def _add(
        self, step: Step, kind: Kind, moves: Window | None = None, multiply_adds: int = 0
    ) -> None:
        self._name_uses[step.name] += 1
        use = self._name_uses[step.name]
        layer = Layer(
            name=step.name if use == 1 else f"{step.name}#{use}",
            kind=kind,
            window=moves,
            output_shape=self._for_one_image(step.output),
            parameters=self._claim(step.weights),
            multiply_adds=multiply_adds // self._batch,
        )
        self.layers.append(layer)

    def _claim(self, weights: Weights) -> int:
        new = weights.keys() - self._counted_weights
        self._counted_weights |= new
        return sum(weights[name] for name in new)

    def _for_one_image(self, shape: Shape) -> Shape:
        if shape in self._channels_first:
            shape = (shape[0], *shape[2:], shape[1])
        if len(shape) < 2 or shape[0] % self._batch:
            return shape
        share = shape[0] // self._batch  # Over 1 where heads or tokens are stacked with the images.
        return shape[1:] if share == 1 else (share, *shape[1:])
