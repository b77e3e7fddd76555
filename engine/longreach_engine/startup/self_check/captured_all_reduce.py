"""Whether NCCL works inside a CUDA graph. The tiny model runs on one rank, and so cannot show that."""

import torch

from longreach_engine.errors import StartupError
from longreach_engine.system.process_groups import ProcessGroup

_VALUES = 4096


class CapturedAllReduce:
    def __init__(self, group: ProcessGroup) -> None:
        self._group, self._graph = group, torch.cuda.CUDAGraph()
        self._values = torch.zeros(_VALUES, device="cuda")

    def capture(self) -> None:
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._group.all_reduce(self._values)

    def check_replay(self) -> None:
        """Every rank of the group must call this."""
        self._values.fill_(self._group.rank + 1)
        self._graph.replay()
        expected = sum(range(1, self._group.size + 1))
        if wrong := [value for value in self._values.tolist() if value != expected]:
            raise StartupError(f"An all-reduce in a CUDA graph gave {wrong[0]:g}, and not {expected}.")
