"""A queue in which senders take turns."""

from collections import OrderedDict, deque
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Turns(Generic[Item]):
    """Each sender's items keep their order. A turn lasts until the batch is full."""

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, deque[Item]] = OrderedDict()
        self._count = 0

    def __len__(self) -> int:
        return self._count

    @property
    def senders(self) -> int:
        return len(self._queues)

    def add(self, sender: Hashable, items: Sequence[Item]) -> None:
        if items:
            self._queues.setdefault(sender, deque()).extend(items)
            self._count += len(items)

    def take(self, count: int) -> list[Item]:
        """There must be that many."""
        batch: list[Item] = []
        while wanted := count - len(batch):
            sender, queue = self._queues.popitem(last=False)
            if len(queue) <= wanted:
                batch += queue
            else:
                batch += [queue.popleft() for _ in range(wanted)]
                self._queues[sender] = queue
        self._count -= count
        return batch
