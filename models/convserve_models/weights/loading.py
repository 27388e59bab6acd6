"""Finds a network's tensors in a checkpoint, and loads either all of them or none."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from convserve_models.errors import ModelError, first_few
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import Checkpoint, State

# Converts a tensor and its name from the file's layout to the network's.
Translate = Callable[[str, Tensor], tuple[str, Tensor]]

# What DataParallel, AveragedModel and torch.compile add to names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Tensors that training code saves with the network's, but that do not affect its output.
_TRAINING_ONLY = re.compile(
    r"loss|criterion|metric|n_averaged|epoch|step|best|total_ops|total_params|flops", re.IGNORECASE
)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)|averag", re.IGNORECASE)


class _Entry(NamedTuple):
    place: str  # The key of its state dict in the file.
    path: str  # That key, followed by the tensor's name.
    tensor: Tensor


def _unchanged(key: str, tensor: Tensor) -> tuple[str, Tensor]:
    return key, tensor


def build_and_load(
    checkpoint: Checkpoint,
    build: Callable[[int], nn.Module],
    title: str,
    progress: Progress,
    translate: Translate = _unchanged,
) -> nn.Module:
    """Calls `build` with the checkpoint's number of classes, and loads the weights into that."""
    state = find_state(checkpoint, build(2), title, progress, translate)
    return load_state(build(_count_classes(state, build)), state, title)


def find_state(
    checkpoint: Checkpoint,
    network: nn.Module,
    title: str,
    progress: Progress,
    translate: Translate = _unchanged,
) -> State:
    """Finds the prefix that matches most of the network's names, and returns its tensors.

    The prefix is removed. Other tensors in the same state dict are included too, so that
    `load_state` refuses them as unexpected: they may belong to a new head.
    """
    entries = [
        _Entry(_unwrapped(place), _unwrapped(place + key), tensor)
        for place, tensors in checkpoint.state_dicts.items()
        for key, tensor in tensors.items()
    ]
    within = _unwrapped(f"{checkpoint.key.rstrip('.')}.") if checkpoint.key else ""
    if not any(entry.path.startswith(within) for entry in entries):
        places = first_few(sorted({entry.path.partition(".")[0] for entry in entries}))
        raise ModelError(f"The checkpoint has no key {checkpoint.key!r}. It has {places}.")
    entries = [entry for entry in entries if entry.path.startswith(within)]

    wanted = {_unwrapped(key) for key in network.state_dict()}
    matches = defaultdict[str, dict[str, tuple[str, Tensor]]](dict)  # By prefix, then by path.
    for _, path, tensor in entries:
        for dot in re.finditer(r"^|\.", path):
            key, value = translate(path[dot.end() :], tensor)
            if key in wanted:
                matches[path[: dot.end()]][path] = key, value
    if not matches:
        return {entry.path: entry.tensor for entry in entries}
    most = max(map(len, matches.values()))
    fitting = sorted(prefix for prefix in matches if len(matches[prefix]) == most)
    prefix = _choose(fitting, title, progress) if 2 * most > len(wanted) else fitting[0]

    state = dict(matches[prefix].values())
    places_used = {entry.place for entry in entries if entry.path in matches[prefix]}
    accounted_for = {path for other in fitting for path in matches[other]}
    for place, path, tensor in entries:
        if place in places_used and path not in accounted_for:
            inside = path.startswith(prefix)
            name = path.removeprefix(prefix if inside else place)
            if not _TRAINING_ONLY.search(name):
                state[name if inside else f"{path} (outside {prefix.rstrip('.')})"] = tensor
    return state


def _choose(prefixes: list[str], title: str, progress: Progress) -> str:
    """Prefers the trained weights to their moving average. The user must make any other choice."""
    if len(prefixes) == 1:
        return prefixes[0]
    remedy = "--weights-key " + " or ".join(prefix.rstrip(".") for prefix in prefixes if prefix)
    trained = [prefix for prefix in prefixes if not _AVERAGED.search(prefix)]
    if len(trained) != 1:
        raise ModelError(f"The file contains several sets of weights for {title}. Add {remedy}.")
    progress.say(f"Using the trained weights, not their moving average. To choose, add {remedy}.")
    return trained[0]


def _count_classes(state: State, build: Callable[[int], nn.Module]) -> int:
    """Reads the number of classes from a tensor whose size depends on `build`'s argument."""
    two, three = build(2).state_dict(), build(3).state_dict()
    heads = (_unwrapped(key) for key in two if two[key].shape[:1] != three[key].shape[:1])
    return next((len(state[key]) for key in heads if key in state and state[key].ndim), 2)


def load_state(network: nn.Module, state: State, title: str) -> nn.Module:
    """Raises ModelError, naming the tensors at fault, unless all of them match the network."""
    own = network.state_dict()
    wanted = {_unwrapped(key): tensor for key, tensor in own.items()}
    # Older checkpoints lack BatchNorm's step counter, which evaluation does not use.
    state = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")} | state
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "with the wrong shape": [
            f"{key} ({_shape(state[key])} instead of {_shape(wanted[key])})"
            for key in wanted
            if key in state and state[key].shape != wanted[key].shape
        ],
    }
    if found := [f"{kind}: {first_few(keys)}" for kind, keys in problems.items() if keys]:
        raise ModelError(
            f"These are not weights for {title}. Tensors {'; '.join(found)}. Check the model's "
            "name and the file. If you changed the network's layers, export it as MODULE:FACTORY."
        )
    network.load_state_dict({key: state[_unwrapped(key)] for key in own}, assign=True)
    return network.float().eval()


def _unwrapped(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _shape(tensor: Tensor) -> str:
    return "x".join(map(str, tensor.shape)) or "a scalar"
