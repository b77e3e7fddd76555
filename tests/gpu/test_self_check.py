"""The start-up self-check, with each path broken in turn."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import FULL_ATTENTION
from longreach_engine.execution.cuda_graphs import DecodeGraphs
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS
from longreach_engine.kernels.gpu import kv_cache, sampling, w8a8
from longreach_engine.kernels.gpu.split_k import Task
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.startup import self_check
from longreach_engine.startup.backend import choose_backend
from longreach_engine.startup.self_check import SelfCheck, choose_fast_paths
from longreach_engine.startup.tiny_model import tiny_config
from longreach_engine.system.process_groups import ProcessGroup
from support.driving import TRITON_DEVICE
from support.models import FAMILIES, write_model

pytestmark = pytest.mark.slow

ONE_RANK = ProcessGroup()
DTYPE = "bfloat16" if TRITON_DEVICE == "cuda" else "float16"  # the interpreter multiplies bfloat16 wrongly


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), num_attention_heads=2, num_key_value_heads=1)


def config_for(folder, **settings):
    return EngineConfig(
        str(folder), device=TRITON_DEVICE, kernels="triton", dtype=DTYPE, threads=1, **settings
    )


def check_for(folder, **settings):
    model = read_model_config(folder)
    return SelfCheck(config_for(folder, **settings), folder, tiny_config(model, model.shape))


def choose(folder, ranks=ONE_RANK):
    model = read_model_config(folder)
    return choose_fast_paths(config_for(folder), folder, model, model.shape, ranks)


def wrap(monkeypatch, owner, name, change):
    """Pass each result of a function through `change`."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(original(*arguments)))


def skip_last_page(tasks, page=64):
    """Each task that ends at the edge of a page skips that page."""
    columns = Task(*tasks.T)
    columns.key_stop[(columns.key_stop % page == 0) & (columns.num_rows > 0)] -= page


def break_split_k(monkeypatch):
    def change(plan):
        skip_last_page(plan.decode_tasks)
        return plan

    wrap(monkeypatch, kv_cache, "plan_split_k", change)
    wrap(monkeypatch, kv_cache, "plan_cascade", change)


def break_cascade(monkeypatch):
    def change(plan):
        tasks = Task(*plan.prefill_tasks.T)
        on_prefix = (tasks.num_rows > 0) & (tasks.num_rows < 10) & (tasks.key_stop == tasks.position_offset)
        tasks.key_stop[on_prefix] -= 64
        return plan

    wrap(monkeypatch, kv_cache, "plan_cascade", change)


def break_graphs(monkeypatch):
    forward = DecodeGraphs.forward
    monkeypatch.setattr(DecodeGraphs, "forward", lambda graphs, plan, tokens: forward(graphs, plan, None))


def break_w8a8(monkeypatch):
    gemm = w8a8.w8a8_gemm
    monkeypatch.setattr(
        w8a8, "w8a8_gemm", lambda x, weight, scales, bias: gemm(x, weight, scales.roll(1) * 1.5, bias)
    )


def break_sampling(monkeypatch):
    wrap(monkeypatch, sampling, "_settings", lambda _: (1, 1, -1e9))


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", {"quantize": "int8"}), ("gemma3_text", {"kv_dtype": "int8", "rope": "grouped"})],
)
def test_sound_kernels_pass(tmp_path, family, settings):
    folder = write_model(tmp_path, family=family, num_attention_heads=2, num_key_value_heads=1)
    found, allowed = check_for(folder, **settings).measure(ALL_FAST_PATHS)
    assert 0 < found < allowed


@pytest.mark.parametrize("kv_dtype", ["auto", "int8"])
def test_other_sound_kernels_pass_in_bfloat16(tiny, kv_dtype):
    """The Numba kernels round at other places than the reference does, as a GPU will."""
    config = EngineConfig(str(tiny), device="cpu", kernels="numba", kv_dtype=kv_dtype, threads=1)
    model = read_model_config(tiny)
    found, allowed = SelfCheck(config, tiny, tiny_config(model, model.shape)).measure(ALL_FAST_PATHS)
    assert 0 < found < allowed / 2


