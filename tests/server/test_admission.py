import asyncio

import pytest

from convserve_server.errors import QueueFullError
from convserve_server.scheduling.admission import Admission


@pytest.mark.parametrize("excess", [(2, 1), (1, 51)], ids=["images", "bytes"])
def test_refusal_by_count_and_by_bytes_ends_when_there_is_room(excess):
    admission = Admission(max_images=3, max_bytes=100)
    admission.take(2, 50)
    with pytest.raises(QueueFullError):
        admission.take(*excess)
    admission.release(2, 50)
    admission.take(*excess)


def test_waiters_go_in_turn_and_a_cancelled_one_holds_nothing():
    async def scenario():
        admission = Admission(max_images=4)
        admission.take(3, 0)
        large, small, last = (asyncio.create_task(admission.wait_and_take(n, 0)) for n in (4, 1, 4))
        await asyncio.sleep(0)
        assert not small.done()  # It would fit, but it is behind the large one.
        admission.release(3, 0)
        large.cancel()  # After its turn came, and before it woke.
        await small
        assert not last.done()
        admission.release(1, 0)
        await last

    asyncio.run(asyncio.wait_for(scenario(), 10))
