"""Check the engine against transformers on a GPU, then time both beside the card's ceilings.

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
from dataclasses import dataclass
from itertools import count
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))  # so that it runs with nothing installed

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

from longreach_engine import EngineConfig, Output, Sampling
from longreach_engine.config import pages_for
from longreach_engine.execution.runner import build_batch
from longreach_engine.messages import Request
from longreach_engine.plan import Chunk, SamplingMetadata
from longreach_engine.startup.core import build_core
from longreach_engine.startup.model import build_model
from longreach_engine.system.process_groups import SINGLE_RANK

TOY = "--toy" in sys.argv
DEVICE, DTYPE = ("cpu", "float16") if TOY else ("cuda", "bfloat16")
K = 1 if TOY else 1024  # tokens in a "K"
STEPS = 4 if TOY else 128  # decode steps in a measurement
WIDTHS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
SHAPE = dict(zip(WIDTHS, (64, 64, 2, 1, 300) if TOY else (4096, 14336, 32, 8, 128256), strict=True))


@dataclass
class HeldWeights:
    """Hands tensors over one by one, so that the device never holds two whole copies."""

    tensors: dict[str, torch.Tensor]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def take(self, name: str, *shape: int) -> torch.Tensor:
        return self.tensors.pop(name).view(shape)

    def check_all_taken(self) -> None:
        assert not self.tensors

    def digest(self) -> str:
        return "random"


class Bench:
    def __init__(self, config: LlamaConfig, weights: HeldWeights, **settings: int | str) -> None:
        with tempfile.TemporaryDirectory() as folder:
            config.save_pretrained(folder)
            chosen = EngineConfig(folder, device=DEVICE, dtype=DTYPE, kernels="triton", **settings)
            self.core = build_core(chosen, build_model(chosen, SINGLE_RANK, Path(folder), lambda: weights))
        self._ids = count()

    def run(
        self, prompts: list[list[int]], tokens: int, **sampling: int
    ) -> tuple[list[list[Output]], float, float]:
        """The replies, and the seconds until the first token and until the last."""
        started, first = time.perf_counter(), None
        replies: dict[int, list[Output]] = {next(self._ids): [] for _ in prompts}
        for request, prompt in zip(replies, prompts, strict=True):
            self.core.scheduler.add(
                Request(request, array("i", prompt), Sampling(tokens, ignore_eos=True, **sampling))
            )
        while not self.core.scheduler.idle:
            for output in self.core.step().outputs:
                first = first or time.perf_counter() - started
                replies[output.request_id].append(output)
        return list(replies.values()), first, time.perf_counter() - started

    def decode_attention_bandwidth(self, depth: int) -> float:
        runner = self.core.runner
        chunk = Chunk(
            0,
            array("i", [0]),
            depth - 1,
            1,
            array("i", range(pages_for(depth))),
            SamplingMetadata(Sampling(), 0),
        )
        step = runner.kv_cache.bind(build_batch([chunk], runner.rotary_embedding))
        shape = runner.kv_cache.shape
        kv = runner.kv_cache.pages.kv
        qkv = kv[0].new_zeros(1, (shape.heads + 2 * shape.kv_heads) * shape.head_size).normal_()
        elapsed = seconds(lambda: [step.attend(layer, qkv) for layer in range(shape.layers)], repeats=10)
        return shape.kv_per_token * depth * qkv.itemsize / elapsed


def prompt_of(length: int) -> list[int]:
    return random.choices(range(SHAPE["vocab_size"]), k=length)


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The mean time, after a run to warm up if there are several."""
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
    config.rope_parameters["rope_theta"] = 5e5
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE)).eval()


@torch.inference_mode()
def check() -> None:
    """One batch inside and past the window must be about as near float32 as transformers' own result."""
    model, prompts = random_model(layers=2, window=6 * K), [prompt_of(K), prompt_of(8 * K)]
    weights = model.state_dict()
    bench = Bench(model.config, HeldWeights(dict(weights)), max_context=12 * K + STEPS, kv_memory=2**30)
    replies, *_ = bench.run(prompts, STEPS, logprobs=20)
    for prompt, outputs in zip(prompts, replies, strict=True):
        config = LlamaConfig.from_dict(model.config.to_dict())
        tokens = prompt + [each.token for each in outputs[:-1]]
        config.rope_parameters["rope_theta"] = 5e5 * outputs[0].rope_scale ** (
            config.head_dim / (config.head_dim - 2)
        )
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
            sys.exit("The engine strays too far from float32.")


