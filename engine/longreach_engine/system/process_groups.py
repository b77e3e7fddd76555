"""torch.distributed process groups, and the collectives that the engine uses. Ranks exchange only tensors."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from longreach_engine.errors import StartupError


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0  # this process's, within the group
    size: int = 1
    handle: Any = None  # torch's process group

    @property
    def peers(self) -> list[int]:
        """The other ranks in ring order, from the previous one back round to the next."""
        return [(self.rank - distance) % self.size for distance in range(1, self.size)]

    def shard(self, count: int) -> slice:
        """This rank's slice of `count` items. All are equally long, so the last two may overlap."""
        length = -(-count // self.size)
        start = min(self.rank * length, count - length)
        return slice(start, start + length)

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start point-to-point transfers, by peer, and return a function that waits for them."""
        transfers = [
            distributed.P2POp(operation, tensor, group=self.handle, group_peer=peer)
            for operation, tensors in ((distributed.irecv, receives), (distributed.isend, sends))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        requests = distributed.batch_isend_irecv(transfers) if transfers else []

        def wait() -> None:
            for request in requests:
                request.wait()
            transfers.clear()  # this reference kept the tensors alive until now

        return wait

    def send(self, tensors: Mapping[int, Tensor]) -> None:
        self.send_recv(tensors, {})()

    def receive(self, tensors: Mapping[int, Tensor]) -> None:
        self.send_recv({}, tensors)()

    def all_gather(self, own: Tensor) -> list[Tensor]:
        theirs = {peer: torch.empty_like(own) for peer in self.peers}
        self.send_recv(dict.fromkeys(theirs, own), theirs)()
        return [theirs.get(rank, own) for rank in range(self.size)]

    def all_reduce[Array](self, values: Array) -> Array:
        """Sum over the ranks, in place."""
        if self.size > 1 and (tensor := torch.as_tensor(values)).numel():
            distributed.all_reduce(tensor, group=self.handle)
        return values

    def minimum(self, count: int) -> int:
        return min(map(int, self.all_gather(torch.tensor([count]))))

    def require_same(self, what: str, value: object) -> None:
        own = torch.tensor(list(hashlib.sha256(repr(value).encode()).digest()))
        for rank, theirs in enumerate(self.all_gather(own)):
            if not theirs.equal(own):
                raise StartupError(
                    f"Ranks {self.rank} and {rank} have different {what}; they must be the same."
                )


_ONE_RANK = ProcessGroup()


@dataclass(frozen=True)
class ParallelState:
    """Rank 0 is the leader: it alone schedules and samples. The others are followers."""

    batch_group: ProcessGroup = _ONE_RANK  # all ranks, on the host: carries each step's batch
    page_group: ProcessGroup = _ONE_RANK  # all ranks, on the host: carries pages for the cache's threads
    cp_group: ProcessGroup = _ONE_RANK  # context parallel: the same heads, and the other KV shards
    tp_group: ProcessGroup = _ONE_RANK  # tensor parallel: the same KV shard, and the other heads
    local_ranks: int = 1  # on this machine


SINGLE_RANK = ParallelState()
