"""A `pickle_module` for torch.load that rebuilds tensors and dicts, and imports nothing.

Training code often saves options, scores and optimizers too, as objects of any class. PyTorch's own
safe loader refuses many of those, and also pickle protocol 4. Here each becomes an inert stand-in.
"""

import pickle
from collections import OrderedDict
from typing import IO, Any

import torch

_TENSOR_MAKERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")


class _StandIn(dict[Any, Any]):
    """Accepts anything that pickle can do to an object, and keeps only its dict items."""

    __slots__ = ()

    def __init__(self, *arguments: object, **options: object) -> None: ...

    def __call__(self, *arguments: object) -> "_StandIn":
        return _StandIn()

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    __setstate__ = add = append = extend = __call__


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Functions are wrapped, since a pickle can set attributes on whatever it is given."""
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch._utils" and name in _TENSOR_MAKERS:
            return lambda *arguments: getattr(torch._utils, name)(*arguments)
        if module == "torch._utils" and name.startswith("_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):
            return lambda make, _, arguments, state: make(*arguments)
        return type(name, (_StandIn,), {"__slots__": ()})


def load(file: IO[bytes], **options: Any) -> Any:
    """PyTorch calls this to read the header of its older file format."""
    return Unpickler(file, **options).load()
