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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from os import environ, pathsep
from pathlib import Path
from typing import Any

# So that it runs with nothing installed, and from any folder.
sys.path.insert(0, str(Path(__file__).parents[1] / "engine"))
sys.path.insert(0, str(Path(__file__).parent))

import torch
from transformers import (
    PreTrainedModel,
    Qwen3_5MoeTextConfig,
)
from transformers.core_model_loading import revert_weight_conversion

import longreach_engine
from gpu_accuracy import (
    CHECK_WINDOW,
    check_accuracy,
    check_reply,
)
from gpu_driver import (
    DEVICE,
    DTYPE,
    HYBRID_SHAPE,
    LAYERS,
    ON_DEVICE,
    STEPS,
    TOY,
    Engine,
    K,
    Run,
    instantiate,
    mean_seconds,
    questions_on,
    random_model,
    random_prompt,
)
from longreach_engine import EngineConfig, Sampling
from longreach_engine.config import Quantization

ENGINE_FOLDER = str(Path(longreach_engine.__file__).parents[1])
TOTAL_SECONDS = 450  # which leaves half a minute for this process's own imports
ROW_FAILED = 3  # an exit status, which a crash does not give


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
