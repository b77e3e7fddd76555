"""Loading one rank's shard of a model, and allocating its KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from longreach_engine.config import EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.execution.backend import Backend, KVCapacity, MemoryBudget
from longreach_engine.execution.runner import ModelRunner
from longreach_engine.messages import EngineInfo
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.download import (
    check_tokenizer_files,
    download_config_files,
    download_weights,
)
from longreach_engine.model.checkpoint.lora import AdaptedWeights, read_adapter
from longreach_engine.model.checkpoint.weights import FileWeights
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.decoder import Decoder, load_decoder
from longreach_engine.model.loader import WeightLoader
from longreach_engine.model.weights import Weights
from longreach_engine.parallel.tensor_parallel import shard_shape
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.positions.rules import choose_tiers
from longreach_engine.startup.backend import choose_backend
from longreach_engine.startup.cache import check_level_sizes, level_names
from longreach_engine.startup.capacity import size_kv_cache
from longreach_engine.system import host
from longreach_engine.system.process_groups import ParallelState


@dataclass(frozen=True)
class LoadedModel:
    info: EngineInfo
    shape: ModelShape  # of this rank's shard
    backend: Backend
    decoder: Decoder[Any]  # on the backend's own type of activations
    runner: ModelRunner
    weights_digest: str  # with the config's corrections, if it has any


def load_model(config: EngineConfig, parallel: ParallelState) -> LoadedModel:
    folder = download_config_files(config.model)
    # The disk cache is keyed by the weights, and ranks on other machines must prove that theirs are equal.
    hashed = bool(config.cache_dir) or parallel.local_ranks < config.ranks
    return build_model(
        config, parallel, folder, lambda: FileWeights(download_weights(config.model, folder), hashed)
    )


def build_model(
    config: EngineConfig, parallel: ParallelState, folder: Path, open_weights: Callable[[], Weights]
) -> LoadedModel:
    """`open_weights` may start a long download, so all that can be checked is checked before it."""
    base = read_model_config(folder, config.rope_base)
    if config.require_tokenizer and parallel.batch_group.rank == 0:  # the server runs beside the leader
        check_tokenizer_files(config.model, folder)
    adapter = read_adapter(config, base.shape.vocab_size) if config.adapter else None
    model = adapter.adapt(base) if adapter else base
    tiers = choose_tiers(config, model.rope_configs[0])
    limit = config.max_context or tiers.default_limit
    shape = shard_shape(model.shape.within(limit), config.tensor_parallel)
    threads = config.threads or max(host.usable_cores() // parallel.local_ranks, 1)
    backend = choose_backend(config, shape, threads)
    max_positions = max(
        limit, backend.max_step_tokens
    )  # the profiling run has a full step, whatever the limit
    rotary_embedding = RotaryEmbedding(model.rope_configs, tiers, shape.head_size, max_positions)

    dtype_size = getattr(torch, backend.dtype).itemsize
    page_bytes = shape.page_bytes(dtype_size, config.kv_dtype == "int8") * config.ranks
    if parallel.batch_group.rank == 0:  # only the leader has the cache's lower levels
        check_level_sizes(config, backend.name, page_bytes)
    budget = backend.memory_budget()
    if backend.device == "cpu":
        budget = replace(budget, free=budget.free // parallel.local_ranks)

    def capacity_within(budget: MemoryBudget) -> KVCapacity:
        return size_kv_cache(config, shape, limit, dtype_size, backend.weight_size, budget)

    capacity_within(budget)  # raises if the model cannot fit
    try:
        weights = AdaptedWeights(open_weights(), adapter, base.shape.tied) if adapter else open_weights()
        loader = WeightLoader(model, weights, backend.kernels, parallel.tp_group, config.quantize)
        decoder = load_decoder(loader)
        ranks = parallel.batch_group
        frequencies = [rope.frequencies.round(9).tolist() for rope in model.rope_configs]
        ranks.require_same("models", [weights.digest(), model.shape, tiers, frequencies, backend.name])
        own = capacity_within(backend.profile_memory(decoder, rotary_embedding, budget))
        capacity = KVCapacity(ranks.minimum(own.pages), ranks.minimum(own.limit))
        runner = backend.build_runner(decoder, rotary_embedding, capacity)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory. Free some, or lower --kv-memory.") from None

    info = EngineInfo(
        folder=folder,
        vocabulary=shape.vocab_size,
        eos_tokens=model.eos_tokens,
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
    return LoadedModel(info, shape, backend, decoder, runner, _digest(weights, model))


def _digest(weights: Weights, model: ModelConfig) -> str:
    """Part of the disk cache's key, which has `config.json` as it is written and not as it is read.

    Earlier versions stored KV without the corrections, and that KV must not be hit.
    """
    return " ".join([weights.digest(), *(f"{name}={value}" for name, value in model.corrections)])
