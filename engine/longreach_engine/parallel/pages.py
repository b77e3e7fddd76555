"""Each rank holds a shard of every page. This presents those shards to the leader's cache as one page."""

import threading
from typing import NoReturn

import torch
from torch import Tensor

from longreach_engine.plan import PageStorage
from longreach_engine.system.process_groups import ProcessGroup

_COPY, _READ, _WRITE = range(3)  # a command is one of these, a page, and for a copy the target page


def _as_tensor(data: memoryview) -> Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


class DistributedPages:
    """The leader's `PageStorage`. A page's bytes are those of each rank's shard in turn."""

    def __init__(self, own: PageStorage, group: ProcessGroup) -> None:
        self._own, self._group, self._lock = own, group, threading.Lock()
        self.size = own.size * group.size

    def copy(self, source: int, target: int) -> None:
        self._own.copy(source, target)
        self._call_followers([_COPY, source, target], {}, self._acknowledgements())

    def fence(self) -> None:
        """Followers queue no step ahead and fence their own copies, so only the leader has to."""
        self._own.fence()

    def read(self, page: int) -> memoryview:
        shards = torch.empty(self._group.size, self._own.size, dtype=torch.uint8)
        shards[0] = _as_tensor(self._own.read(page))
        self._call_followers([_READ, page, 0], {}, {rank: shards[rank] for rank in self._group.peers})
        return shards.flatten().numpy().data

    def write(self, page: int, data: memoryview) -> None:
        shards = _as_tensor(data).view(self._group.size, -1)
        self._own.write(page, shards[0].numpy().data)
        sends = {rank: shards[rank] for rank in self._group.peers}
        self._call_followers([_WRITE, page, 0], sends, self._acknowledgements())

    def _acknowledgements(self) -> dict[int, Tensor]:
        return {rank: torch.empty(1, dtype=torch.uint8) for rank in self._group.peers}

    def _call_followers(
        self, command: list[int], sends: dict[int, Tensor], replies: dict[int, Tensor]
    ) -> None:
        with self._lock:
            self._group.send(dict.fromkeys(self._group.peers, torch.tensor(command)))
            self._group.send_recv(sends, replies)()


def serve_pages(own: PageStorage, group: ProcessGroup) -> NoReturn:
    """Run the leader's page commands. Each follower does this on a thread beside its steps."""
    command, data = torch.empty(3, dtype=torch.long), torch.empty(own.size, dtype=torch.uint8)
    while True:
        group.receive({0: command})
        operation, page, target = command.tolist()
        reply = data[:1]  # any one byte is an acknowledgement
        if operation == _COPY:
            own.copy(page, target)
            own.fence()
        elif operation == _READ:
            reply = _as_tensor(own.read(page))
        else:
            group.receive({0: data})
            own.write(page, data.numpy().data)
        group.send({0: reply})
