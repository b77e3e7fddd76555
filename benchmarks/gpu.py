"""Check the engine against transformers on a GPU, then time both beside the GPU's measured peaks.

    python benchmarks/gpu.py

It needs no network: the weights are random, in Llama-3.1-8B's shape. It steps the engine's core in
this process, so no figure includes HTTP. `--toy` shrinks everything, to try the script with
TRITON_INTERPRET=1 on a CPU.
"""

import gc
import random
import sys
import tempfile
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))  # so that it runs with nothing installed

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from longreach_engine import EngineConfig, Output, Sampling
from longreach_engine.config import pages_for
from longreach_engine.execution.runner import build_batch
from longreach_engine.messages import Request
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


@dataclass
class InMemoryWeights:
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
    def __init__(self, config: LlamaConfig, weights: InMemoryWeights, **settings: int | str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            engine_config = EngineConfig(folder, device=DEVICE, dtype=DTYPE, kernels="triton", **settings)
            self.core = build_core(
                engine_config, build_model(engine_config, SINGLE_RANK, Path(folder), lambda *_: weights)
            )
        self._ids = count()

    def run(self, prompts: list[list[int]], tokens: int, **sampling: int) -> Run:
        started, ttft = time.perf_counter(), 0.0
        replies: dict[int, list[Output]] = {next(self._ids): [] for _ in prompts}
        for request, prompt in zip(replies, prompts, strict=True):
            self.core.scheduler.add(
                Request(request, array("i", prompt), Sampling(tokens, ignore_eos=True, **sampling))
            )
        while not self.core.scheduler.idle:
            for output in self.core.step().outputs:
                ttft = ttft or time.perf_counter() - started
                replies[output.request_id].append(output)
        return Run(list(replies.values()), ttft, time.perf_counter() - started)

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


def random_model(layers: int, window: int) -> PreTrainedModel:
    config = LlamaConfig(**SHAPE, num_hidden_layers=layers, max_position_embeddings=window, eos_token_id=None)
    config.rope_parameters["rope_theta"] = ROPE_THETA
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE)).eval()


@torch.inference_mode()
def check_accuracy() -> None:
    """Inside and past the window, our logprobs must be about as near float32's as transformers' are."""
    model, prompts = random_model(layers=2, window=6 * K), [random_prompt(K), random_prompt(8 * K)]
    weights = model.state_dict()
    engine = Engine(model.config, InMemoryWeights(dict(weights)), max_context=12 * K + STEPS, kv_memory=2**30)
    replies = engine.run(prompts, STEPS, logprobs=20).replies
    for prompt, outputs in zip(prompts, replies, strict=True):
        config = LlamaConfig.from_dict(model.config.to_dict())
        tokens = prompt + [each.token for each in outputs[:-1]]
        ntk_exponent = config.head_dim / (config.head_dim - 2)
        config.rope_parameters["rope_theta"] = ROPE_THETA * outputs[0].rope_scale ** ntk_exponent
        top = torch.tensor([each.logprobs.top for each in outputs], device=DEVICE)
        results = []
        for dtype in (torch.float32, getattr(torch, DTYPE)):
            with torch.device(DEVICE):
                oracle = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
            oracle.load_state_dict(weights)
            logits = oracle(torch.tensor([tokens], device=DEVICE), logits_to_keep=STEPS).logits[0]
            results.append(logits.float().log_softmax(1).gather(1, top[..., 0].long()))
        ours, theirs = ((result - results[0]).abs().mean().item() for result in (top[..., 1], results[1]))
        print(f"Mean logprob error at {len(prompt):,} tokens: ours {ours:.2e}, transformers' {theirs:.2e}")
        if not ours <= 1.25 * theirs:
            sys.exit("The engine's logprob error is more than 1.25 times that of transformers.")


def measure_peaks() -> float:
    """Print the GPU's memory bandwidth and GEMM speed. Returns the former, in bytes a second."""
    source, target = torch.zeros(2, 2048 * K * K, dtype=torch.uint8, device=DEVICE)
    square = torch.randn(8 * K, 8 * K, dtype=getattr(torch, DTYPE), device=DEVICE)
    bandwidth = 2 * source.nbytes / mean_seconds(lambda: target.copy_(source), repeats=50)
    flops = 2 * len(square) ** 3 / mean_seconds(lambda: square @ square.T, repeats=200)
    print(f"Peaks: copy {bandwidth / 1e9:,.0f} GB/s, GEMM {flops / 1e12:,.0f} TFLOP/s")
    return bandwidth


def time_transformers(model: PreTrainedModel, context_len: int) -> tuple[float, float]:
    """The time to first token (TTFT) in seconds, and the decode speed in tokens a second."""

    class Stopwatch(list[float]):
        def put(self, _: torch.Tensor) -> None:  # called with the prompt, and then with each token
            self.append(time.perf_counter())

        def end(self) -> None:
            pass

    times, tokens = Stopwatch(), torch.tensor([random_prompt(context_len)], device=DEVICE)
    model.generate(tokens, max_new_tokens=STEPS // 4 + 1, streamer=times)
    return times[1] - times[0], (len(times) - 2) / (times[-1] - times[1])


def free_gpu_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else "interpreter", "with torch", torch.__version__
    )
    bandwidth = measure_peaks()
    check_accuracy()
    model, context_lens = random_model(layers=2 if TOY else 32, window=256 * K), (32, 128)
    time_transformers(model, K)
    theirs = {context_len: time_transformers(model, context_len * K) for context_len in context_lens}
    config, weights = model.config, InMemoryWeights(model.state_dict())
    del model
    free_gpu_memory()

    engine = Engine(config, weights, max_context=128 * K + 2 * STEPS)
    print(f"Kernels: {engine.core.info.kernels}; KV for {engine.core.info.kv_tokens:,} tokens\n")
    print("| Work | Longreach | transformers |\n|---|---|---|")
    for context_len, (their_ttft, their_decode_speed) in theirs.items():
        prompt = random_prompt(context_len * K)
        run = engine.run([prompt], STEPS + 1)
        print(f"| TTFT at {context_len}K | {run.ttft:.2f} s | {their_ttft:.2f} s |")
        print(f"| Decode at {context_len}K | {run.decode_speed:.1f} tok/s | {their_decode_speed:.1f} tok/s |")
    run = engine.run([prompt + random_prompt(STEPS // 4)], 1)
    print(f"| TTFT on a cached 128K prefix | {run.ttft * 1000:.0f} ms | |")
    utilization = engine.decode_attention_bandwidth(128 * K) / bandwidth
    print(f"| Decode attention at 128K | {utilization:.0%} of the copy bandwidth | |")
    run = engine.run([prompt + random_prompt(STEPS // 4) for _ in range(32)], STEPS)
    print(f"| 32 questions on a cached 128K | {32 * STEPS / run.seconds:.0f} tok/s | |")
    run = engine.run([random_prompt(20 * K) for _ in range(8)], 2 * K)
    print(f"| 8 requests of 20K in, 2K out | {8 * 2 * K / run.seconds:.0f} tok/s | |")

    del engine
    free_gpu_memory()
    weights = InMemoryWeights(random_model(config.num_hidden_layers, window=256 * K).state_dict())
    torch.cuda.empty_cache()
    engine = Engine(config, weights, max_context=128 * K + 2 * STEPS, quantize="int8", kv_dtype="int8")
    run = engine.run([prompt], STEPS + 1)
    print(f"| Decode at 128K with int8 weights and KV | {run.decode_speed:.1f} tok/s | |")


if __name__ == "__main__":
    main()
