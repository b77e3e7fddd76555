"""Groups of ranks, and what they do together. Only tensors pass between ranks."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, distributed

from longreach_engine.errors import StartupError

Rows = TypeVar("Rows")


@dataclass(frozen=True)
class Group:
    index: int = 0  # of this rank
    size: int = 1
    handle: Any = None  # torch's process group

    @property
    def others(self) -> list[int]:
        return [(self.index - back) % self.size for back in range(1, self.size)]

    def share(self, count: int) -> slice:
        """This rank's part of `count` things. If they do not divide, the last part overlaps its neighbour."""
        each = -(-count // self.size)
        start = min(self.index * each, count - each)
        return slice(start, start + each)

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Callable[[], None]:
        """Start transfers with other ranks, and return what waits for them. Empty tensors are skipped."""
        transfers = [
            distributed.P2POp(operation, tensor, group=self.handle, group_peer=peer)
            for operation, tensors in ((distributed.irecv, receives), (distributed.isend, sends))
            for peer, tensor in tensors.items()
            if tensor.numel()
        ]
        works = distributed.batch_isend_irecv(transfers) if transfers else []

        def wait() -> None:
            for work in works:
                work.wait()
            transfers.clear()  # the tensors had to live until now

        return wait

    def gather(self, own: Tensor) -> list[Tensor]:
        """Every rank's tensor, on every rank."""
        theirs = {peer: torch.empty_like(own) for peer in self.others}
        self.exchange(dict.fromkeys(theirs, own), theirs)()
        return [theirs.get(index, own) for index in range(self.size)]

    def add_up(self, rows: Rows) -> Rows:
        """Sum a tensor or an array over the ranks, in place."""
        if self.size > 1 and (tensor := torch.as_tensor(rows)).numel():
            distributed.all_reduce(tensor, group=self.handle)
        return rows

    def insist_on_same(self, what: str, value: object) -> None:
        own = torch.tensor(list(hashlib.sha256(repr(value).encode()).digest()))
        if odd := [index for index, theirs in enumerate(self.gather(own)) if not theirs.equal(own)]:
            raise StartupError(
                f"Ranks {self.index} and {odd[0]} have different {what}; they must be the same."
            )


_NO_OTHERS = Group()


def as_rows(tensor: Tensor, like: Any) -> Any:
    """In a backend's own type for rows."""
    return tensor.numpy() if isinstance(like, np.ndarray) else tensor.to(like.dtype)


@dataclass(frozen=True)
class World:
    """Rank 0 leads: it alone has the scheduler, and samples."""

    steps: Group = _NO_OTHERS  # all ranks, on the host, for each step's batch
    pages: Group = _NO_OTHERS  # the same, for the cache's threads
    context: Group = _NO_OTHERS  # those that hold the other stripes of this rank's heads
    tensor: Group = _NO_OTHERS  # those that hold the other heads of this rank's stripe
    neighbours: int = 1  # ranks on this machine

    def least(self, count: int) -> int:
        return min(map(int, self.steps.gather(torch.tensor([count]))))


ALONE = World()
