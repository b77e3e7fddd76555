"""Setting a GPU up to serve: measuring a step's memory, and compiling, planning and capturing."""

import gc
from array import array
from dataclasses import replace

import torch
from torch import Tensor

from longreach_engine import host
from longreach_engine.config import EngineConfig, ModelShape, pages_for
from longreach_engine.execution.capacity import Capacity, Memory
from longreach_engine.execution.device_runner import DeviceRunner
from longreach_engine.execution.graphs import DecodeGraphs
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.contest import fastest_library
from longreach_engine.kernels.gpu.library import Library, operations
from longreach_engine.kernels.gpu.memory import DeviceMemory
from longreach_engine.messages import MAX_LOGPROBS, Sampling
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import MAX_SCORED_ROWS, Chunk, Draw, Plan, Scoring, Shaping
from longreach_engine.positions.angles import Angles

_MARGIN = 1 << 30  # bytes for what the driver and libraries hold, and fragmentation


class DeviceBackend:
    name = "triton"

    def __init__(self, config: EngineConfig, shape: ModelShape, device: str, dtype: str) -> None:
        self.device, self.dtype = device, dtype
        self.step_tokens, self.granule = config.max_step_tokens or max(4096, 2 * config.page_size), 1
        self._shape, self._running, self._on_gpu = shape, config.max_running, device == "cuda"
        self.runs_ahead, self._striped = config.ranks == 1, config.context_parallel > 1
        self.weight_size = config.weight_size(getattr(torch, dtype).itemsize)
        rows = self.step_tokens + self._running
        self.kernels = TritonKernels(
            shape, getattr(torch, dtype), torch.device(device), rows, config.kv_dtype == "int8"
        )

    def memory(self) -> Memory:
        if not self._on_gpu:
            return Memory.of_host(host.free_memory())
        return Memory(free=torch.cuda.mem_get_info()[0], working=_MARGIN, share=1)

    def measure(self, decoder: Decoder[Tensor], angles: Angles, memory: Memory) -> Memory:
        if not self._on_gpu:
            return memory
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        rehearsal = self.rehearse(decoder, angles)
        # torch gives nothing back until it is told to, so what it holds now is the peak.
        peak = (
            torch.cuda.memory_reserved() - before - rehearsal.memory.pages.size * pages_for(self.step_tokens)
        )
        del rehearsal
        gc.collect()
        torch.cuda.empty_cache()
        weights = self._shape.weight_bytes(getattr(torch, self.dtype).itemsize, self.weight_size)
        return Memory(free=torch.cuda.mem_get_info()[0] + weights, working=peak + _MARGIN, share=1)

    @torch.inference_mode()
    def rehearse(self, decoder: Decoder[Tensor], angles: Angles) -> DeviceRunner:
        """On a small KV memory, capture graphs and run the largest step. Every kernel compiles."""
        greediest = Sampling(top_k=self._shape.vocabulary - 1, top_p=0.5, logprobs=MAX_LOGPROBS)

        shaping = Shaping(array("i", [0]), array("i"), array("f"), None)

        def plan(*counts: int) -> Plan:
            tables = (array("i", range(pages_for(count))) for count in counts)
            return [
                Chunk(index, array("i", [0] * count), 0, 1, table, Draw(greediest, 0, shaping))
                for index, (count, table) in enumerate(zip(counts, tables, strict=True))
            ]

        pages = pages_for(self.step_tokens)
        memory = self.kernels.kv_memory(pages, angles.grouping)
        runner = self._runner(decoder, memory, angles, pages, 0)
        largest = plan(self.step_tokens, *[1] * (self._running - 1))
        runner.run(largest)
        rows = min(MAX_SCORED_ROWS, self.step_tokens)
        scored = replace(plan(rows)[0], scoring=Scoring(array("i", [0] * rows), MAX_LOGPROBS))
        runner.run([scored, *largest[1:]])
        runner.run(plan(1))
        return runner

    @torch.inference_mode()
    def runner(self, decoder: Decoder[Tensor], angles: Angles, capacity: Capacity) -> DeviceRunner:
        memory = self.kernels.kv_memory(capacity.pages + 1, angles.grouping)
        memory.shares_reads &= not self._striped
        offered = (
            operations(memory.device)
            if self._on_gpu and memory.sees_plain_past and memory.pages.scales is None and not self._striped
            else {}
        )
        candidates = [Library(name, operation) for name, operation in offered.items()]
        memory.library = fastest_library(memory, candidates, min(self.step_tokens, 2048), capacity.limit)
        if memory.library:
            self.name, self.granule = f"triton and {memory.library.name}", memory.library.query_sizes[-1]
        return self._runner(decoder, memory, angles, pages_for(capacity.limit), capacity.pages)

    def _runner(
        self, decoder: Decoder[Tensor], memory: DeviceMemory, angles: Angles, most_pages: int, spare_page: int
    ) -> DeviceRunner:
        """A graph cannot hold the host's part in a step on several ranks."""
        graphs = (
            DecodeGraphs(decoder, memory, angles, self._running, most_pages, spare_page)
            if self.runs_ahead
            else None
        )
        return DeviceRunner(decoder, memory, angles, graphs)
