"""Every kernel compiles for real GPUs and fits their shared memory, and no request causes a recompile.

This file is also the script that compiles them, in a process with no interpreter and a mock CUDA driver.
The engine's own calls reach the compiler, and only the launch is skipped.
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
from typing import NamedTuple

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from longreach_engine import EngineConfig, Sampling
from longreach_engine.execution.backend import KVCapacity
from longreach_engine.execution.gpu_backend import GPUBackend
from longreach_engine.kernels.batch import AttentionMetadata
from longreach_engine.kernels.gpu.tiles import GPUModel
from longreach_engine.kernels.interface import KVShard
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.weights import FileWeights, list_checkpoint_tensors
from longreach_engine.model.decoder import load_decoder
from longreach_engine.model.loader import WeightLoader
from longreach_engine.plan import Chunk, SamplingMetadata
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.positions.tiers import Tiers
from support.models import write_model

pytestmark = pytest.mark.slow


class Case(NamedTuple):
    capability: int
    dtype: str
    head_size: int
    gqa_group: int
    family: str
    rule: str
    kv_dtype: str
    quantization: str


CASES = [
    Case(80, "bfloat16", 128, 4, "qwen3_moe", "grouped", "int8", "int8"),
    Case(90, "bfloat16", 128, 4, "llama", "dynamic-ntk", "auto", "none"),
    Case(80, "float16", 256, 2, "gemma3_text", "grouped", "int8", "none"),
    Case(90, "float16", 80, 7, "llama", "grouped", "int8", "fp8"),
    Case(89, "bfloat16", 128, 4, "llama", "dynamic-ntk", "auto", "none"),  # the tightest fit in shared memory
    Case(90, "bfloat16", 256, 8, "qwen3_5_moe_text", "dynamic-ntk", "auto", "none"),
    Case(89, "bfloat16", 128, 16, "nemotron_h", "none", "auto", "none"),
    Case(89, "bfloat16", 256, 8, "gemma4_text", "dynamic-ntk", "auto", "none"),
    Case(80, "bfloat16", 64, 8, "gpt_oss", "none", "int8", "int4"),
]
PUBLISHED_HEADS = {
    "qwen3_5_moe_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "nemotron_h": {"ssm_state_size": 128, "mamba_head_dim": 64, "mamba_num_heads": 16},
    "gemma4_text": {"global_head_dim": 512, "num_key_value_heads": 8},
}
CHUNKED_RECURRENCE = {"_prepare_tiles", "_scan_tiles"}
SHARDED_CASE = CASES[1]
SHARED_MEMORY = {80: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024}  # for 80, the least that any Ampere GPU has
CAPACITY = KVCapacity(pages=100, limit=6400)


@pytest.fixture(scope="module")
def compiled():
    """For each case, the variants that each phase compiled. One process runs all, as imports are slow."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, __file__], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return dict(zip(CASES, json.loads(result.stdout.splitlines()[-1]), strict=True))


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_kernels_compile_at_start_up_only_and_fit_shared_memory(compiled, case):
    kernels = compiled[case]["start-up"]
    assert compiled[case]["serving"] == []
    expected = {
        "_gemv",
        "_rms_norm",
        "_activate_and_multiply",
        "_rotate_and_store",
        "_paged_attention",
        "_merge_partials",
        "_sample",
    }
    if case.family not in ("llama", "gemma3_text"):
        expected.add("_grouped_gemm")
    if case.family in ("qwen3_5_moe_text", "nemotron_h"):
        expected |= {"_convolve", "_scan_rows", "_gated_norm", *CHUNKED_RECURRENCE}
    if case.quantization != "none":
        expected |= {"_skinny_gemm", "_widen_rows"}
    if case.quantization in ("int8", "fp8"):
        expected.add("_quantize_rows")
    if case.quantization == "int8":
        expected.add("_rescale")
    assert {kernel["name"] for kernel in kernels} == expected
    assert max(kernel["shared"] for kernel in kernels) <= SHARED_MEMORY[case.capability]
    assert not any(kernel["lacks_wait"] for kernel in kernels)
    attention = [kernel for kernel in kernels if kernel["name"] == "_paged_attention"]
    assert all(kernel["tensor_cores"] and kernel["pipelined"] for kernel in attention)
    assert all(kernel["tensor_cores"] for kernel in kernels if kernel["name"] in CHUNKED_RECURRENCE)
    assert all(kernel["vector_loads"] for kernel in kernels if kernel["name"] == "_scan_rows")


def test_one_variant_of_attention_serves_every_kv_shard(compiled):
    kernels = compiled[SHARDED_CASE]["shards"]
    assert sorted(kernel["name"] for kernel in kernels) == ["_merge_partials", "_paged_attention"]


