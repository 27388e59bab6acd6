import asyncio
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from convserve_models.imaging import PROCESS_BUDGET
from convserve_server.errors import QueueFullError
from convserve_server.scheduling import memory, pacing
from convserve_server.scheduling.admission import Admission, Holding

MIB = 2**20


@pytest.mark.parametrize(
    ("small", "large"), [((1, 0), (1024, 0)), ((1, MIB), (1, 60 * MIB))], ids=["images", "bytes"]
)
@pytest.mark.parametrize("order", [1, -1])
def test_neither_light_nor_bulk_work_shuts_the_other_out(small, large, order):
    admission, (flood, other) = Admission(1024, 500 * MIB), (small, large)[::order]
    tickets = []
    with pytest.raises(QueueFullError):
        tickets.extend(admission.take(Holding(), *flood) for _ in range(2000))
    admission.take(Holding(), *other)
    admission.release(tickets[0], *flood)
    admission.take(Holding(), *flood)


@given(st.lists(st.tuples(st.integers(1, 1024), st.integers(0, 64 * MIB)), max_size=200))
def test_the_queue_is_bounded_whatever_is_sent(requests):
    admission = Admission(100, 200 * MIB)
    for images, size in requests:
        with contextlib.suppress(QueueFullError):
            admission.take(Holding(), images, size)
    assert admission.images < 500 + 16 + 1024
    assert admission.bytes < (200 + 8 + 64) * MIB


def test_a_stream_waits_for_its_own_work_alone_and_a_cancelled_wait_holds_nothing():
    async def scenario():
        admission, fat, other = Admission(1024, 500 * MIB), Holding(), Holding()
        first = await admission.wait_and_take(fat, 1024, 0)
        second = asyncio.create_task(admission.wait_and_take(fat, 1024, 0))
        await asyncio.sleep(0)
        await admission.wait_and_take(other, 100, 0)
        assert not second.done()
        admission.release(first, 1024, 0)
        admission.admit_waiting()
        second.cancel()  # After its turn came, and before it woke.
        await asyncio.wait([second])
        assert (fat.images, admission.images) == (0, 100)

    asyncio.run(asyncio.wait_for(scenario(), 10))


def test_growth_that_shedding_does_not_cure_is_attributed_to_the_models(monkeypatch):
    """Otherwise streams that reconnect would be shed forever."""
    monkeypatch.setattr(memory, "_SETTLE_TICKS", 15)
    monkeypatch.setattr(memory, "return_free_memory", lambda: None)
    monkeypatch.setattr(PROCESS_BUDGET, "total", PROCESS_BUDGET.total)

    async def scenario():
        watch, shed = memory.Memory(100_000_000, lambda: 0), []

        async def stream():
            while True:
                with contextlib.suppress(QueueFullError), memory.Upload(watch):
                    return await asyncio.sleep(0.5)
                shed.append(1)

        grown = bytearray(b"x") * 80_000_000
        await asyncio.gather(*(stream() for _ in range(8)))
        del grown
        assert shed

    asyncio.run(asyncio.wait_for(scenario(), 20))


def test_a_later_flood_is_shed_like_the_first(monkeypatch):
    """The quiet time between them must not count as growth that shedding did not cure."""
    resident = [0]
    monkeypatch.setattr(memory, "_SETTLE_TICKS", 5)
    monkeypatch.setattr(memory, "return_free_memory", lambda: None)
    monkeypatch.setattr(memory.Memory, "_resident", lambda _: resident[0])
    monkeypatch.setattr(PROCESS_BUDGET, "total", PROCESS_BUDGET.total)

    async def flood(watch):
        shed = asyncio.Event()
        with memory.Upload(watch, shed.set), memory.Upload(watch, shed.set):
            resident[0] = 50_000_000
            await shed.wait()
        resident[0] = 20_000_000

    async def scenario():
        watch = memory.Memory(100_000_000, lambda: 0)
        for _ in range(3):
            await flood(watch)
            await asyncio.sleep(0.3)

    asyncio.run(asyncio.wait_for(scenario(), 10))


@pytest.mark.parametrize(("wait", "pauses"), [(0.1, 0), (0.7, 1)])
def test_the_loop_pauses_once_after_a_burst_of_refusals_if_all_callers_wait_anyway(
    monkeypatch, wait, pauses
):
    monkeypatch.setattr(pacing.time, "sleep", (slept := []).append)

    async def scenario():
        pacer = pacing.Pacer()
        for _ in range(5):
            pacer.refused(wait)
        await asyncio.sleep(0.05)

    asyncio.run(scenario())
    assert len(slept) == pauses
