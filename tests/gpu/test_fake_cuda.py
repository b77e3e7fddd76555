"""The engine's CUDA-only branches, at Llama-3.1-8B's width, on a stand-in for the GPU."""

import re
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import LlamaConfig

from longreach_engine import EngineConfig, StartupError
from longreach_engine.execution import gpu_backend
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS
from longreach_engine.kernels import gpu
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.startup.backend import choose_backend
from longreach_engine.startup.core import build_core, load_core
from longreach_engine.startup.model import build_model, load_model
from longreach_engine.startup.self_check import comparison
from longreach_engine.startup.self_check.captured_all_reduce import CapturedAllReduce
from longreach_engine.startup.self_check.tiny_model import RandomWeights, tiny_config
from longreach_engine.system.process_groups import SINGLE_RANK, ParallelState, ProcessGroup
from support.driving import Driver
from support.fake_cuda import FakeCUDA
from support.models import token_ids, write_model

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")]

LAYERS = 3  # a graph holds all but the last
WIDTH = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


class FakeWeights(RandomWeights):
    def take(self, name, *shape):
        is_norm = len(shape) == 1  # the loader reads its values
        return (
            super().take(name, *shape) if is_norm else torch.empty(shape, dtype=torch.bfloat16, device="meta")
        )


@pytest.fixture
def cuda(monkeypatch):
    with FakeCUDA(monkeypatch) as cuda:
        yield cuda


@pytest.fixture
def any_answer_passes(monkeypatch):
    """For the self-check, since the stand-in computes nothing."""
    monkeypatch.setattr(comparison.Comparison, "_reference", lambda *_: [None])
    monkeypatch.setattr(comparison, "_distance", lambda *_: 0)


def start(folder, paths=ALL_FAST_PATHS, parallel=SINGLE_RANK, **settings):
    shape = WIDTH | {"vocab_size": 128256, "num_hidden_layers": LAYERS, "max_position_embeddings": 16384}
    LlamaConfig(**shape).save_pretrained(folder)
    defaults = {"kv_memory": 1 << 30, "step_time": 3600, "speculation": "none", "max_running": 8}
    config = EngineConfig(str(folder), **defaults | settings)
    make_backend = partial(choose_backend, fast_paths=paths)
    model = build_model(config, parallel, folder, lambda *_: FakeWeights(0), make_backend=make_backend)
    assert (model.info.device, model.info.dtype) == ("cuda", "bfloat16")
    return Driver(build_core(config, model, parallel))


def events_by_step(cuda, driver, prompts, max_tokens, **sampling):
    cuda.take_events()
    for prompt in prompts:
        driver.add(prompt, max_tokens, logprobs=None, **sampling)
    steps = []
    while not driver.core.scheduler.idle:
        driver.step()
        steps.append(cuda.take_events())
    assert not driver.errors
    return steps


def host_work_in_captures(cuda):
    return [event for graph in cuda.graphs for event in graph.events if event[0] != "launch"]


@pytest.mark.parametrize(
    ("settings", "launches_per_layer", "prefill_op"),
    [
        ({}, 11, "_scaled_dot_product_cudnn_attention"),
        ({"quantize": "fp8", "kv_dtype": "int8"}, 17, "_scaled_mm"),
        ({"quantize": "int8", "kv_dtype": "int8"}, 21, "_int_mm"),
    ],
    ids=["bfloat16", "fp8", "int8"],
)
def test_captures_hold_no_host_work_and_a_small_step_is_one_replay(
    cuda, tmp_path, monkeypatch, settings, launches_per_layer, prefill_op
):
    monkeypatch.setattr(gpu_backend, "fastest_library", lambda _, libraries, *__: next(iter(libraries), None))
    driver, document = start(tmp_path, **settings), token_ids(9000)
    assert cuda.graphs and not host_work_in_captures(cuda)
    assert max(len(graph.events) for graph in cuda.graphs) <= launches_per_layer * (LAYERS - 1) + 1

    cold = events_by_step(cuda, driver, [document], 4)
    driver.add(document + token_ids(9), 5, repetition_penalty=1.5, logprobs=None)
    warm = events_by_step(cuda, driver, [document + token_ids(20, seed) for seed in range(3)], 5)
    assert any(prefill_op in step["launch"] for step in cold)
    for step in cold + warm:
        assert len(step["sync"]) == 1  # the wait for the step's own result
        assert "pageable" not in step["transfer"]
    # The first decode also launches the second, so the last has nothing left to launch.
    assert [len(step["replay"]) for step in warm] == [1, 2, 1, 1, 0]
    assert len(warm[2]["launch"]) <= 30  # the last layer, the LM head, the penalty and sampling


