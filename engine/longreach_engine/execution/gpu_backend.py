"""Setting a GPU up to serve: measuring a step's memory, and compiling, planning and capturing."""

import gc
from array import array
from dataclasses import replace

import torch
from torch import Tensor

from longreach_engine.config import EngineConfig, ModelShape, pages_for
from longreach_engine.execution.backend import KVCapacity, MemoryBudget
from longreach_engine.execution.cuda_graphs import DecodeGraphs
from longreach_engine.execution.gpu_runner import GPURunner
from longreach_engine.kernels.gpu.autotune import fastest_library
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.library import Library, operations
from longreach_engine.messages import MAX_LOGPROBS, Sampling
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import MAX_SCORED_ROWS, Chunk, LogitsEdits, Plan, SamplingMetadata, Scoring
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.system import host

_MARGIN = 1 << 30  # bytes for what the driver and libraries hold, and fragmentation


class GPUBackend:
    name = "triton"

    def __init__(self, config: EngineConfig, shape: ModelShape, device: str, dtype: str) -> None:
        self.device, self.dtype = device, dtype
        self.max_step_tokens, self.alignment = config.max_step_tokens or max(4096, 2 * config.page_size), 1
        self._shape, self._running, self._on_gpu = shape, config.max_running, device == "cuda"
        self.async_scheduling, self._striped = config.ranks == 1, config.context_parallel > 1
        self.weight_size = config.weight_size(getattr(torch, dtype).itemsize)
        rows = self.max_step_tokens + self._running
        self.kernels = TritonKernels(
            shape, getattr(torch, dtype), torch.device(device), rows, config.kv_dtype == "int8"
        )

    def memory_budget(self) -> MemoryBudget:
        if not self._on_gpu:
            return MemoryBudget.of_host(host.free_memory())
        return MemoryBudget(free=torch.cuda.mem_get_info()[0], reserved=_MARGIN, kv_fraction=1)

    def profile_memory(
        self, decoder: Decoder[Tensor], rotary_embedding: RotaryEmbedding, memory: MemoryBudget
    ) -> MemoryBudget:
        if not self._on_gpu:
            return memory
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        rehearsal = self.rehearse(decoder, rotary_embedding)
        # torch gives nothing back until it is told to, so what it holds now is the peak.
        peak = (
            torch.cuda.memory_reserved()
            - before
            - rehearsal.kv_cache.pages.size * pages_for(self.max_step_tokens)
        )
        del rehearsal
        gc.collect()
        torch.cuda.empty_cache()
        weights = self._shape.weight_bytes(getattr(torch, self.dtype).itemsize, self.weight_size)
        return MemoryBudget(
            free=torch.cuda.mem_get_info()[0] + weights, reserved=peak + _MARGIN, kv_fraction=1
        )

    @torch.inference_mode()
    def rehearse(self, decoder: Decoder[Tensor], rotary_embedding: RotaryEmbedding) -> GPURunner:
        """On a small KV memory, capture graphs and run the largest step. Every kernel compiles."""
        greediest = Sampling(top_k=self._shape.vocab_size - 1, top_p=0.5, logprobs=MAX_LOGPROBS)

        logits_edits = LogitsEdits(array("i", [0]), array("i"), array("f"), None)

        def plan(*counts: int) -> Plan:
            tables = (array("i", range(pages_for(count))) for count in counts)
            return [
                Chunk(
                    index, array("i", [0] * count), 0, 1, table, SamplingMetadata(greediest, 0, logits_edits)
                )
                for index, (count, table) in enumerate(zip(counts, tables, strict=True))
            ]

        pages = pages_for(self.max_step_tokens)
        memory = self.kernels.allocate_kv_cache(pages, rotary_embedding.grouping)
        runner = self._runner(decoder, memory, rotary_embedding, pages, 0)
        largest = plan(self.max_step_tokens, *[1] * (self._running - 1))
        runner.run(largest)
        rows = min(MAX_SCORED_ROWS, self.max_step_tokens)
        scored = replace(plan(rows)[0], scoring=Scoring(array("i", [0] * rows), MAX_LOGPROBS))
        runner.run([scored, *largest[1:]])
        runner.run(plan(1))
        return runner

    @torch.inference_mode()
    def build_runner(
        self, decoder: Decoder[Tensor], rotary_embedding: RotaryEmbedding, capacity: KVCapacity
    ) -> GPURunner:
        memory = self.kernels.allocate_kv_cache(capacity.pages + 1, rotary_embedding.grouping)
        memory.shares_prefix_reads &= not self._striped
        offered = (
            operations(memory.device)
            if self._on_gpu and memory.sees_plain_past and memory.pages.scales is None and not self._striped
            else {}
        )
        candidates = [Library(name, operation) for name, operation in offered.items()]
        memory.library = fastest_library(memory, candidates, min(self.max_step_tokens, 2048), capacity.limit)
        if memory.library:
            self.name, self.alignment = f"triton and {memory.library.name}", memory.library.query_sizes[-1]
        return self._runner(decoder, memory, rotary_embedding, pages_for(capacity.limit), capacity.pages)

    def _runner(
        self,
        decoder: Decoder[Tensor],
        memory: TritonKVCache,
        rotary_embedding: RotaryEmbedding,
        most_pages: int,
        spare_page: int,
    ) -> GPURunner:
        """A graph cannot hold the host's part in a step on several ranks."""
        graphs = (
            DecodeGraphs(decoder, memory, rotary_embedding, self._running, most_pages, spare_page)
            if self.async_scheduling
            else None
        )
        return GPURunner(decoder, memory, rotary_embedding, graphs)
