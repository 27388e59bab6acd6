import queue
import threading

from hypothesis import given
from hypothesis import strategies as st

from convserve_models.inference.batcher import Batcher, Lane


class Gated:
    """A lane's work, which waits to be let through."""

    def __init__(self):
        self.started, self.gate = queue.Queue(), threading.Event()

    def __call__(self, batch, alone):
        self.started.put((batch, alone))
        assert self.gate.wait(10)

    def next(self):
        return self.started.get(timeout=10)


def test_a_lone_item_starts_at_once_on_every_core_and_company_does_not():
    work, batcher = Gated(), Batcher(cores=2)
    lane = Lane(work, max_batch=8)
    batcher.submit(lane, ["first"])
    assert work.next() == (["first"], True)
    batcher.submit(lane, ["second"])
    assert work.next() == (["second"], False)
    work.gate.set()
    batcher.close()


def test_items_that_had_to_wait_are_batched_up_to_the_limit():
    work, batcher = Gated(), Batcher(cores=1)
    lane = Lane(work, max_batch=3)
    batcher.submit(lane, [0])
    work.next()
    for item in range(1, 6):
        batcher.submit(lane, [item])
    work.gate.set()
    batcher.close()
    assert [work.next(), work.next()] == [([1, 2, 3], False), ([4, 5], True)]


def test_a_light_lane_does_not_wait_for_a_heavy_one_that_has_every_core():
    heavy, light, batcher = Gated(), Gated(), Batcher(cores=2)
    heavy_lane, light_lane = Lane(heavy, 1), Lane(light, 1)
    batcher.submit(heavy_lane, range(5))
    heavy.next(), heavy.next()
    light.gate.set()
    for item in range(3):
        batcher.submit(light_lane, [item])
        assert light.next() == ([item], False)
    assert heavy.started.empty()  # The spare worker was not for it.
    heavy.gate.set()
    batcher.close()


@given(st.integers(1, 4), st.lists(st.tuples(st.integers(0, 2), st.integers(0, 20)), max_size=20))
def test_every_item_runs_once_in_its_own_lane(workers, submissions):
    ran, sent = [[], [], []], [[], [], []]
    lanes = [Lane(lambda batch, _, n=n: ran[n].append(batch), max_batch=n + 1) for n in range(3)]
    batcher = Batcher(workers)
    for number, (n, count) in enumerate(submissions):
        sent[n] += (items := [(number, item) for item in range(count)])
        batcher.submit(lanes[n], items)
    batcher.close()
    for n, batches in enumerate(ran):
        assert sorted(item for batch in batches for item in batch) == sent[n]
        assert all(1 <= len(batch) <= n + 1 for batch in batches)


def test_senders_take_turns():
    work, batcher = Gated(), Batcher(cores=1)
    lane = Lane(work, max_batch=2)
    batcher.submit(lane, range(8), sender="bulk")
    work.next()
    batcher.submit(lane, ["lone"], sender="call")
    work.gate.set()
    batcher.close()
    assert [work.next()[0] for _ in range(4)] == [[2, 3], ["lone", 4], [5, 6], [7]]


def test_the_batch_worth_another_worker_follows_the_usual_cost_of_an_item():
    lane = Lane(print, max_batch=32)
    for _ in range(100):
        lane.record(8, 0.0016)
    assert lane.worthwhile_batch == 25
    for _ in range(10):  # Small batches that had to wait for a core.
        lane.record(2, 0.004)
    assert lane.worthwhile_batch >= 24
    for _ in range(100):  # Large photos.
        lane.record(1, 0.05)
    for _ in range(3):  # Files that are not images.
        lane.record(1, 0.00001)
    assert lane.worthwhile_batch == 1