@pytest.mark.parametrize(
    ("fault", "settings"),
    [(break_split_k, {}), (break_cascade, {}), (break_graphs, {}), (break_w8a8, {"quantize": "fp8"})],
)
def test_a_wrong_path_exceeds_even_the_tolerance_of_bfloat16_and_8_bits(folder, monkeypatch, fault, settings):
    def in_float16(config, *arguments, **options):
        backend = choose_backend(replace(config, dtype=DTYPE), *arguments, **options)
        backend.dtype = "bfloat16"  # which sets the tolerance
        return backend

    monkeypatch.setattr(self_check, "choose_backend", in_float16)
    fault(monkeypatch)
    found, allowed = check_for(folder, kv_dtype="int8", **settings).measure(ALL_FAST_PATHS)
    print(fault.__name__, found, allowed)
    assert found > allowed


def test_a_wrong_sampler_is_noticed(folder, monkeypatch):
    break_sampling(monkeypatch)
    assert "sampling kernel" in check_for(folder).problem_with(ALL_FAST_PATHS)


def fail_when(monkeypatch, is_broken):
    """Replace the measurement, for the tests of what is done with it."""

    def measure(check, paths):
        if is_broken(paths):
            raise RuntimeError("the real\nerror")
        return 0, 1

    monkeypatch.setattr(SelfCheck, "measure", measure)


def test_only_the_paths_that_fail_are_turned_off_and_each_is_logged(folder, monkeypatch, caplog):
    fail_when(monkeypatch, lambda paths: False)
    assert choose(folder) == ALL_FAST_PATHS
    fail_when(monkeypatch, lambda paths: paths.graphs or paths.cascade_attention)
    assert choose(folder) == replace(ALL_FAST_PATHS, graphs=False, cascade_attention=False)
    graphs, cascade = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "graphs" in graphs and "the real error" in graphs and "cascade_attention" in cascade


def test_with_no_path_left_it_refuses_with_the_real_error(folder, monkeypatch):
    fail_when(monkeypatch, lambda paths: True)
    with pytest.raises(StartupError, match="RuntimeError: the real error"):
        choose(folder)


def test_after_a_cuda_fault_nothing_else_is_tried(folder, monkeypatch):
    def synchronize():
        raise RuntimeError("a later error")

    fail_when(monkeypatch, lambda paths: paths.graphs)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(StartupError, match="the real error"):
        choose(folder)


def test_a_path_that_fails_on_another_rank_is_turned_off_here_too(folder, monkeypatch):
    votes = []
    fail_when(monkeypatch, lambda paths: paths.cascade_attention)
    theirs = choose(folder, SimpleNamespace(minimum=lambda vote: votes.append(vote) or vote))
    fail_when(monkeypatch, lambda paths: False)
    ours = choose(folder, SimpleNamespace(minimum=lambda vote: min(vote, votes.pop(0))))
    assert ours == theirs != ALL_FAST_PATHS and not votes


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tiny_model_keeps_the_heads_and_runs_every_kind_of_layer_on_all_rows(tmp_path, family):
    def kinds(shape, layers):
        return {
            (
                shape.kind(i).sliding_window == FULL_ATTENTION,
                shape.kind(i).rope,
                shape.moe and i in shape.moe.layers,
            )
            for i in range(layers)
        }

    model = read_model_config(write_model(tmp_path, family=family))
    real, tiny = model.shape, tiny_config(model, model.shape).shape
    assert kinds(tiny, tiny.layers - 1) == kinds(real, real.layers)
    assert (tiny.heads, tiny.kv_heads, tiny.head_size) == (real.heads, real.kv_heads, real.head_size)