class CompileOnly:
    """Replaces the CUDA driver and Triton's launch, and records each variant of a kernel that is used."""

    def __init__(self):
        self._target, self._seen, self._new = None, set(), []
        driver = SimpleNamespace(
            get_current_device=lambda: self._target.arch,  # Triton keeps a target for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: self._target,
        )
        triton.runtime.driver.set_active(driver)
        run = triton.JITFunction.run

        def compile_only(function, *arguments, grid, warmup, **options):
            kernel = run(function, *arguments, grid=grid, warmup=True, **options)
            self._record(kernel)
            if kernel.name == "_sample":
                arguments[function.arg_names.index("sampled")].zero_()  # the tokens are used as indices

        triton.JITFunction.run = compile_only
        GPUModel.of = lambda device: GPUModel(
            num_sms=4, is_hopper=self._target.arch == 90, has_pdl=self._target.arch == 90
        )

    def start(self, capability):
        self._target, self._seen = GPUTarget("cuda", capability, 32), set()

    def take_new_variants(self):
        new, self._new = self._new, []
        return new

    def _record(self, kernel):
        if kernel.hash in self._seen:
            return
        self._seen.add(kernel.hash)
        self._new.append(
            {
                "name": kernel.name,
                "shared": kernel.metadata.shared,
                "lacks_wait": kernel.metadata.launch_pdl and "griddepcontrol.wait" not in kernel.asm["ptx"],
                "tensor_cores": "mma" in kernel.asm["ptx"],
                "vector_loads": "ld.global.v4" in kernel.asm["ptx"],
                "pipelined": bool(re.search(r"memdesc<[2-9]x\d+x\d+x", kernel.asm["ttgir"])),
            }
        )


def start_engine(case):
    with tempfile.TemporaryDirectory() as name:
        folder = write_model(
            Path(name),
            family=case.family,
            head_dim=case.head_size,
            num_attention_heads=2 * case.gqa_group,
            vocab_size=5001,
            hidden_size=112,
            **PUBLISHED_HEADS.get(case.family, {}),
        )
        model, weights = (
            read_model_config(folder),
            FileWeights(list_checkpoint_tensors([folder / "model.safetensors"])),
        )
        config = EngineConfig(name, max_step_tokens=400, max_running=40, kv_dtype=case.kv_dtype)
        backend = GPUBackend(config, model.shape, "cpu", case.dtype)
        decoder = load_decoder(WeightLoader(model, weights, backend.kernels, quantization=case.quantization))
    rotary_embedding = RotaryEmbedding(
        model.rope_configs, Tiers(256, case.rule), model.shape.head_size, CAPACITY.limit
    )
    backend.profile_run(decoder, rotary_embedding)
    return backend.build_runner(decoder, rotary_embedding, CAPACITY)


def serve_random_batches(runner):
    rng, pages = random.Random(0), array("i", range(CAPACITY.pages))
    samplings = [SamplingMetadata(Sampling(), 0), SamplingMetadata(Sampling(top_k=9, logprobs=3), 0)]
    for _ in range(60):
        decodes = [1] * rng.choice([0, 1, 3, 16, 37])
        prefills = rng.sample([2, 5, 16, 33, 129, 200], rng.randrange(3))
        plan = []
        for request_id, count in enumerate(decodes + prefills):
            sampling = rng.choice(samplings if count == 1 else [None, *samplings])
            tokens, start = array("i", [0] * count), rng.randrange(6000)
            plan.append(Chunk(request_id, tokens, start, 1, pages, sampling, decode_follows=True))
        runner.run(plan)


def attend_to_each_shard(kv_cache, dtype):
    metadata = AttentionMetadata(*np.array([[200], [1], [0]], np.int32), np.arange(4, dtype=np.int32))
    queries = torch.zeros(1, kv_cache.shape.heads * kv_cache.shape.head_size, dtype=getattr(torch, dtype))
    for shard in range(3):
        kv_cache.shard_attention(metadata, KVShard(shard, 3))(0, queries, None)


def compile_case(compiler, case):
    compiler.start(case.capability)
    runner = start_engine(case)
    phases = {"start-up": compiler.take_new_variants()}
    serve_random_batches(runner)
    phases["serving"] = compiler.take_new_variants()
    if case == SHARDED_CASE:
        attend_to_each_shard(runner.kv_cache, case.dtype)
        phases["shards"] = compiler.take_new_variants()
    return phases


if __name__ == "__main__":
    compile_only = CompileOnly()
    print(json.dumps([compile_case(compile_only, case) for case in CASES]))
