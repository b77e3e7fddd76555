"""Estimating a chunk's time, and sharing a step's time among sequences."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from longreach_engine.config import ModelShape
from longreach_engine.plan import MAX_SCORED_ROWS
from longreach_engine.scheduling.sequence import Sequence

_TURN_SHARE = 0.25  # of a step, for whichever prompt has waited longest
_LEAST_READS = 6  # a step's budget is at least this many readings of the weights and KV that it needs
_SMOOTHING = 0.3


@dataclass
class Clock:
    """Counts work in arithmetic operations, and learns how many the device does in a second."""

    shape: ModelShape
    balance: int  # operations that take as long as reading a byte
    step_time: float
    step_tokens: int  # at most
    granule: int = 1  # long chunks run best at multiples of this
    least_tokens: int = 0  # that a step has room for, however deep
    shares_reads: bool = True  # whether decodes on one prefix read it together
    rate: float = 0.0  # unknown until the first step, which gets the least budget

    def work(self, start: int, count: int) -> float:
        shape, depth = self.shape, start + count / 2
        keys = sum(layers * min(depth, reach) for reach, layers in self._reaches.items())
        arithmetic = 2 * shape.active_weights + 4 * shape.heads * shape.head_size * keys
        return count * arithmetic + self._reading(2 * shape.kv_heads * shape.head_size * keys)

    def decoding(self, depths: list[int]) -> float:
        """The work of a whole step of decodes."""
        return self._reading(self.shape.weights_read(len(depths))) + sum(
            self.work(each, 1) for each in depths
        )

    def further_token(self, depth: int) -> float:
        """What one more token adds to a sequence's decode, with its logits and experts of its own."""
        layers = self.work(depth, 2) - self.work(depth, 1) if self.shares_reads else self.work(depth, 1)
        experts = self._reading(self.shape.weights_read(2) - self.shape.weights_read(1))
        return layers + experts + 2 * self.shape.vocabulary * self.shape.hidden

    def seconds(self, start: int, count: int) -> float:
        return self.work(start, count) / self.rate if self.rate else 0.0

    def budget(self, deepest: int) -> float:
        """A large model on a slow device overruns `step_time`, rather than do little but read."""
        reading = self._reading(self.shape.weights + self.shape.kv_per_token * deepest)
        least = self.work(deepest + 1, self.least_tokens)
        return max(self.rate * self.step_time, _LEAST_READS * reading, least)

    def fit(self, sequence: Sequence, work: float, most: int) -> int:
        """How many of a sequence's next tokens take no more than `work`."""
        counts = range(1, min(sequence.lag, most) + 1)
        fits = bisect_right(counts, work, key=lambda count: self.work(sequence.computed, count))
        return fits - fits % self.granule if self.granule < fits < sequence.lag else fits

    def observe(self, spans: Iterable[tuple[int, int]], seconds: float) -> None:
        """Learn from a step's (start, count) pairs, unless it was too small to show the rate."""
        work = sum(self.work(start, count) for start, count in spans)
        if work >= 2 * self._reading(self.shape.weights):
            self.rate += (_SMOOTHING if self.rate else 1) * (work / seconds - self.rate)

    @cached_property
    def _reaches(self) -> Counter[int]:
        return Counter(self.shape.kind(layer).reach for layer in range(self.shape.layers))

    def _reading(self, numbers: float) -> float:
        return 2 * numbers * self.balance


def share_step(running: list[Sequence], clock: Clock, step: int) -> dict[Sequence, int]:
    """Each sequence's tokens for this step: decodes first, then prompts, the nearest its end first."""
    counts = {sequence: 1 for sequence in running if sequence.lag == 1}
    prompts = [sequence for sequence in running if sequence.lag > 1]
    if not prompts:
        return counts
    prompts.sort(key=lambda sequence: (sequence.rank[0], clock.work(sequence.computed, sequence.lag)))
    budget = clock.budget(max(sequence.computed for sequence in prompts))
    # However many sequences decode, prompts keep half a budget.
    work = max(budget - sum(clock.work(sequence.computed, 1) for sequence in counts), budget / 2)
    room = max(clock.step_tokens - len(counts), 1)

    # Prompts take turns at a fixed share, so that a stream of short ones cannot starve a long one.
    due = min(prompts, key=lambda sequence: (sequence.last_turn, sequence.rank))
    due.last_turn = step
    counts[due] = max(clock.fit(due, work * _TURN_SHARE, int(room * _TURN_SHARE)), 1)
    work, room = work - clock.work(due.computed, counts[due]), room - counts[due]

    answering = False
    for sequence in prompts:
        given = counts.get(sequence, 0)
        spent = clock.work(sequence.computed, given) if given else 0
        count = clock.fit(sequence, work + spent, room + given)
        whole = count == sequence.lag
        if answering and not whole:
            break  # filling the step would only delay a first token
        if count > given:
            counts[sequence] = count
            work, room = work + spent - clock.work(sequence.computed, count), room + given - count
        if not whole:
            break
        answering = True
    return _cap_scoring(counts)


def _cap_scoring(counts: dict[Sequence, int]) -> dict[Sequence, int]:
    rows = MAX_SCORED_ROWS
    for sequence in counts:
        if sequence.unscored:
            counts[sequence] = min(counts[sequence], rows)
            rows -= counts[sequence]
    return {sequence: count for sequence, count in counts.items() if count}
