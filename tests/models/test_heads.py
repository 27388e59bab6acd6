import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special

from convserve_models.inference.heads import SOFTMAX


@given(st.integers(2, 300), st.integers(1, 12), st.integers(1, 500), st.integers(0, 99))
def test_the_best_come_first_and_of_equals_the_lowest(classes, top_k, levels, seed):
    logits = np.random.default_rng(seed).integers(0, levels, (3, classes)).astype(np.float32)
    expected = [sorted(range(classes), key=lambda n, row=row: -row[n])[:top_k] for row in logits]
    assert SOFTMAX.ranked({"logits": logits}, top_k).tolist() == expected


def test_probabilities_and_divergence_are_scipys():
    ours, theirs = np.random.default_rng(0).normal(500, 3, (2, 4, 9)).astype(np.float32)
    q, p = (special.softmax(logits.astype(float), axis=1) for logits in (ours, theirs))
    np.testing.assert_allclose(SOFTMAX.probabilities({"logits": ours}), q, rtol=1e-4)
    found = SOFTMAX.divergence({"logits": ours}, {"logits": theirs})
    assert found == pytest.approx(special.rel_entr(p, q).sum(axis=1).mean(), rel=1e-4)
