"""The GPU backend's start-up: memory profiling, kernel warm-up, autotuning and CUDA graph capture."""

import gc
from array import array
from dataclasses import replace

import torch
from torch import Tensor

from longreach_engine.config import EngineConfig, ModelShape, pages_for
from longreach_engine.execution.backend import KVCapacity, MemoryBudget
from longreach_engine.execution.cuda_graphs import StepGraphs
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS, FastPaths
from longreach_engine.execution.gpu_runner import GPURunner
from longreach_engine.kernels.gpu.autotune import fastest_library
from longreach_engine.kernels.gpu.backend import GPUKVCache, TritonKernels
from longreach_engine.kernels.gpu.kv_cache import TritonKVCache
from longreach_engine.kernels.gpu.library_attention import (
    MAX_DEQUANTIZED_PAGES,
    AttentionLibrary,
    attention_ops,
)
from longreach_engine.kernels.gpu.skinny_gemm import ROW_TILES
from longreach_engine.messages import MAX_LOGPROBS, Sampling
from longreach_engine.model.decoder import Decoder
from longreach_engine.plan import MAX_SCORED_ROWS, Chunk, LogitsEdits, SamplingMetadata, Scoring
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.system import host

_MARGIN_BYTES = 1 << 30  # for the driver, the libraries and fragmentation
_DEFAULT_STEP_TOKENS = 4096
_AUTOTUNE_TOKENS = 2048


