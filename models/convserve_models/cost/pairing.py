"""Matches a network's layers, as PyTorch defines them, with those of its exported graph."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod

from msgspec.structs import replace

from convserve_models.cost.layers import Account, Kind, Layer, MisfitError, Shape


def pair(defined: Sequence[Layer], exported: Sequence[Layer]) -> dict[int, int]:
    """Maps each defined layer's index to an exported layer's. Ambiguous layers are left out.

    An exporter renames and folds layers, but keeps the order and the cost of those that remain.
    """
    ours, theirs = _by_work(defined), _by_work(exported)
    return {
        index: other
        for work, indexes in ours.items()
        if len(indexes) == len(theirs[work])
        for index, other in zip(indexes, theirs[work], strict=True)
    }


def _by_work(layers: Sequence[Layer]) -> dict[tuple[Kind, int, int], list[int]]:
    alike = defaultdict(list)
    for index, layer in enumerate(layers):
        alike[layer.kind, prod(layer.output_shape), layer.multiply_adds].append(index)
    return alike


def resized(defined: Account, before: Account, after: Account) -> Account:
    """Resizes the defined layers, given their graph's layers at the old and the new input size."""
    pairs = pair(defined.layers, before.layers)
    layers = []
    grown: dict[Shape, Shape] = {(): (), defined.input_shape: after.input_shape}
    for old, new in zip(before.layers, after.layers, strict=True):
        grown.setdefault(old.output_shape, new.output_shape)
    for index, layer in enumerate(defined.layers):
        if index in pairs:
            new = after.layers[pairs[index]]
            grown[layer.output_shape] = new.output_shape
            layers.append(replace(new, name=layer.name, parameters=layer.parameters))
        elif not layer.multiply_adds and layer.output_shape in grown:  # Folded, as BatchNorm is.
            layers.append(replace(layer, output_shape=grown[layer.output_shape]))
        else:
            raise MisfitError(f"its graph does not show how {layer.name} would change")
    return replace(defined, input_shape=after.input_shape, layers=layers)
