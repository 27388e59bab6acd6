"""A gate's result in words, for export and for inspect."""

from convserve_models.bundle.manifest import GateResult


def describe(result: GateResult) -> str:
    agreement = result.same_top1 / result.images
    text = f"the same top-1 as FP32 on {agreement:.1%} of {result.images} held-out images"
    if result.fp32_correct and result.correct is not None:
        kept = result.correct / result.fp32_correct
        text += f"; {result.correct} right against FP32's {result.fp32_correct} ({kept:.1%})"
    return text
