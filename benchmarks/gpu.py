"""Check the engine against transformers on a GPU, then time it beside its targets on an H100.

    python benchmarks/gpu.py [--toy] [--in-process] [SECTION ...]

It needs no network: the weights are random, in Llama-3.1-8B's shape. No figure includes HTTP. Each section
has its own process and a share of eight minutes, so a CUDA fault or a hang costs only that section's rows.
`--in-process` runs them all in this process with no time limit, as a profiler needs.
`--toy` shrinks everything, to try the script with TRITON_INTERPRET=1 on a CPU.
"""

import asyncio
import gc
import random
import subprocess
import sys
import tempfile
import time
import traceback
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from os import environ, pathsep
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))  # so that it runs with nothing installed

import torch
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedModel,
    Qwen3_5MoeTextConfig,
)
from transformers.core_model_loading import revert_weight_conversion

import longreach_engine
from longreach_engine import EngineConfig, Output, Sampling
from longreach_engine.config import Quantization, pages_for
from longreach_engine.execution.runner import build_batch
from longreach_engine.kernels.interface import LinearWeights
from longreach_engine.kernels.quantized_weight import as_floats
from longreach_engine.messages import Request
from longreach_engine.model.quantization import quantize, quantize_head
from longreach_engine.model.weights import Weights
from longreach_engine.plan import Chunk
from longreach_engine.startup.core import build_core
from longreach_engine.startup.model import build_model
from longreach_engine.system.process_groups import SINGLE_RANK

ENGINE_FOLDER = str(Path(longreach_engine.__file__).parents[1])
TOTAL_SECONDS = 450  # which leaves half a minute for this process's own imports
ROW_FAILED = 3  # an exit status, which a crash does not give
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
CHECK_WINDOW, CHECK_LIMIT = 6 * K + 64, 12 * K + 64 + STEPS  # 64 more, so that a toy reaches the W8A8 GEMMs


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


def measure_peaks() -> tuple[float, float]:
    """The bytes a second of a copy, and the FLOPs a second of a GEMM."""
    source, target = torch.zeros(2, 2048 * K * K, dtype=torch.uint8, device=DEVICE)
    square = torch.randn(8 * K, 8 * K, dtype=getattr(torch, DTYPE), device=DEVICE)
    bandwidth = 2 * source.nbytes / mean_seconds(lambda: target.copy_(source), repeats=50)
    flops = 2 * len(square) ** 3 / mean_seconds(lambda: square @ square.T, repeats=200)
    return bandwidth, flops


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


def round_rows(rows: torch.Tensor, quantization: Quantization, is_head: bool = False) -> torch.Tensor:
    rounded = (quantize_head if is_head else quantize)(LinearWeights(rows.flatten(0, -2)), quantization)
    return as_floats(rounded.weight).to(rows.dtype).view_as(rows)


def transformers_logprobs(
    model: PreTrainedModel, prompt: list[int], outputs: list[Output], dtype: str, quantization: Quantization
) -> torch.Tensor:
    """[tokens of the reply, vocabulary]. Quantization rounds weights, and at 8 bits their inputs too."""
    config = deepcopy(model.config)
    ntk_exponent = config.head_dim / (config.head_dim - 2)
    config.rope_parameters["rope_theta"] *= outputs[0].rope_scale ** ntk_exponent
    oracle = instantiate(config, dtype)
    oracle.load_state_dict(model.state_dict())
    for module in oracle.modules():
        if quantization != "none" and isinstance(module, torch.nn.Linear):
            module.weight.copy_(round_rows(module.weight, quantization, module is oracle.lm_head))
            if quantization != "int4":
                module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0], quantization))
    tokens = torch.tensor([prompt + [each.token for each in outputs[:-1]]], device=DEVICE)
    return oracle(tokens, logits_to_keep=len(outputs)).logits[0].float().log_softmax(1)


