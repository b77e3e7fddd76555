"""Loading one rank's share of a model, and setting its KV memory aside."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from longreach_engine import host
from longreach_engine.caching import check_levels
from longreach_engine.config import EngineConfig, ModelShape
from longreach_engine.errors import StartupError
from longreach_engine.execution.backends import Backend, choose_backend
from longreach_engine.execution.capacity import Capacity, size_capacity
from longreach_engine.execution.runner import Runner
from longreach_engine.messages import EngineInfo
from longreach_engine.model.adapter import AdaptedWeights, read_adapter
from longreach_engine.model.assembly import load_decoder
from longreach_engine.model.decoder import Decoder
from longreach_engine.model.description import describe
from longreach_engine.model.files import fetch_description, fetch_weights
from longreach_engine.model.sharding import shard_shape
from longreach_engine.model.weights import FileWeights, Weights
from longreach_engine.positions.angles import Angles
from longreach_engine.positions.rules import choose_tiers
from longreach_engine.ranks import World


@dataclass(frozen=True)
class Model:
    info: EngineInfo
    shape: ModelShape  # of this rank's share
    backend: Backend
    decoder: Decoder[Any]
    runner: Runner
    digest: str  # of the weights


def load_model(config: EngineConfig, world: World) -> Model:
    folder = fetch_description(config.model)
    hashed = bool(config.cache_dir) or world.neighbours < config.ranks  # other machines have their own files
    return build_model(
        config, world, folder, lambda: FileWeights(fetch_weights(config.model, folder), hashed)
    )


def build_model(
    config: EngineConfig, world: World, folder: Path, open_weights: Callable[[], Weights]
) -> Model:
    model = base = describe(folder, config.rope_base)
    if adapter := config.adapter and read_adapter(config, base.shape.vocabulary):
        model = adapter.adapt(base)
    tiers = choose_tiers(config, model.rotaries[0])
    limit = config.max_context or tiers.default_limit
    shape = shard_shape(model.shape.within(limit), config.tensor_parallel)
    backend = choose_backend(config, shape, config.threads or max(host.usable_cores() // world.neighbours, 1))
    positions = max(limit, backend.step_tokens)  # a rehearsal runs the largest step, whatever the limit
    angles = Angles(model.rotaries, tiers, shape.head_size, positions)

    number_size, memory = getattr(torch, backend.dtype).itemsize, backend.memory()
    page_bytes = shape.page_bytes(number_size, config.kv_dtype == "int8") * config.ranks
    if world.steps.index == 0:  # the cache's levels are the leader's
        check_levels(config, backend.name, page_bytes)
    if backend.device == "cpu":
        memory = replace(memory, free=memory.free // world.neighbours)
    size = partial(size_capacity, config, shape, limit, number_size, backend.weight_size)
    size(memory)  # a model that cannot fit is refused before its weights are downloaded
    try:
        weights = AdaptedWeights(open_weights(), adapter, base.shape.tied) if adapter else open_weights()
        decoder = load_decoder(model, weights, backend.kernels, world.tensor, config.quantize)
        rotaries = [each.frequencies.round(9).tolist() for each in model.rotaries]
        world.steps.insist_on_same("models", [weights.digest(), model.shape, tiers, rotaries, backend.name])
        own = size(backend.measure(decoder, angles, memory))
        capacity = Capacity(world.least(own.pages), world.least(own.limit))
        runner = backend.runner(decoder, angles, capacity)
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory. Free some, or lower --kv-memory.") from None

    info = EngineInfo(
        folder=folder,
        vocabulary=shape.vocabulary,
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
        levels=("memory", *["host"] * bool(config.host_cache), *["disk"] * bool(config.cache_dir)),
        ranks=config.ranks,
        runs_ahead=backend.runs_ahead,
    )
    return Model(info, shape, backend, decoder, runner, weights.digest())
