"""Sharing what is scarce among API keys. A tenant is a key's digest, or "" on a server without keys."""

import asyncio
import threading
from collections import Counter, deque


class Quota:
    """A capacity that any tenant may fill, and of which each can still get an equal share.

    What was granted is never taken back, so the total may pass the capacity. It stays under twice that,
    unless there are more tenants than units.
    """

    def __init__(self, capacity: int, tenants: int) -> None:
        self.capacity, self._share = capacity, max(1, capacity // max(1, tenants))
        self._held: Counter[str] = Counter()
        self._total = 0
        self._lock = threading.Lock()

    def take(self, tenant: str, amount: int) -> bool:
        with self._lock:
            if self._total + amount > self.capacity and self._held[tenant] + amount > self._share:
                return False
            self._held[tenant] += amount
            self._total += amount
            return True

    def give_back(self, tenant: str, amount: int) -> None:
        with self._lock:
            self._held[tenant] -= amount
            self._total -= amount


class Slots:
    """A semaphore at which tenants take turns. No tenant gets every slot, so another finds one free."""

    def __init__(self, per_tenant: int) -> None:
        self.count, self._per_tenant = per_tenant + 1, per_tenant
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[asyncio.Future[None]]] = {}  # in the order of the tenants' turns

    def request(self, tenant: str) -> "asyncio.Future[None]":
        """The future is done once the slot is held. Pass it to `release`, whether done or not."""
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(turn)
        self._grant()
        return turn

    def release(self, tenant: str, turn: "asyncio.Future[None]") -> None:
        if turn.done():
            self._held[tenant] -= 1
            self._grant()
        else:
            self._waiting[tenant].remove(turn)
            if not self._waiting[tenant]:
                del self._waiting[tenant]

    def _grant(self) -> None:
        eligible = [tenant for tenant in self._waiting if self._held[tenant] < self._per_tenant]
        if eligible and self._held.total() < self.count:
            tenant = min(eligible, key=self._held.__getitem__)
            turns = self._waiting.pop(tenant)
            turns.popleft().set_result(None)
            self._held[tenant] += 1
            if turns:
                self._waiting[tenant] = turns