@torch.inference_mode()
def check_reply(
    model: PreTrainedModel, prompt: list[int], outputs: list[Output], quantization: Quantization = "none"
) -> float:
    """Our logprobs must be about as near float32's as transformers' are. Returns the ratio of the errors."""
    top = torch.tensor([each.logprobs.top for each in outputs], device=DEVICE)
    exact, rounded = (
        transformers_logprobs(model, prompt, outputs, *precision).gather(1, top[..., 0].long())
        for precision in (("float32", "none"), (DTYPE, quantization))
    )
    ours, theirs = ((result - exact).abs().mean().item() for result in (top[..., 1], rounded))
    if not ours <= 1.25 * theirs:
        raise RuntimeError(
            f"At {len(prompt):,} tokens the mean logprob error is {ours:.2e}, and transformers' {theirs:.2e}."
        )
    return ours / theirs


def check_accuracy(quantization: Quantization, kv_dtype: str) -> float:
    """Inside and past the window, and then on short turns that share a cached prefix, one with a penalty."""
    model, document = random_model(layers=2, window=CHECK_WINDOW), random_prompt(8 * K + 64)
    settings = {"max_context": CHECK_LIMIT, "kv_memory": 2**30, "kv_dtype": kv_dtype}
    engine = Engine(model.config, model.state_dict(), quantize=quantization, **settings)
    prompts, questions = [random_prompt(K), document], questions_on(document, 3)
    replies = engine.run(prompts, STEPS, logprobs=20).replies
    replies += engine.run(questions, STEPS, penalize_first=True, logprobs=20).replies
    checked = zip(prompts + questions, replies, strict=True)
    return max(check_reply(model, prompt, outputs, quantization) for prompt, outputs in checked)


