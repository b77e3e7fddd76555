"""Every kernel compiles for real GPUs, fits them, and is never compiled again in mid-service.

This file is also the script that does the compiling, in a process with no interpreter and a
stand-in for the driver. The engine's own calls reach the compiler, and only the launch is skipped.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from array import array
from pathlib import Path
from types import SimpleNamespace

import pytest

pytestmark = pytest.mark.slow

QUANTIZED = {("qwen3_moe", "bfloat16"): "int8", ("llama", "float16"): "fp8"}
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}  # for 80, the least that any Ampere card offers


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "group", "family", "rule"),
    [
        (80, "bfloat16", 128, 4, "qwen3_moe", "grouped"),
        (90, "bfloat16", 128, 4, "llama", "dynamic-ntk"),
        (80, "float16", 256, 2, "gemma3_text", "grouped"),
        (90, "float16", 80, 7, "llama", "grouped"),
    ],
)
def test_kernels_compile_once_and_fit(capability, dtype, head_size, group, family, rule):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, __file__, *map(str, (capability, dtype, head_size, group, family, rule))]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    warm, later = json.loads(result.stdout.splitlines()[-1])
    assert later == []
    assert {kernel["name"] for kernel in warm} == {
        "_rms_norm",
        "_gate",
        "_rotate_and_store",
        "_attend",
        "_merge",
        "_sample",
        *["_multiply_picks"] * (family == "qwen3_moe"),
        *["_multiply_quantized"] * ((family, dtype) in QUANTIZED),
    }
    assert max(kernel["shared"] for kernel in warm) <= SHARED_MEMORY[capability]
    assert all(
        kernel["tensor_cores"] and kernel["pipelined"] for kernel in warm if kernel["name"] == "_attend"
    )


def compile_in_place_of_launching(capability):
    """Returns a dictionary that gains an entry for each variant that is compiled."""
    import triton
    from triton.backends.compiler import GPUTarget

    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = {
            "name": kernel.name,
            "shared": kernel.metadata.shared,
            "tensor_cores": "mma" in kernel.asm["ptx"],
            "pipelined": bool(re.search(r"memdesc<[2-9]x\d+x\d+x", kernel.asm["ttgir"])),
        }
        if kernel.name == "_sample":
            arguments[4].zero_()  # the chosen tokens are used as indexes

    triton.JITFunction.run = compile_only
    return compiled


def main(capability, dtype, head_size, group, family, rule):
    from longreach_engine.model.assembly import load_decoder

    from longreach_engine import EngineConfig, Sampling
    from longreach_engine.execution.gpu_backend import GPUBackend
    from longreach_engine.model.checkpoint.config import read_model_config
    from longreach_engine.model.checkpoint.weights import FileWeights
    from longreach_engine.plan import Chunk, SamplingMetadata
    from longreach_engine.positions.rotary_embedding import RotaryEmbedding
    from longreach_engine.positions.tiers import Tiers
    from longreach_engine.startup.capacity import KVCapacity
    from support.models import write_model

    compiled = compile_in_place_of_launching(int(capability))
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(
            Path(name),
            family=family,
            head_dim=int(head_size),
            num_attention_heads=2 * int(group),
            vocab_size=5001,
            hidden_size=112,
        )
        model = read_model_config(folder)
        backend = GPUBackend(
            EngineConfig(
                name,
                max_step_tokens=400,
                max_running=40,
                kv_dtype="auto" if group == "4" and family == "llama" else "int8",
            ),
            model.shape,
            "cpu",
            dtype,
        )
        weights, quantization = (
            FileWeights([folder / "model.safetensors"]),
            QUANTIZED.get((family, dtype), "none"),
        )
        decoder = load_decoder(model, weights, backend.kernels, quantization=quantization)
    rotary_embedding = RotaryEmbedding(model.rope_configs, Tiers(256, rule), model.shape.head_size, 6400)
    backend.rehearse(decoder, rotary_embedding)
    runner = backend.runner(decoder, rotary_embedding, KVCapacity(pages=100, limit=6400))
    warm = dict(compiled)

    rng, table = random.Random(0), array("i", range(100))
    for _ in range(60):
        counts = [1] * rng.choice([0, 1, 3, 16, 37]) + rng.sample([2, 5, 16, 33, 129, 200], rng.randrange(3))
        draws = [None, *(SamplingMetadata(Sampling(top_k=k, logprobs=n), 0) for k, n in ((0, None), (9, 3)))]
        chosen = [rng.choice(draws[count == 1 :]) for count in counts]
        runner.run(
            [
                Chunk(index, array("i", [0] * count), rng.randrange(6000), 1, table, draw, draw)
                for index, (count, draw) in enumerate(zip(counts, chosen, strict=True))
            ]
        )
    print(json.dumps([list(warm.values()), [compiled[key] for key in compiled.keys() - warm.keys()]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
