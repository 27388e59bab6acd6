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
ATTEMPTS = 3  # Each gives a poor variant one more chance to pass by luck.
_ONE_SIDED_95 = 1.645


def judge(
    head: Head, fp32: Outputs, variant: Outputs, labels: Labels | None, min_agreement: float | None
) -> tuple[GateResult, str | None]:
    """The counts, and the reason for failing, if there is one.

    The variant must agree with FP32. Labels add a second test, and never relax the first.
    """
    agreeing = head.agreement(variant, fp32)
    result, failure = GateResult(images=len(agreeing), same_top1=int(agreeing.sum())), None
    if labels is not None:
        fp32_right, right = head.correct(fp32, labels), head.correct(variant, labels)
        result = replace(
            result,
            fp32_correct=int(fp32_right.sum()),
            correct=int(right.sum()),
            broken=int((fp32_right & ~right).sum()),
        )
        failure = _top1_failure(fp32_right, right)
    least = DEFAULT_AGREEMENT if min_agreement is None else min_agreement
    if result.same_top1 / result.images < least:
        failure = f"it agrees with FP32 on less than the required {least:.1%}"
    return result, failure


def _top1_failure(fp32_right: NDArray[np.bool_], right: NDArray[np.bool_]) -> str | None:
    """A paired test: fails if top-1 is under 99% of FP32's by more than the sample's noise."""
    margins = right - KEPT_TOP1 * fp32_right
    noise = _ONE_SIDED_95 * margins.std(ddof=1) / math.sqrt(len(margins))
    if margins.mean() + noise >= 0:
        return None
    return f"it keeps less than {KEPT_TOP1:.0%} of FP32's top-1, by more than the sample's noise"
