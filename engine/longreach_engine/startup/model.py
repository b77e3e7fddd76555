"""Loading one rank's shard of a model, and allocating its KV cache."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from longreach_engine.config import CheckpointInfo, EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import Backend, KVCapacity, MemoryBudget
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.layout import KVLayout, kv_layout
from longreach_engine.memory_path import AnyPath
from longreach_engine.messages import EngineInfo
from longreach_engine.model.act_order import ActOrderKernels
from longreach_engine.model.checkpoint.adapter import read_adapter
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.lora import AdaptedWeights, check_adapter_fits
from longreach_engine.model.checkpoint.source import open_checkpoint
from longreach_engine.model.checkpoint.weights import FileWeights
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.decoder import Decoder, load_decoder
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.weights import Weights
from longreach_engine.parallel.tensor_parallel import context_parallel_obstacle, shard_shape
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.positions.rules import choose_tiers
from longreach_engine.startup.backend import choose_backend
from longreach_engine.startup.cache import check_cache_dir, check_level_sizes, level_names
from longreach_engine.startup.capacity import report_capacity, size_kv_cache
from longreach_engine.startup.failures import as_startup_error
from longreach_engine.startup.weight_memory import kept_quantized, least_weight_bytes, weight_bytes
from longreach_engine.startup.weight_shapes import weight_shapes
from longreach_engine.system import host
from longreach_engine.system.process_groups import ParallelState

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    info: EngineInfo
    shape: ModelShape  # of this rank's shard
    layout: KVLayout
    backend: Backend
    decoder: Decoder[Any]  # on the backend's own type of activations
    runner: ModelRunner
    weights_digest: str  # with the config's corrections, if it has any


def load_model(
    config: EngineConfig,
    parallel: ParallelState,
    on_checkpoint: Callable[[CheckpointInfo], None] | None = None,
    self_check: bool = True,
) -> LoadedModel:
    """`on_checkpoint` is called once the engine's own checks have passed, before it fetches the weights."""
    source = open_checkpoint(config.model)
    # The disk cache is keyed by the weights, and ranks on other machines must prove that theirs are equal.
    hashed = bool(config.cache_dir) or parallel.local_ranks < config.ranks

    def open_weights(checkpoint: CheckpointInfo, base: ModelConfig) -> Weights:
        if on_checkpoint:
            on_checkpoint(checkpoint)
        return FileWeights(source.list_tensors(base), hashed, base.shape.tied)

    with as_startup_error():
        base = source.read_config(config.rope_base)
        return build_model(config, parallel, source.folder, open_weights, base, self_check=self_check)


