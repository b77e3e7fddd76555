"""Keeping the open connections within the limit on open files."""

import asyncio
import resource
import time
from collections import OrderedDict
from contextlib import suppress
from typing import Protocol

GRACE_SECONDS = 0.25  # for which a connection may be idle before a new one can take its place
_OTHER_FILES = 64  # kept for the process's own use
_SPARE_CONNECTIONS = 8192  # beyond --max-queue, if the limit on open files allows


def claim_open_files(max_queue: int) -> int:
    """Raise the soft limit on open files as far as is useful. Returns how many connections then fit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    files = min(hard, max_queue + max(2 * max_queue, _SPARE_CONNECTIONS) + _OTHER_FILES)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, files), hard))
    return max(2, files - _OTHER_FILES)


def queue_that_fits(max_connections: int, keys: int) -> int:
    """The queue must fill before the connections do, or nothing could be told 429 and probes would hang."""
    overshoot = 2 if keys > 1 else 1  # each key still gets its share of a full queue
    return max(1, max_connections * 7 // 8 // overshoot)


class Evictable(Protocol):
    def evict(self) -> None: ...


class ConnectionSlots:
    """Counts the open connections. One is idle while the server waits for its client to send or to read."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._open: set[Evictable] = set()
        self._idle_since: OrderedDict[Evictable, float] = OrderedDict()  # oldest first
        self._freed = asyncio.Event()

    def opened(self, connection: Evictable) -> None:
        self._open.add(connection)
        self.mark_idle(connection)

    def closed(self, connection: Evictable) -> None:
        self._open.discard(connection)
        self._idle_since.pop(connection, None)
        self._freed.set()

    def mark_idle(self, connection: Evictable) -> None:
        """A connection that is idle already keeps its age."""
        if connection in self._open:
            self._idle_since.setdefault(connection, time.monotonic())

    def mark_active(self, connection: Evictable) -> None:
        self._idle_since.pop(connection, None)

    async def make_room(self) -> None:
        """Return once another connection fits. If need be, evict the one that has been idle for longest."""
        while len(self._open) >= self.limit:
            wait = GRACE_SECONDS
            if self._idle_since:
                oldest, since = next(iter(self._idle_since.items()))
                wait -= time.monotonic() - since
                if wait <= 0:
                    del self._idle_since[oldest]
                    oldest.evict()
                    await asyncio.sleep(0)  # a transport closes in the loop's next round
                    continue
            self._freed.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(wait):
                    await self._freed.wait()
