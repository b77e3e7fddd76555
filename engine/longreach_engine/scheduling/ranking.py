"""The order in which sequences get running slots and pages. An earlier one may preempt any later one.

Within a tenant, that is by priority and then by arrival. Between tenants it is dominant resource fairness:
a sequence's *share* is the fraction of the slots or of the pages, whichever is larger, that its tenant needs
to run it and all of its own before it, and the smaller share goes first. Shares are rounded up to powers of
two, and a running sequence's share rises only when it passes the next one as well. So two sequences of about
one size do not keep preempting each other as they grow, or as their tenants' other requests come and go.
"""

import heapq
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from longreach_engine.cache.prefix import PrefixCache
from longreach_engine.scheduling.sequence import Sequence


class Ranking:
    def __init__(self, cache: PrefixCache, max_running: int) -> None:
        self._cache, self._max_running = cache, max_running

    def order(self, sequences: Iterable[Sequence], step: int) -> list[Sequence]:
        by_tenant: dict[str, list[Sequence]] = defaultdict(list)
        for sequence in sorted(sequences, key=attrgetter("priority_key")):
            by_tenant[sequence.tenant].append(sequence)
        if len(by_tenant) > 1:
            for own in by_tenant.values():
                self._update_shares(own, step)
        return list(heapq.merge(*by_tenant.values(), key=_between_tenants))

    def _update_shares(self, own: list[Sequence], step: int) -> None:
        counted: set[bytes] = set()  # the hashes of the full spans so far, since a shared one counts once
        pages, pool, layout = 0, self._cache.allocator.pages, self._cache.layout
        for slots, sequence in enumerate(own, 1):
            if pages <= pool:  # past this every share is just "too large"
                hashes = self._cache.index.hashes(sequence.page_table)
                shared = bisect_left(hashes, True, key=lambda span_hash: span_hash not in counted)
                counted.update(hashes[shared:])
                pages += (
                    layout.min_pages(sequence.length, self._cache.span_size) - shared * layout.pages_per_span
                )
            share = min(2.0 ** math.ceil(math.log2(max(slots / self._max_running, pages / pool))), 2)
            if share < sequence.share:
                sequence.share_since = step
            if not (sequence.is_running and share == 2 * sequence.share <= 1):
                sequence.share = share


def _between_tenants(sequence: Sequence) -> tuple[float, ...]:
    """Equal shares go by how long each has been that small, so that tenants with backlogs take turns."""
    key = sequence.priority_key
    return key.not_overdue, sequence.public_priority, sequence.share, sequence.share_since, key.arrival
