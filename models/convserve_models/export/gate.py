"""The accuracy gate: whether a variant is close enough to FP32 to be served."""

import math

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from convserve_models.bundle.manifest import GateResult
from convserve_models.inference.heads import Head, Labels
from convserve_models.inference.session import Outputs

KEPT_TOP1 = 0.99
DEFAULT_AGREEMENT = 0.95
ATTEMPTS = 3  # Few, because each one gives a poor variant another chance to pass by luck.
_ONE_SIDED_95 = 1.645


def run_gate(
    head: Head, fp32: Outputs, variant: Outputs, labels: Labels | None, min_agreement: float | None
) -> tuple[GateResult, str | None]:
    """Returns the counts, and the reason for failure or None.

    The variant must agree with FP32. Labels add a second test, and never relax the first.
    """
    agreeing = head.agreement(variant, fp32)
    result = GateResult(images=len(agreeing), same_top1=int(agreeing.sum()))
    failure = None
    if labels is not None:
        fp32_correct = head.correct(fp32, labels)
        correct = head.correct(variant, labels)
        result = replace(
            result,
            fp32_correct=int(fp32_correct.sum()),
            correct=int(correct.sum()),
            broken=int((fp32_correct & ~correct).sum()),
        )
        failure = _top1_failure(fp32_correct, correct)
    required = DEFAULT_AGREEMENT if min_agreement is None else min_agreement
    if result.same_top1 / result.images < required:
        failure = f"it agrees with FP32 on less than the required {required:.1%}"
    return result, failure


def _top1_failure(fp32_correct: NDArray[np.bool_], correct: NDArray[np.bool_]) -> str | None:
    """A paired test: fails if top-1 is under 99% of FP32's by more than sampling noise."""
    margins = correct - KEPT_TOP1 * fp32_correct
    noise = _ONE_SIDED_95 * margins.std(ddof=1) / math.sqrt(len(margins))
    if margins.mean() + noise >= 0:
        return None
    return f"its top-1 accuracy is under {KEPT_TOP1:.0%} of FP32's, by more than sampling noise"