def questions_on(document: list[int], questions: int) -> list[list[int]]:
    return [document + random_prompt(STEPS // 4) for _ in range(questions)]


class Table:
    """Prints each row as it is measured. A row that raises is reported, and the next one runs."""

    def __init__(self) -> None:
        self.failed = False

    def print(self, work: str, measured: str, target: str = "") -> None:
        print(f"| {work} | {measured} | {target} |", flush=True)

    def fail(self, work: str, cause: str) -> None:
        self.failed = True
        self.print(work, f"FAILED: {cause}")

    @contextmanager
    def row(self, work: str, target: str = "") -> Iterator[Callable[[str], None]]:
        """Yields the function that takes the measurement."""
        try:
            yield partial(self.print, work, target=target)
        except Exception as error:
            traceback.print_exc()
            self.fail(work, repr(error).splitlines()[0][:200])


def checked_engine(table: Table, quantization: Quantization, kv_dtype: str) -> Engine:
    """Raises if the settings give wrong results, so that they are not timed."""
    ratio = check_accuracy(quantization, kv_dtype)
    name = f"{DTYPE if quantization == 'none' else quantization} weights"
    table.print(f"Logprob error, {name}", f"{ratio:.2f} times transformers'", "1.25")
    free_gpu_memory()
    model = random_model(LAYERS, window=256 * K)
    config, tensors = model.config, model.state_dict()
    del model
    engine = Engine(
        config, tensors, max_context=128 * K + 2 * STEPS, quantize=quantization, kv_dtype=kv_dtype
    )
    table.print(
        f"Kernels, {name}", f"{engine.core.info.kernels}; KV for {engine.core.info.kv_tokens:,} tokens"
    )
    return engine


def describe(ttft: float, decode_speed: float) -> str:
    return f"{ttft:.2f} s, {decode_speed:.1f} tok/s"


def time_request(engine: Engine, prompt: list[int]) -> str:
    run = engine.run([prompt], STEPS + 1)
    return describe(run.ttft, run.decode_speed)


def bf16_section(table: Table) -> None:
    table.print(
        "Device", f"{'interpreter' if TOY else torch.cuda.get_device_name()}, torch {torch.__version__}"
    )
    bandwidth, flops = measure_peaks()
    table.print("Peaks", f"copy {bandwidth / 1e9:,.0f} GB/s, GEMM {flops / 1e12:,.0f} TFLOP/s")
    engine, document = checked_engine(table, "none", "auto"), random_prompt(128 * K)
    with table.row("TTFT and decode at 32K", "1.25 s, 135 tok/s") as report:
        report(time_request(engine, random_prompt(32 * K)))
    with table.row("TTFT and decode at 128K", "10.5 s, 85 tok/s") as report:
        report(time_request(engine, document))
    with table.row("TTFT on a cached 128K prefix", "60 ms") as report:
        report(f"{engine.run(questions_on(document, 1), 1).ttft * 1000:.0f} ms")
    with table.row("32 questions on a cached 128K", "1,500 tok/s") as report:
        report(engine.throughput(questions_on(document, 32), STEPS))
    with table.row("Decode attention at 128K") as report:
        report(f"{engine.decode_attention_bandwidth(128 * K) / bandwidth:.0%} of the copy bandwidth")
    with table.row("TTFT of a short prompt, through a graph") as report:
        report(
            f"{mean_seconds(lambda: engine.run([random_prompt(STEPS // 2)], 1), STEPS // 4) * 1000:.1f} ms"
        )
    with table.row("4 short requests, and the same with a penalty on one") as report:
        speeds = (engine.throughput(questions_on([], 4), STEPS, penalized) for penalized in (False, True))
        report(", ".join(speeds))
    with table.row("Host cache: save and restore") as report:
        report(", ".join(f"{each / 1e9:.1f} GB/s" for each in engine.host_cache_bandwidths()))
    with table.row("8 requests of 20K in, 2K out", "500 tok/s") as report:
        report(engine.throughput([random_prompt(20 * K) for _ in range(8)], 2 * K))


def quantized_section(quantization: Quantization, table: Table) -> None:
    engine = checked_engine(table, quantization, "int8")
    with table.row(f"TTFT of 4K, {quantization} weights and int8 KV") as report:
        report(f"{engine.run([random_prompt(4 * K)], 1).ttft * 1000:.0f} ms")
    target = {"fp8": "4 s with sparse attention, 165 tok/s", "int8": "165 tok/s"}.get(quantization, "")
    with table.row(f"TTFT and decode at 128K, {quantization} weights and int8 KV", target) as report:
        report(time_request(engine, random_prompt(128 * K)))


def hybrid_section(table: Table) -> None:
    """Qwen3.5-35B-A3B's shape, which is the config's default, with four of its forty layers."""
    model = instantiate(
        Qwen3_5MoeTextConfig(num_hidden_layers=4, max_position_embeddings=256 * K, **HYBRID_SHAPE)
    )
    weights = revert_weight_conversion(model, model.state_dict())  # as `save_pretrained` would write them
    engine = Engine(model.config, weights, max_context=32 * K + 2 * STEPS, kv_memory=2**22 * K)
    prompts = [random_prompt(K + STEPS) for _ in range(2)]
    checked = zip(prompts, engine.run(prompts, STEPS, logprobs=20).replies, strict=True)
    ratio = max(check_reply(model, prompt, outputs) for prompt, outputs in checked)
    table.print("Logprob error, hybrid MoE", f"{ratio:.2f} times transformers'", "1.25")
    with table.row("TTFT and decode at 32K, a tenth of Qwen3.5-35B-A3B's layers") as report:
        report(time_request(engine, random_prompt(32 * K)))


def transformers_section(table: Table) -> None:
    model = random_model(LAYERS, window=256 * K)
    time_transformers(model, K)
    for context_len in (32, 128):
        with table.row(f"transformers: TTFT and decode at {context_len}K") as report:
            report(describe(*time_transformers(model, context_len * K)))


async def run_on_two_ranks(folder: str, prompt: list[int], settings: dict[str, Any]) -> Run:
    config = EngineConfig(folder, tensor_parallel=2, **ON_DEVICE, **settings)
    async with longreach_engine.Engine(config) as engine:
        started, ttft, outputs = time.perf_counter(), 0.0, []
        async for output in engine.generate(prompt, Sampling(STEPS, seed=0, ignore_eos=True, logprobs=20)):
            ttft = ttft or time.perf_counter() - started
            outputs.append(output)
        return Run([outputs], ttft, time.perf_counter() - started)


def tensor_parallel_section(table: Table) -> None:
    """The ranks read the weights from a folder, so the model has a quarter of its layers."""
    if not TOY and torch.cuda.device_count() < 2:
        table.print("Tensor parallelism", "needs two GPUs")
        return
    model, prompt = random_model(max(2, LAYERS // 4), window=CHECK_WINDOW, ranks=2), random_prompt(4 * K)
    settings = {"max_context": CHECK_WINDOW, "kv_memory": 2**30}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        two = asyncio.run(run_on_two_ranks(folder, prompt, settings))
    ratio = check_reply(model, prompt, two.replies[0])
    table.print("Logprob error, two GPUs", f"{ratio:.2f} times transformers'", "1.25")
    one = Engine(model.config, model.state_dict(), **settings).run([prompt], STEPS, logprobs=20)
    for name, run in ("one GPU", one), ("two GPUs", two):
        table.print(f"A quarter of the layers at 4K, {name}", describe(run.ttft, run.decode_speed))


# Each with its share of the time. What a section leaves unused goes to those after it.
SECTIONS: dict[str, tuple[Callable[[Table], None], int]] = {
    "bf16": (bf16_section, 5),
    "fp8": (partial(quantized_section, "fp8"), 2),
    "int8": (partial(quantized_section, "int8"), 2),
    "int4": (partial(quantized_section, "int4"), 2),
    "hybrid": (hybrid_section, 2),
    "transformers": (transformers_section, 1),
    "tensor-parallel": (tensor_parallel_section, 1),
}


def run_section(name: str, table: Table) -> None:
    random.seed(0)
    torch.manual_seed(0)
    with table.row(f"The rest of section {name}"):
        SECTIONS[name][0](table)
    free_gpu_memory()


def run_in_processes(names: list[str], table: Table) -> None:
    deadline = time.monotonic() + TOTAL_SECONDS
    env = environ | {"PYTHONPATH": pathsep.join(filter(None, [ENGINE_FOLDER, environ.get("PYTHONPATH")]))}
    print("| Work | Measured | Target on an H100 |\n|---|---|---|", flush=True)
    for index, name in enumerate(names):
        shares = [SECTIONS[each][1] for each in names[index:]]
        seconds = (deadline - time.monotonic()) * shares[0] / sum(shares)
        command = [sys.executable, __file__, "--in-process", name, *(["--toy"] if TOY else [])]
        try:
            status = subprocess.run(command, env=env, timeout=seconds).returncode
        except subprocess.TimeoutExpired:
            table.fail(f"The rest of section {name}", f"it ran past its {seconds:.0f} s")
            continue
        if status == ROW_FAILED:
            table.failed = True
        elif status:
            cause = f"signal {-status} ended it" if status < 0 else f"it exited with status {status}"
            table.fail(f"The rest of section {name}", cause)


def main() -> None:
    names = [each for each in sys.argv[1:] if each not in ("--toy", "--in-process")] or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"There is no section {min(unknown)}. The sections are {', '.join(SECTIONS)}.")
    if not TOY and not torch.cuda.is_available():
        sys.exit("torch sees no GPU. To try the script on a CPU, set TRITON_INTERPRET=1 and pass --toy.")
    table = Table()
    if "--in-process" in sys.argv:
        for name in names:
            run_section(name, table)
    else:
        run_in_processes(names, table)
    sys.exit(ROW_FAILED if table.failed else 0)


if __name__ == "__main__":
    main()