def ceilings() -> float:
    """Print both, and return the bytes a second that a copy reads and writes."""
    source, target = torch.zeros(2, 2048 * K * K, dtype=torch.uint8, device=DEVICE)
    square = torch.randn(8 * K, 8 * K, dtype=getattr(torch, DTYPE), device=DEVICE)
    bandwidth = 2 * source.nbytes / seconds(lambda: target.copy_(source), repeats=50)
    flops = 2 * len(square) ** 3 / seconds(lambda: square @ square.T, repeats=200)
    print(f"Ceilings: copy {bandwidth / 1e9:,.0f} GB/s, matmul {flops / 1e12:,.0f} TFLOP/s")
    return bandwidth


def time_transformers(model: PreTrainedModel, depth: int) -> tuple[float, float]:
    """Seconds to the first token, and tokens a second after it."""

    class Stopwatch(list[float]):
        def put(self, _: torch.Tensor) -> None:  # called with the prompt, and then with each token
            self.append(time.perf_counter())

        def end(self) -> None:
            pass

    times, tokens = Stopwatch(), torch.tensor([prompt_of(depth)], device=DEVICE)
    model.generate(tokens, max_new_tokens=STEPS // 4 + 1, streamer=times)
    return times[1] - times[0], (len(times) - 2) / (times[-1] - times[1])


def main() -> None:
    random.seed(0)
    torch.manual_seed(0)
    print(
        torch.cuda.get_device_name() if DEVICE == "cuda" else "interpreter", "with torch", torch.__version__
    )
    bandwidth = ceilings()
    check()
    model, depths = random_model(layers=2 if TOY else 32, window=256 * K), (32, 128)
    time_transformers(model, K)
    theirs = {depth: time_transformers(model, depth * K) for depth in depths}
    config, weights = model.config, HeldWeights(model.state_dict())
    del model
    gc.collect()
    torch.cuda.empty_cache()

    bench = Bench(config, weights, max_context=128 * K + 2 * STEPS)
    print(f"Kernels: {bench.core.info.kernels}; KV for {bench.core.info.kv_tokens:,} tokens\n")
    print("| Work | Longreach | transformers |\n|---|---|---|")
    for depth in depths:
        prompt = prompt_of(depth * K)
        _, first, last = bench.run([prompt], STEPS + 1)
        print(f"| First token at {depth}K | {first:.2f} s | {theirs[depth][0]:.2f} s |")
        print(f"| Decode at {depth}K | {STEPS / (last - first):.1f} tok/s | {theirs[depth][1]:.1f} tok/s |")
    _, first, _ = bench.run([prompt + prompt_of(STEPS // 4)], 1)
    print(f"| First token on a cached 128K prefix | {first * 1000:.0f} ms | |")
    share = bench.decode_attention_bandwidth(128 * K) / bandwidth
    print(f"| Decode attention at 128K | {share:.0%} of a copy's speed | |")
    _, first, last = bench.run([prompt + prompt_of(STEPS // 4) for _ in range(32)], STEPS)
    print(f"| 32 questions on a cached 128K | {32 * STEPS / last:.0f} tok/s | |")
    _, _, last = bench.run([prompt_of(20 * K) for _ in range(8)], 2 * K)
    print(f"| 8 requests of 20K in, 2K out | {8 * 2 * K / last:.0f} tok/s | |")

    del bench
    gc.collect()
    torch.cuda.empty_cache()
    weights = HeldWeights(random_model(config.num_hidden_layers, window=256 * K).state_dict())
    torch.cuda.empty_cache()
    bench = Bench(config, weights, max_context=128 * K + 2 * STEPS, quantize="int8", kv_dtype="int8")
    _, first, last = bench.run([prompt], STEPS + 1)
    print(f"| Decode at 128K with int8 weights and KV | {STEPS / (last - first):.1f} tok/s | |")


if __name__ == "__main__":
    main()
