"""Aging: a sequence that later arrivals have kept waiting becomes *overdue*, and goes first for a time slice.

Only the oldest waiting sequence ages, so that a backlog of low priority is never promoted all at once. The
slice ends so that a reply that fills the cache cannot lock out every other tenant for as long as it lasts.
"""

from collections.abc import Callable, Iterable

from longreach_engine.scheduling.sequence import Sequence

MAX_WAIT_SECONDS = 30  # and the length of a slice


class Aging:
    def __init__(self, fits_beside: Callable[[Sequence, list[Sequence]], bool]) -> None:
        """`fits_beside` says whether a waiting sequence could start if only those others were running."""
        self._fits_beside = fits_beside
        self._overdue: Sequence | None = None
        self._slice_left = 0.0

    def advance(self, by_arrival: Iterable[Sequence], seconds: float) -> bool:
        """Count a step's time. Returns whether the order of the sequences has changed."""
        if self._overdue:
            self._slice_left -= seconds
            return self._slice_left <= 0 and self._end_slice(self._overdue)
        older: list[Sequence] = []
        for sequence in by_arrival:
            if not sequence.is_running:
                return self._age(sequence, older, seconds)
            older.append(sequence)
        return False

    def forget(self, sequence: Sequence) -> None:
        if sequence is self._overdue:
            self._overdue = None

    def _age(self, sequence: Sequence, older: list[Sequence], seconds: float) -> bool:
        sequence.waited_seconds += seconds
        slice_seconds = MAX_WAIT_SECONDS * 2**sequence.stalled_slices
        if sequence.waited_seconds < slice_seconds:
            return False
        sequence.waited_seconds = 0
        if not self._fits_beside(sequence, older):  # then it is only waiting its turn
            return False
        sequence.priority_key = sequence.priority_key._replace(not_overdue=False)
        self._overdue, self._slice_left = sequence, slice_seconds
        return True

    def _end_slice(self, sequence: Sequence) -> bool:
        """A prefill that is evicted between its slices gets longer slices and waits, so that it ends."""
        sequence.stalled_slices += sequence.computed <= sequence.furthest_computed
        sequence.furthest_computed = max(sequence.furthest_computed, sequence.computed)
        sequence.priority_key = sequence.priority_key._replace(not_overdue=True)
        self._overdue = None
        return True