@pytest.mark.parametrize(
    ("path", "replays"),
    [("graphs", [0, 0, 0]), ("mixed_graphs", [0, 2, 0]), ("async_scheduling", [1, 1, 1])],
)
def test_a_graph_path_that_is_off_is_not_taken(cuda, tmp_path, path, replays):
    driver = start(tmp_path, replace(ALL_FAST_PATHS, **{path: False}), max_step_tokens=16)
    steps = events_by_step(cuda, driver, [token_ids(5)], 3)
    assert [len(step["replay"]) for step in steps] == replays


@pytest.mark.parametrize("captured", [True, False])
def test_tensor_parallel_graphs_hold_the_all_reduces(cuda, tmp_path, captured):
    paths = replace(ALL_FAST_PATHS, tensor_parallel_graphs=captured)
    parallel = ParallelState(tp_group=ProcessGroup(size=2))
    driver = start(tmp_path, paths, parallel, tensor_parallel=2, max_step_tokens=16)
    assert not host_work_in_captures(cuda)
    *_, decode = events_by_step(cuda, driver, [token_ids(5)], 2)
    in_graphs = sum(graph.events.count(("launch", "all_reduce")) for graph in decode["replay"])
    total = 2 * LAYERS + 1  # the embedding has one too
    assert (in_graphs, decode["launch"].count("all_reduce")) == ((total - 2, 2) if captured else (0, total))


@pytest.mark.parametrize(("pinned", "memory"), [(True, "pinned"), (False, "pageable")])
def test_offloaded_pages_move_through_pinned_memory(cuda, tmp_path, pinned, memory):
    paths = replace(ALL_FAST_PATHS, graphs=False, pinned_pages=pinned)
    pages = start(tmp_path, paths, max_step_tokens=16).core.runner.kv_cache.pages
    cuda.take_events()
    pages.write(1, pages.read(0))
    assert cuda.take_events()["transfer"] == [memory, memory]


def test_the_stand_in_notices_each_kind_of_sync(cuda):
    on_gpu = torch.zeros(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        on_gpu.add_(1).sum()
        assert not host_work_in_captures(cuda)
        on_gpu[0].item()
        on_gpu.tolist()
        on_gpu.to("cpu")
        on_gpu[[0, 2]]
        torch.tensor([1], device="cuda")
        on_gpu.copy_(torch.ones(4))
        torch.cuda.synchronize()
    assert [kind for kind, _ in host_work_in_captures(cuda)].count("sync") == 7


def test_a_gpu_that_computes_nothing_is_refused_before_the_weights_are_fetched(cuda, tmp_path):
    (write_model(tmp_path) / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=r"failed its self-check\. Logprobs differ"):
        load_core(EngineConfig(str(tmp_path)))


def test_the_engine_starts_without_graphs_if_capture_fails(
    cuda, any_answer_passes, tiny, monkeypatch, caplog
):
    @contextmanager
    def failing_capture(graph, **options):
        yield
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", failing_capture)
    model = load_model(EngineConfig(str(tiny), kv_memory=1 << 24, max_step_tokens=16), SINGLE_RANK)
    assert model.backend.fast_paths == replace(ALL_FAST_PATHS, graphs=False)
    assert re.search("without graphs.*not permitted when stream is capturing", caplog.text)


def test_an_all_reduce_that_a_replay_skips_is_noticed(cuda):
    all_reduce = CapturedAllReduce(ProcessGroup(size=2))
    all_reduce.capture()
    assert [graph.events for graph in cuda.graphs] == [[("launch", "all_reduce")]]
    with pytest.raises(StartupError, match="gave 0, and not 3"):
        all_reduce.check_replay()


def test_the_self_check_launches_every_kernel(cuda, any_answer_passes, tmp_path):
    """A new kernel must join the self-check's workload, or else the settings here that reach it."""
    source = "".join(path.read_text() for path in Path(gpu.__file__).parent.rglob("*.py"))
    kernels = {name for name in re.findall(r"@triton.jit.*\ndef (\w+)", source) if f"{name}[" in source}
    assert "_paged_attention" in kernels
    for family, native_8bit in (("qwen3_5_moe_text", True), ("llama", False)):
        model = read_model_config(write_model(tmp_path, family=family))
        check = comparison.Comparison(
            EngineConfig(str(tmp_path), quantize="int8"), tmp_path, tiny_config(model, model.shape)
        )
        check.measure(replace(ALL_FAST_PATHS, graphs=False, native_8bit=native_8bit))
    libraries = {"_scaled_dot_product_cudnn_attention", "_scaled_dot_product_flash_attention"}
    assert set(cuda.take_events()["launch"]) >= kernels | libraries
