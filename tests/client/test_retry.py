import pytest

from convserve import (
    AuthenticationError,
    DeadlineExceededError,
    InvalidImageError,
    OverloadedError,
    UnavailableError,
)
from convserve._transport.retry import Attempts, Replicas
from convserve._transport.route import Route


def replicas(count=1, retries=4):
    return Replicas(Route([f"127.0.0.1:{n + 1}" for n in range(count)]), retries)


@pytest.mark.parametrize("kind", [OverloadedError, UnavailableError])
def test_pauses_double_up_to_a_second_until_the_retries_are_spent(kind):
    attempts = Attempts(replicas(retries=6), timeout=None)
    for ceiling in (0.1, 0.2, 0.4, 0.8, 1, 1):
        attempts.failed(0, kind())
        assert ceiling / 2 <= attempts.pause <= ceiling
    with pytest.raises(kind):
        attempts.failed(0, kind())


@pytest.mark.parametrize("kind", [InvalidImageError, AuthenticationError, DeadlineExceededError])
def test_a_permanent_error_is_raised_at_once_and_blames_no_replica(kind):
    with pytest.raises(kind):
        Attempts(both := replicas(2), timeout=None).failed(0, kind())
    assert both.healthy() == [0, 1]


def test_there_is_no_retry_if_the_timeout_would_cut_it_short():
    with pytest.raises(OverloadedError):
        Attempts(replicas(), timeout=0.09).failed(0, OverloadedError())


def test_replicas_take_turns_and_another_is_tried_with_no_pause():
    three = replicas(3)
    assert sorted(three.pick() for _ in range(6)) == [0, 0, 1, 1, 2, 2]
    (attempts := Attempts(three, timeout=None)).failed(1, UnavailableError())
    assert (attempts.pause, {three.pick() for _ in range(6)}) == (0, {0, 2})
    for number in (0, 2):
        attempts.failed(number, UnavailableError())
    assert attempts.pause > 0
    assert {three.pick() for _ in range(6)} == {0, 1, 2}
