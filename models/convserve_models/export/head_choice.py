"""Chooses the head: the function that turns a network's scores into probabilities."""

from convserve_models.bundle.manifest import HeadName
from convserve_models.errors import ModelError
from convserve_models.progress import Progress

_MEANINGS = {
    "softmax": "each image gets one class",
    "sigmoid": "each class gets its own probability",
}


def choose_head(
    asked: HeadName | None,
    stated: HeadName | None,
    last_step: HeadName | None,
    classes: int,
    progress: Progress,
) -> HeadName:
    """`stated` is from the source's configuration, and `last_step` was its final operator."""
    implied = last_step or ("sigmoid" if classes == 1 else None)
    if not implied:
        head = asked or stated or "softmax"
        reason = ", as the model's configuration says" if head == stated else ""
        other = "sigmoid" if head == "softmax" else "softmax"
        progress.say(
            f"Head: {head}{reason}, so {_MEANINGS[head]}. If the network was trained so that "
            f"{_MEANINGS[other]}, use --head {other}."
        )
        return head
    reason = f"the network ends in a {last_step}" if last_step else "the network gives one score"
    if asked and asked != implied:
        raise ModelError(
            f"--head {asked} would not give this network's answers, since {reason}. Leave out "
            "--head, or change the network's last layer."
        )
    progress.say(
        f"Head: {implied}, since {reason}, so {_MEANINGS[implied]}. For the other head, change the "
        "network's last layer."
    )
    return implied
