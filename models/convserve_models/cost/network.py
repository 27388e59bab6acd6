"""Counts the parameters and multiply-adds of a PyTorch network, by tracing one run."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from convserve_models.cost.layers import (
    LAYERS_FILE,
    Account,
    Kind,
    MisfitError,
    Shape,
    check_fit,
)
from convserve_models.cost.ledger import Ledger, Step, Weights, window

# The position of each matrix product's left operand.
_PRODUCTS = {"linear": 0, "matmul": 0, "mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1}
_NORMS = {"batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"}
_POOLS: dict[str, Kind] = {"max_pool2d": "max pool", "avg_pool2d": "avg pool"}
_ADAPTIVE_POOLS = {f"adaptive_{operator}": kind for operator, kind in _POOLS.items()}
_UNCOUNTED = {"lstm", "gru", "rnn_tanh", "rnn_relu", "bilinear"}
# All other operators, such as conv2d, einsum and attention, are decomposed as far as possible.
_WHOLE = {*_PRODUCTS, *_NORMS, *_POOLS, *_ADAPTIVE_POOLS, *_UNCOUNTED}


def write_layers(network: nn.Module, input_shape: Shape, folder: Path) -> None:
    """Writes layers.json, which has the layers as they were before the exporter folded them.

    If counting fails, the file is left out, and `convserve inspect` counts the graph instead.
    """
    try:
        account = count_network(network, input_shape)
    except Exception:  # The user's code may raise anything.
        return
    (folder / LAYERS_FILE).write_bytes(msgspec.json.encode(account))


def count_network(network: nn.Module, input_shape: Shape) -> Account:
    """Takes one image's height, width and channels. On the meta device this needs no memory."""
    height, width, channels = input_shape
    device = next((parameter.device for parameter in network.parameters()), torch.device("cpu"))
    # A device context also turns off the transformer layers' fused kernels, which hide their parts.
    with _evaluating(network), torch.inference_mode(), device, sdpa_kernel(SDPBackend.MATH):
        image = torch.zeros(1, channels, height, width)
        watcher = _Watcher(network, image)
        with (
            watcher,
            register_module_forward_pre_hook(watcher.enter),
            register_module_forward_hook(watcher.leave, always_call=True),
        ):
            network(image)
    everything = {name: parameter.numel() for name, parameter in network.named_parameters()}
    watcher.ledger.other(Step("(unused)", (), (), everything), "unused")
    return watcher.ledger.account(input_shape)


@contextlib.contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    """In training mode, a run would change BatchNorm's statistics."""
    modes = {module: module.training for module in network.modules()}
    for module in modes:
        module.training = False
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


class _Watcher(TorchDispatchMode):
    """Assigns each parameter to the first step that combines it with data from the image."""

    def __init__(self, network: nn.Module, image: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger = Ledger(batch=1)
        self._names: dict[nn.Module, str] = {
            module: name for name, module in network.named_modules()
        }
        self._running = [network]
        self._from_image = WeakIdKeyDictionary({image: True})
        self._made_of = WeakIdKeyDictionary(
            {tensor: {name: tensor.numel()} for name, tensor in network.named_parameters()}
        )

    def enter(self, module: nn.Module, *_: object) -> None:
        if module in self._names:
            self._running.append(module)

    def leave(self, module: nn.Module, *_: object) -> None:
        if module in self._names:
            self._running.pop()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        operator = func.overloadpacket.__name__
        kwargs = kwargs or {}
        if operator not in _WHOLE:
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result

        inputs = _tensors((args, kwargs))
        weights = {k: size for t in inputs for k, size in self._made_of.get(t, {}).items()}
        source = next((tensor for tensor in inputs if tensor in self._from_image), None)
        if source is None:
            result = func(*args, **kwargs)
            for tensor in _tensors(result):
                self._made_of[tensor] = weights
            return result

        name = self._name(operator, weights)
        if operator == "linear":
            check_fit(name, takes=args[1].shape[-1], gets=args[0].shape[-1])
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            raise MisfitError(f"{name} fails ({str(error).rstrip('.')})") from error
        if outputs := _tensors(result):
            self._from_image.update(dict.fromkeys(outputs, True))
            step = Step(name, tuple(source.shape), tuple(outputs[0].shape), weights)
            given = dict(zip((a.name for a in func._schema.arguments), args, strict=False))
            self._record(operator, step, given | kwargs)
        return result

    def _record(self, operator: str, step: Step, given: dict[str, Any]) -> None:
        ledger = self.ledger
        if operator in ("convolution", "_convolution"):
            kernel = tuple(given["weight"].shape)
            moves = (given[key] for key in ("stride", "padding", "dilation", "groups"))
            ledger.convolution(step, kernel, window(kernel[2:], *moves), given["transposed"])
        elif operator in _PRODUCTS:
            left, right, *_ = list(given.values())[_PRODUCTS[operator] :]
            weighted = left not in self._from_image or right not in self._from_image
            ledger.product(step, left.shape[-1], weighted)
        elif operator in _POOLS:
            filter = (given["kernel_size"] * 2)[:2]  # It may be given once for both sides.
            stride = given.get("stride") or filter
            padding = given.get("padding", ())
            moves_by = window(filter, stride, padding, given.get("dilation", ()))
            ledger.pool(step, _POOLS[operator], moves_by)
        elif operator in _ADAPTIVE_POOLS:
            whole = window(step.source[2:]) if step.output[2:] == (1, 1) else None
            ledger.pool(step, _ADAPTIVE_POOLS[operator], whole)
        elif operator == "mean":
            ledger.mean(step, given.get("dim") or ())
        elif operator in _NORMS:
            ledger.norm(step, channels_first="normalized_shape" not in given)
        elif operator in ("view", "_unsafe_view", "_reshape_alias"):
            ledger.reshape(step)
        else:
            ledger.uncounted |= {operator} & _UNCOUNTED
            ledger.other(step)

    def _name(self, operator: str, weights: Weights) -> str:
        """Names a layer after its module, or else after its weights or its operator."""
        module = self._running[-1]
        path = self._names[module]
        if path and next(module.children(), None) is None:
            return path
        if weights:
            return next(iter(weights)).removesuffix(".weight")
        return f"{path}.{operator}".lstrip(".")


def _tensors(nest: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
