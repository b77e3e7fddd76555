"""A page's parts on all the ranks, as one page for the cache's lower levels."""

import threading
from typing import NoReturn

import torch
from torch import Tensor

from longreach_engine.plan import PageMemory
from longreach_engine.ranks import Group

_COPY, _READ, _WRITE = range(3)


def _bytes(data: memoryview) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class SpreadPages:
    """On the leader. A page's bytes are those of each rank in turn."""

    def __init__(self, own: PageMemory, group: Group) -> None:
        self._own, self._group, self._lock = own, group, threading.Lock()
        self.size = own.size * group.size

    def copy(self, source: int, target: int) -> None:
        self._own.copy(source, target)
        self._order([_COPY, source, target], {}, self._receipts())

    def fence(self) -> None:
        """Ranks run no step ahead, but a copy may still be under way."""
        self._own.fence()

    def read(self, page: int) -> memoryview:
        parts = torch.empty(self._group.size, self._own.size, dtype=torch.uint8)
        parts[0] = _bytes(self._own.read(page))
        self._order([_READ, page, 0], {}, {rank: parts[rank] for rank in self._group.others})
        return parts.flatten().numpy().data

    def write(self, page: int, data: memoryview) -> None:
        parts = _bytes(data).view(self._group.size, -1)
        self._own.write(page, parts[0].numpy().data)
        self._order([_WRITE, page, 0], {rank: parts[rank] for rank in self._group.others}, self._receipts())

    def _receipts(self) -> dict[int, Tensor]:
        return {rank: torch.empty(1, dtype=torch.uint8) for rank in self._group.others}

    def _order(self, order: list[int], sends: dict[int, Tensor], receives: dict[int, Tensor]) -> None:
        with self._lock:
            self._group.exchange(dict.fromkeys(self._group.others, torch.tensor(order)), {})()
            self._group.exchange(sends, receives)()


def serve_pages(own: PageMemory, group: Group) -> NoReturn:
    """On every other rank, in a thread beside its steps."""
    order, data = torch.empty(3, dtype=torch.long), torch.empty(own.size, dtype=torch.uint8)
    while True:
        group.exchange({}, {0: order})()
        kind, page, target = order.tolist()
        reply = data[:1]
        if kind == _COPY:
            own.copy(page, target)
            own.fence()
        elif kind == _READ:
            reply = _bytes(own.read(page))
        else:
            group.exchange({}, {0: data})()
            own.write(page, data.numpy().data)
        group.exchange({0: reply}, {})()
