"""Finding a network's tensors in a checkpoint, and loading all of them or none."""

import re
from collections.abc import Callable

import torch
from torch import Tensor, nn

from convserve_models.checkpoint import Checkpoint, State
from convserve_models.errors import ModelError
from convserve_models.progress import Progress

Translate = Callable[[str, Tensor], tuple[str, Tensor]]  # From the file's layout to the network's.

# What DataParallel, AveragedModel and torch.compile add to names.
_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod)\.")
# Tensors that trainers keep beside the network's, and that play no part in its answers.
_TRAINING_ONLY = re.compile(r"loss|criterion|metric|n_averaged|epoch|step|best", re.IGNORECASE)
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa)|averag", re.IGNORECASE)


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
    wanted = {_bare(key) for key in network.state_dict()}
    chosen_key = _bare(f"{checkpoint.key.rstrip('.')}.") if checkpoint.key else ""
    tables = [
        {_bare(place + key): tensor for key, tensor in table.items()}
        for place, table in checkpoint.tables.items()
    ]
    tensors = {key: tensor for table in tables for key, tensor in table.items()}
    prefixes = {key[: dot.end()] for key in tensors for dot in re.finditer(r"^|\.", key)}

    def under(prefix: str) -> list[tuple[str, tuple[str, Tensor]]]:
        keys = (key for key in tensors if key.startswith(prefix))
        return [(key, translate(key.removeprefix(prefix), tensors[key])) for key in keys]

    found = {
        prefix: {key: entry for key, entry in under(prefix) if entry[0] in wanted}
        for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
        if prefix.startswith(chosen_key)
    }
    if not found:
        places = _some([key.rstrip(".") for key in sorted(prefixes) if key.count(".") == 1])
        raise ModelError(f"The weights have no {checkpoint.key!r}. They have {places}.")
    most = max(map(len, found.values()))
    fitting = [prefix for prefix in found if len(found[prefix]) == most] if most else [chosen_key]
    prefix = _choose(fitting, title, progress) if 2 * most > len(wanted) else fitting[0]

    taken = {key for other in fitting for key in found[other]}
    strays = {
        key: tensor
        for table in tables
        if not most or not found[prefix].keys().isdisjoint(table)
        for key, tensor in table.items()
        if key.startswith(chosen_key) and key not in taken and not _TRAINING_ONLY.search(key)
    }
    return strays | dict(found[prefix].values())


def _choose(prefixes: list[str], title: str, progress: Progress) -> str:
    """Trained weights go before their moving average. Any other choice is the user's."""
    if len(prefixes) == 1:
        return prefixes[0]
    options = " or ".join(prefix.rstrip(".") for prefix in prefixes if prefix)
    trained = [prefix for prefix in prefixes if not _AVERAGED.search(prefix)]
    if len(trained) != 1:
        raise ModelError(
            f"The file holds several sets of weights for {title}. Choose one with --weights-key "
            f"{options}."
        )
    progress.say(
        f"Taking the weights under {trained[0].rstrip('.')!r}, not their moving average. To "
        f"choose, use --weights-key {options}."
    )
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
