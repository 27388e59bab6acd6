"""Finding a network's tensors in a checkpoint, and loading all of them or none."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from convserve_models.errors import ModelError
from convserve_models.progress import Progress
from convserve_models.weights.checkpoint import Checkpoint, State

Translate = Callable[[str, Tensor], tuple[str, Tensor]]  # From the file's layout to the network's.

# What DataParallel, AveragedModel and torch.compile add to names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Tensors that trainers keep beside the network's, and that play no part in its answers.
_TRAINING_ONLY = re.compile(
    r"loss|criterion|metric|n_averaged|epoch|step|best|total_ops|total_params|flops", re.IGNORECASE
)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)|averag", re.IGNORECASE)


class _Entry(NamedTuple):
    place: str  # Of its table in the file.
    path: str  # That place, followed by its name in the table.
    tensor: Tensor


def find_state(
    checkpoint: Checkpoint,
    network: nn.Module,
    title: str,
    progress: Progress,
    translate: Translate = lambda key, tensor: (key, tensor),
) -> State:
    """The tensors under the prefix that has most of the network's names, without that prefix.

    Any others in the same table come along, to be refused as unexpected: they may be a new head.
    """
    entries = [
        _Entry(_bare(place), _bare(place + key), tensor)
        for place, table in checkpoint.tables.items()
        for key, tensor in table.items()
    ]
    within = _bare(f"{checkpoint.key.rstrip('.')}.") if checkpoint.key else ""
    if not any(entry.path.startswith(within) for entry in entries):
        places = _some(sorted({entry.path.partition(".")[0] for entry in entries}))
        raise ModelError(f"The weights have no {checkpoint.key!r}. They have {places}.")
    entries = [entry for entry in entries if entry.path.startswith(within)]

    wanted = {_bare(key) for key in network.state_dict()}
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
                state[name if inside else f"{path} (beside {prefix.rstrip('.')})"] = tensor
    return state


def _choose(prefixes: list[str], title: str, progress: Progress) -> str:
    """Trained weights go before their moving average. Any other choice is the user's."""
    if len(prefixes) == 1:
        return prefixes[0]
    remedy = "--weights-key " + " or ".join(prefix.rstrip(".") for prefix in prefixes if prefix)
    trained = [prefix for prefix in prefixes if not _AVERAGED.search(prefix)]
    if len(trained) != 1:
        raise ModelError(f"The file holds several sets of weights for {title}. Add {remedy}.")
    progress.say(f"Taking the trained weights, not their moving average. To choose, add {remedy}.")
    return trained[0]


def count_classes(state: State, build: Callable[[int], nn.Module]) -> int:
    """Reads it from a tensor whose size follows the number of classes that `build` is given."""
    two, three = build(2).state_dict(), build(3).state_dict()
    heads = (_bare(key) for key in two if two[key].shape[:1] != three[key].shape[:1])
    return next((len(state[key]) for key in heads if key in state and state[key].ndim), 2)


def load_state(network: nn.Module, state: State, title: str) -> nn.Module:
    """Raises ModelError, with the tensors' names, unless every one fits."""
    own = network.state_dict()
    wanted = {_bare(key): tensor for key, tensor in own.items()}
    # Older checkpoints lack BatchNorm's step counter, which evaluation does not use.
    state = {key: torch.tensor(0) for key in wanted if key.endswith("num_batches_tracked")} | state
    problems = {
        "missing": [key for key in wanted if key not in state],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key} ({list(state[key].shape)} for {list(wanted[key].shape)})"
            for key in wanted
            if key in state and state[key].shape != wanted[key].shape
        ],
    }
    if found := [f"{kind}: {_some(keys)}" for kind, keys in problems.items() if keys]:
        raise ModelError(
            f"These are not weights for {title}. Tensors {'; '.join(found)}. Check the model's "
            "name and the file. Export a network whose layers you changed as MODULE:FACTORY."
        )
    network.load_state_dict({key: state[_bare(key)] for key in own}, assign=True)
    return network.float().eval()


def _bare(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
