"""Describes an accuracy gate's result in words, for export and inspect."""

from convserve_models.bundle.manifest import DraftChoice, GateResult
from convserve_proto.statistics import difference_interval, share_interval


def describe(result: GateResult) -> str:
    low, high = share_interval(result.same_top1, result.images)
    text = (
        f"the same top-1 as FP32 on {result.same_top1 / result.images:.1%} of {result.images} "
        f"held-out images (95% interval: {low:.1%} to {high:.1%})"
    )
    if result.fp32_correct is None or result.correct is None:
        return text
    text += f"; {result.correct} correct, against {result.fp32_correct} for FP32"
    if result.broken is None:
        return text
    change = result.correct - result.fp32_correct
    low, high = difference_interval(change + result.broken, result.broken, result.images)
    return (
        f"{text} ({100 * change / result.images:+.1f} points; 95% interval: {100 * low:+.1f} to "
        f"{100 * high:+.1f})"
    )


def describe_draft(choice: DraftChoice) -> str:
    share = choice.passed_on / choice.gate.images
    return (
        f"passes {share:.0%} of the images on to the main network, and together they give "
        f"{describe(choice.gate)}"
    )
