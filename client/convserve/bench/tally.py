"""Counts what happens in a run. Its memory use does not grow with the run's length."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

from convserve.bench.endpoint import Failure, Reply

_DIGITS = 4
_INTERVALS = 60
_SHORTEST_INTERVAL = 0.25


class Durations:
    """A histogram of microseconds. Rounding up to four significant digits bounds its size."""

    def __init__(self) -> None:
        self._counts = Counter[int]()

    def __len__(self) -> int:
        return self._counts.total()

    def add(self, seconds: float) -> None:
        micros = max(0, round(seconds * 1e6))
        step = 10 ** max(len(str(micros)) - _DIGITS, 0)
        self._counts[-(-micros // step) * step] += 1

    def update(self, other: Self) -> None:
        self._counts += other._counts

    def percentile_ms(self, percent: float) -> float:
        """Uses the nearest-rank method. Returns 0 if the histogram is empty."""
        left = len(self) * Fraction(str(percent)) / 100
        for micros, count in sorted(self._counts.items()):
            if (left := left - count) <= 0:
                return micros / 1e3
        return 0


@dataclass
class Slice:
    answers: int = 0
    errors: int = 0
    timed_calls: int = 0
    total_latency: float = 0
    max_latency: float = 0


@dataclass
class Tally:
    """Times are seconds from the end of the warm-up, so they are negative during it."""

    duration: float
    latency: Durations = field(default_factory=Durations)
    lateness: Durations = field(default_factory=Durations)  # How late each call was sent.
    images: int = 0
    draft_images: int = 0
    errors: Counter[str] = field(default_factory=Counter)
    warmup_errors: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    answers: dict[int, Reply] = field(default_factory=dict)  # The first reply for each sample.
    changed: set[int] = field(default_factory=set)
    served: set[tuple[str, int, str, str]] = field(default_factory=set)
    batch_sizes: Counter[int] = field(default_factory=Counter)
    # Sums over the answers: latency, lateness, queue, decode, inference.
    total_ms: list[float] = field(default_factory=lambda: [0.0] * 5)
    slices: defaultdict[int, Slice] = field(default_factory=lambda: defaultdict(Slice))
    cores_used: list[float] = field(default_factory=list)  # One value for each process.
    abandoned_waits: list[float] = field(default_factory=list)  # How long canceled calls waited.

    @property
    def interval(self) -> float:
        return max(self.duration / _INTERVALS, _SHORTEST_INTERVAL)

    def record(
        self,
        samples: Sequence[int],
        outcomes: Sequence[Reply | Failure] | Failure,
        due: float,
        sent: float,
        done: float,
    ) -> None:
        replies = []
        each = [outcomes] * len(samples) if isinstance(outcomes, Failure) else outcomes
        for sample, outcome in zip(samples, each, strict=True):
            if isinstance(outcome, Reply):
                self._note_answer(sample, outcome)
                replies.append(outcome)
            else:
                (self.errors if due >= 0 else self.warmup_errors)[outcome.status] += 1
                self.examples.setdefault(outcome.status, outcome.message)
        if 0 <= done < self.duration:
            self.slices[int(done / self.interval)].answers += len(replies)
        if due < 0:
            return

        part = self.slices[int(due / self.interval)]
        part.errors += len(samples) - len(replies)
        self.lateness.add(sent - due)
        # Leaving out a call that timed out would hide a stall. Counting a quick refusal would make
        # the server look faster than it is.
        if replies or (isinstance(outcomes, Failure) and outcomes.status == "DEADLINE_EXCEEDED"):
            self.latency.add(done - due)
            part.timed_calls += 1
            part.total_latency += done - due
            part.max_latency = max(part.max_latency, done - due)
        if replies:
            self._note_stages(replies, (done - due) * 1e3, (sent - due) * 1e3)

    def _note_answer(self, sample: int, reply: Reply) -> None:
        if reply.differs_from(self.answers.setdefault(sample, reply)):
            self.changed.add(sample)

    def _note_stages(self, replies: list[Reply], latency_ms: float, lateness_ms: float) -> None:
        self.images += len(replies)
        for reply in replies:
            self.draft_images += reply.draft
            if reply.served:
                self.served.add(reply.served)
                self.batch_sizes[reply.batch_size] += 1
        # A call lasts as long as its slowest image.
        slowest = max([reply.stages_ms for reply in replies], key=sum)
        for n, value in enumerate((latency_ms, lateness_ms, *slowest)):
            self.total_ms[n] += value * len(replies)

    def merge(self, others: Iterable[Self]) -> None:
        for other in others:
            self.latency.update(other.latency)
            self.lateness.update(other.lateness)
            self.images += other.images
            self.draft_images += other.draft_images
            self.errors += other.errors
            self.warmup_errors += other.warmup_errors
            self.examples |= other.examples
            for sample, reply in other.answers.items():
                self._note_answer(sample, reply)
            self.changed |= other.changed
            self.served |= other.served
            self.batch_sizes += other.batch_sizes
            self.total_ms = [a + b for a, b in zip(self.total_ms, other.total_ms, strict=True)]
            self.cores_used += other.cores_used
            self.abandoned_waits += other.abandoned_waits
            for number, theirs in other.slices.items():
                ours = self.slices[number]
                ours.answers += theirs.answers
                ours.errors += theirs.errors
                ours.timed_calls += theirs.timed_calls
                ours.total_latency += theirs.total_latency
                ours.max_latency = max(ours.max_latency, theirs.max_latency)