def build_model(
    config: EngineConfig,
    parallel: ParallelState,
    folder: AnyPath,
    open_weights: Callable[[CheckpointInfo, ModelConfig], Weights],
    base: ModelConfig | None = None,
    make_backend: Callable[[EngineConfig, ModelShape, int], Backend] = choose_backend,
    self_check: bool = False,
) -> LoadedModel:
    """`open_weights` may start a long download, so all that can be checked is checked before it.

    `base` takes the place of the folder's config. `self_check` applies only to a GPU.
    """
    is_leader = parallel.batch_group.rank == 0
    base = base or read_model_config(folder, config.rope_base)
    adapter = read_adapter(config, base) if config.adapter else None
    model = adapter.adapt(base) if adapter else base
    if adapter:
        check_adapter_fits(adapter, weight_shapes(model))
    checkpoint = CheckpointInfo((adapter.folder, folder) if adapter else (folder,), model.shape.vocab_size)
    tiers = choose_tiers(config, model.rope_configs[0])
    limit = config.max_context or tiers.default_limit
    shape = _rank_shape(config, model.shape.within(limit))
    threads = config.threads or max(host.usable_cores() // parallel.local_ranks, 1)
    backend = make_backend(config, shape, threads)
    max_positions = max(
        limit, backend.max_step_tokens
    )  # the profiling run has a full step, whatever the limit
    rotary_embedding = RotaryEmbedding(model.rope_configs, tiers, shape.head_size, max_positions)

    dtype_size = getattr(torch, backend.dtype).itemsize
    layout = kv_layout(shape, dtype_size, config.kv_dtype == "int8")
    page_bytes = layout.page_bytes * config.ranks
    if is_leader:  # only the leader has the cache's lower levels
        check_level_sizes(config, backend.name, page_bytes)
        check_cache_dir(config)
    budget = backend.memory_budget()
    if backend.device == "cpu":
        budget = replace(budget, free=budget.free // parallel.local_ranks)

    def capacity_within(budget: MemoryBudget) -> KVCapacity:
        return size_kv_cache(config, shape, limit, dtype_size, budget)

    least = least_weight_bytes(shape, dtype_size, backend.weight_size, model.quantization)
    capacity_within(replace(budget, weights=least))  # raises if the model cannot fit
    if is_leader:
        _warn_of_unused_parts(config, folder, model)
    if self_check and backend.device == "cuda":
        # Imported late: it needs Triton, and builds its tiny models with this function.
        from longreach_engine.startup.self_check.fallback import choose_fast_paths

        fast_paths = choose_fast_paths(replace(config, threads=threads), folder, model, shape, parallel)
        backend = choose_backend(config, shape, threads, fast_paths)
    weights = open_weights(checkpoint, base)
    if adapter:
        weights = AdaptedWeights(weights, adapter, base.shape)
    quantized = kept_quantized(weights.quantized_sizes(), model, config.tensor_parallel)
    size = weight_bytes(shape, dtype_size, backend.weight_size, quantized, config.tensor_parallel)
    capacity_within(budget := replace(budget, weights=size))
    try:
        logger.info("Reading the weights, which take %s.", host.format_bytes(size))
        kernels: Any = ActOrderKernels(backend.kernels) if model.has_act_order else backend.kernels
        loader = WeightLoader(model, weights, kernels, parallel.tp_group, config.quantize)
        decoder = load_decoder(loader)
        ranks = parallel.batch_group
        frequencies = [rope.frequencies.round(9).tolist() for rope in model.rope_configs]
        ranks.require_same("models", [weights.digest(), model.shape, tiers, frequencies, backend.name])
        logger.info("Warming up the %s kernels. The first start compiles them.", backend.name)
        own = capacity_within(backend.profile_memory(decoder, rotary_embedding, budget))
        capacity = KVCapacity(ranks.minimum(own.pages), ranks.minimum(own.limit))
        runner = backend.build_runner(decoder, rotary_embedding, capacity)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory. Free some, or lower --kv-memory.") from None
    if is_leader:
        report_capacity(capacity, config, tiers.window, layout)

    info = EngineInfo(
        folder=folder,
        adapter_folder=adapter.folder if adapter else None,
        vocabulary=shape.vocab_size,
        eos_tokens=frozenset(token for token in model.eos_tokens if 0 <= token < shape.vocab_size),
        tiers=tiers,
        limit=capacity.limit,
        pages=capacity.pages,
        device=backend.device,
        dtype=backend.dtype,
        kernels=backend.name,
        kv_dtype="int8" if config.kv_dtype == "int8" else backend.dtype,
        page_bytes=page_bytes,
        page_size=config.page_size,
        levels=level_names(config),
        ranks=config.ranks,
        async_scheduling=backend.async_scheduling,
    )
    return LoadedModel(info, shape, layout, backend, decoder, runner, _digest(weights, model))


def _rank_shape(config: EngineConfig, shape: ModelShape) -> ModelShape:
    if config.context_parallel > 1:
        if obstacle := context_parallel_obstacle(shape):
            raise StartupError(
                f"--context-parallel cannot run a model with {obstacle}. Use --tensor-parallel."
            )
        shape = replace(shape, keeps_all_kv=True)
    return shard_shape(shape, config.tensor_parallel)


def _warn_of_unused_parts(config: EngineConfig, folder: AnyPath, model: ModelConfig) -> None:
    if model.ignored_keys:
        keys = ", ".join(model.ignored_keys)
        logger.warning("Ignoring these keys of config.json, as transformers does: %s.", keys)
    if not config.adapter and (folder / "adapter_config.json").exists():
        logger.warning(
            "%s also holds an adapter, which is not applied. Unless it is merged already, add --adapter %s.",
            config.model,
            config.model,
        )


def _digest(weights: Weights, model: ModelConfig) -> str:
    """Part of the disk cache's key, which has `config.json` as it is written and not as it is read.

    Earlier versions stored KV without the corrections, and that KV must not be hit.
    """
    return " ".join([weights.digest(), *(f"{name}={value}" for name, value in model.corrections)])
