"""Random models for `gpu.py`, and an engine that runs them in this process."""

import random
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from longreach_engine import EngineConfig, Output, Sampling
from longreach_engine.config import pages_for
from longreach_engine.execution.runner import build_batch
from longreach_engine.messages import Request
from longreach_engine.model.weights import Weights
from longreach_engine.plan import Chunk
from longreach_engine.startup.core import build_core
from longreach_engine.startup.model import build_model
from longreach_engine.system.process_groups import SINGLE_RANK

TOY = "--toy" in sys.argv
DEVICE, DTYPE = ("cpu", "float16") if TOY else ("cuda", "bfloat16")
K = 1 if TOY else 1024  # tokens in a "K"
STEPS = 4 if TOY else 128  # decode steps in a measurement
ROPE_THETA = 5e5
SIZE_NAMES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SHAPE = dict(zip(SIZE_NAMES, (64, 64, 2, 1, 300) if TOY else (4096, 14336, 32, 8, 128256), strict=True))
TOY_HYBRID_SHAPE = {"hidden_size": 64, "vocab_size": 300, "num_experts": 8, "moe_intermediate_size": 32}
TOY_HYBRID_SHAPE |= {"num_attention_heads": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
HYBRID_SHAPE = TOY_HYBRID_SHAPE | {"shared_expert_intermediate_size": 32} if TOY else {}
LAYERS = 2 if TOY else 32
ON_DEVICE = {"device": DEVICE, "dtype": DTYPE, "kernels": "triton"}


@dataclass
class InMemoryWeights(Weights):
    """Gives up each tensor as it is taken, so that the GPU never holds two whole copies of the model."""

    tensors: dict[str, torch.Tensor]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.pop(name).view(shape)

    def check_all_taken(self) -> None:
        assert not self.tensors

    def digest(self) -> str:
        return "random"


class Run(NamedTuple):
    replies: list[list[Output]]
    ttft: float  # seconds until the first token of any reply
    seconds: float  # and until the last

    @property
    def decode_speed(self) -> float:
        """Tokens a second after the first, for a single request."""
        return (len(self.replies[0]) - 1) / (self.seconds - self.ttft)


class Engine:
    """An engine's core, stepped in this process. It takes the weights out of `tensors`."""

    def __init__(self, config: PreTrainedConfig, tensors: dict[str, torch.Tensor], **settings: Any) -> None:
        weights = InMemoryWeights(tensors)
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            engine_config = EngineConfig(folder, **ON_DEVICE, **settings)
            self.core = build_core(
                engine_config, build_model(engine_config, SINGLE_RANK, Path(folder), lambda *_: weights)
            )
        self._ids = count()

    def run(
        self, prompts: list[list[int]], tokens: int, penalize_first: bool = False, **sampling: int
    ) -> Run:
        started, ttft, scheduler = time.perf_counter(), 0.0, self.core.scheduler
        replies: dict[int, list[Output]] = {next(self._ids): [] for _ in prompts}
        for index, (request, prompt) in enumerate(zip(replies, prompts, strict=True)):
            penalty = 1.2 if penalize_first and index == 0 else 1
            params = Sampling(tokens, seed=request, ignore_eos=True, repetition_penalty=penalty, **sampling)
            scheduler.add(Request(request, array("i", prompt), params))
        try:
            while not scheduler.idle:
                report = self.core.step()
                if report.failures:
                    raise report.failures[0].error
                for output in report.outputs:
                    ttft = ttft or time.perf_counter() - started
                    replies[output.request_id].append(output)
        finally:
            for request in replies:
                scheduler.remove(request)
        return Run(list(replies.values()), ttft, time.perf_counter() - started)

    def throughput(self, prompts: list[list[int]], tokens: int, penalize_first: bool = False) -> str:
        return f"{len(prompts) * tokens / self.run(prompts, tokens, penalize_first).seconds:,.0f} tok/s"

    def host_cache_bandwidths(self) -> tuple[float, float]:
        """The bytes a second at which pages go to host memory, and come back."""
        storage, padding_page = self.core.runner.kv_cache.pages, self.core.info.pages
        pages = range(min(2 * STEPS, padding_page))
        save_seconds = mean_seconds(lambda: [storage.read(page) for page in pages], repeats=2)
        saved = [storage.read(page) for page in pages]
        restore_seconds = mean_seconds(lambda: [storage.write(padding_page, data) for data in saved])
        if bytes(storage.read(padding_page)) != bytes(saved[-1]):
            raise RuntimeError("A page changed on its way through host memory.")
        return len(pages) * storage.size / save_seconds, len(pages) * storage.size / restore_seconds

    def decode_attention_bandwidth(self, context_len: int) -> float:
        """The bytes of KV that one decode's attention reads in a second."""
        runner = self.core.runner.inner
        kv_cache, shape = runner.kv_cache, runner.kv_cache.shape
        pages = array("i", range(pages_for(context_len)))
        decode = replace(Chunk.dummy(1), start=context_len - 1, pages=pages)
        context = kv_cache.bind(build_batch([decode], runner.rotary_embedding))
        qkv = kv_cache.pages.kv.new_empty(1, (shape.heads + 2 * shape.kv_heads) * shape.head_size).normal_()
        seconds = mean_seconds(
            lambda: [context.attend(layer, qkv) for layer in range(shape.layers)], repeats=10
        )
        return shape.kv_per_token * context_len * qkv.itemsize / seconds


def random_prompt(length: int) -> list[int]:
    return random.choices(range(SHAPE["vocab_size"]), k=length)


def mean_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """With several repeats, a warm-up call comes first."""
    wait = torch.get_device_module(DEVICE).synchronize
    if repeats > 1:
        work()
    wait()
    started = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - started) / repeats


def random_model(layers: int, window: int, ranks: int = 1) -> PreTrainedModel:
    config = LlamaConfig(**SHAPE, num_hidden_layers=layers, max_position_embeddings=window, eos_token_id=None)
    config.num_key_value_heads = max(config.num_key_value_heads, ranks)  # the toy has only one
    config.rope_parameters["rope_theta"] = ROPE_THETA
    return instantiate(config)


def instantiate(config: PreTrainedConfig, dtype: str = DTYPE) -> PreTrainedModel:
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def questions_on(document: list[int], questions: int) -> list[list[int]]:
    return [document + random_prompt(STEPS // 4) for _ in range(questions)]