class GPUBackend:
    name = "triton"

    def __init__(
        self,
        config: EngineConfig,
        shape: ModelShape,
        device: str,
        dtype: str,
        fast_paths: FastPaths = ALL_FAST_PATHS,
    ) -> None:
        torch_dtype = getattr(torch, dtype)
        self.device, self.dtype, self.alignment = device, dtype, 1
        self.weight_size = config.weight_size(torch_dtype.itemsize)
        self.max_step_tokens = config.max_step_tokens or max(_DEFAULT_STEP_TOKENS, 2 * config.page_size)
        self.fast_paths = fast_paths
        self._shape, self._max_running = shape, config.max_running
        self._on_gpu, self._sharded_kv = device == "cuda", config.context_parallel > 1
        # Under context parallelism, the sizes of a step's transfers depend on its batch.
        ranks_allow_graphs = config.ranks == 1 or (fast_paths.tensor_parallel_graphs and not self._sharded_kv)
        self._uses_graphs = fast_paths.graphs and ranks_allow_graphs
        # Async scheduling keeps sampled tokens on the device, where followers could not get them.
        self.async_scheduling = fast_paths.async_scheduling and self._uses_graphs and config.ranks == 1
        self.kernels = TritonKernels(
            shape,
            torch_dtype,
            torch.device(device),
            max_batch_tokens=self.max_step_tokens + config.max_running,
            quantized_kv=config.kv_dtype == "int8",
            skinny_gemm=fast_paths.skinny_gemm,
            native_8bit=fast_paths.native_8bit,
            dependent_launch=fast_paths.dependent_launch,
        )

    def memory_budget(self) -> MemoryBudget:
        if not self._on_gpu:
            return MemoryBudget.of_host(host.free_memory())
        free, _ = torch.cuda.mem_get_info()
        return MemoryBudget(free, reserved=_MARGIN_BYTES, kv_fraction=1)

    def profile_memory(
        self, decoder: Decoder[Tensor], rotary_embedding: RotaryEmbedding, estimate: MemoryBudget
    ) -> MemoryBudget:
        if not self._on_gpu:
            return estimate
        torch.cuda.empty_cache()
        reserved_before = torch.cuda.memory_reserved()
        runner = self.profile_run(decoder, rotary_embedding)
        kv_bytes = runner.kv_cache.pages.size * pages_for(self.max_step_tokens)
        # torch's allocator frees nothing until it is told to, so what it holds now is the peak.
        peak = torch.cuda.memory_reserved() - reserved_before - kv_bytes
        peak += self._dequantized_run_bytes(runner.kv_cache)
        del runner
        gc.collect()
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info()
        return replace(estimate, free=free + estimate.weights, reserved=peak + _MARGIN_BYTES)

    @torch.inference_mode()
    def profile_run(self, decoder: Decoder[Tensor], rotary_embedding: RotaryEmbedding) -> GPURunner:
        """Capture graphs and run the largest steps, on a small KV cache. This compiles every kernel."""
        pages = pages_for(self.max_step_tokens)
        kv_cache = self._allocate_kv_cache(pages, rotary_embedding)
        runner = self._new_runner(decoder, kv_cache, rotary_embedding, pages, padding_page=0)

        decodes = [self._worst_case_chunk(request_id, 1) for request_id in range(1, self._max_running)]
        runner.run([self._worst_case_chunk(0, self.max_step_tokens), *decodes])
        scored_tokens = min(MAX_SCORED_ROWS, self.max_step_tokens)
        scoring = Scoring(array("i", [0] * scored_tokens), MAX_LOGPROBS)
        runner.run([replace(self._worst_case_chunk(0, scored_tokens), scoring=scoring), *decodes])
        for rows in (1, *ROW_TILES):  # each variant of the skinny GEMMs
            count = min(rows, self.max_step_tokens + self._max_running)
            runner.run([self._worst_case_chunk(request_id, 1) for request_id in range(count)])
        return runner

    @torch.inference_mode()
    def build_runner(
        self, decoder: Decoder[Tensor], rotary_embedding: RotaryEmbedding, capacity: KVCapacity
    ) -> GPURunner:
        padding_page = capacity.pages  # one more than the scheduler knows of
        kv_cache = self._allocate_kv_cache(capacity.pages + 1, rotary_embedding)
        if isinstance(kv_cache, TritonKVCache):
            self._choose_library(kv_cache, capacity.limit)
        return self._new_runner(decoder, kv_cache, rotary_embedding, pages_for(capacity.limit), padding_page)

    def _choose_library(self, kv_cache: TritonKVCache, limit: int) -> None:
        query_len = min(self.max_step_tokens, _AUTOTUNE_TOKENS)
        kv_cache.library = library = fastest_library(
            kv_cache, self.usable_libraries(kv_cache), query_len, limit
        )
        if library:
            self.name, self.alignment = f"triton and {library.name}", library.min_query_size

    def _allocate_kv_cache(self, pages: int, rotary_embedding: RotaryEmbedding) -> GPUKVCache:
        kv_cache = self.kernels.allocate_kv_cache(pages, rotary_embedding.grouping)
        for group in kv_cache.groups:
            group.shares_prefix_reads &= self.fast_paths.cascade_attention and not self._sharded_kv
        kv_cache.pages.host_buffers.pinned &= self.fast_paths.pinned_pages
        return kv_cache

    def usable_libraries(self, kv_cache: TritonKVCache) -> list[AttentionLibrary]:
        if not (self.fast_paths.attention_libraries and self._on_gpu):
            return []
        if not kv_cache.is_full_attention or self._sharded_kv:
            return []
        libraries = [AttentionLibrary(name, op) for name, op in attention_ops(kv_cache.device).items()]
        if kv_cache.pages.scales is None:
            return libraries
        return [replace(library, max_run_pages=MAX_DEQUANTIZED_PAGES) for library in libraries]

    def _dequantized_run_bytes(self, kv_cache: GPUKVCache) -> int:
        """The largest copy of int8 KV that a library is given. The profiling run is too short to make one."""
        if not (isinstance(kv_cache, TritonKVCache) and self.usable_libraries(kv_cache)):
            return 0
        if kv_cache.pages.scales is None:
            return 0
        return MAX_DEQUANTIZED_PAGES * sum(each.nbytes for each in kv_cache.first_pages(1))

    def _worst_case_chunk(self, request_id: int, tokens: int) -> Chunk:
        """A sequence's first chunk, with the sampling parameters that take the most memory."""
        params = Sampling(top_k=self._shape.vocab_size - 1, top_p=0.5, logprobs=MAX_LOGPROBS)
        repetition_penalty = LogitsEdits(array("i", [0]), array("i"), array("f"), None)
        return Chunk(
            request_id,
            array("i", [0] * tokens),
            start=0,
            tier=1,
            pages=array("i", range(pages_for(tokens))),
            sampling=SamplingMetadata(params, seed=0, logits_edits=repetition_penalty),
        )

    def _new_runner(
        self,
        decoder: Decoder[Tensor],
        kv_cache: GPUKVCache,
        rotary_embedding: RotaryEmbedding,
        max_sequence_pages: int,
        padding_page: int,
    ) -> GPURunner:
        graphs = None
        if self._uses_graphs:
            graphs = StepGraphs(
                decoder,
                kv_cache,
                rotary_embedding,
                self._max_running,
                self.max_step_tokens if self.fast_paths.mixed_graphs else 0,
                max_sequence_pages,
                padding_page,
            )
        return GPURunner(decoder, kv_cache, rotary_embedding, graphs)
