"""The start-up self-check, with each path broken in turn."""

from dataclasses import fields, replace
from types import SimpleNamespace

import pytest
import torch

from longreach_engine import EngineConfig, StartupError
from longreach_engine.config import FULL_ATTENTION
from longreach_engine.execution.cuda_graphs import _CapturedDecoder
from longreach_engine.execution.fast_paths import ALL_FAST_PATHS, FastPaths
from longreach_engine.execution.gpu_backend import GPUBackend
from longreach_engine.execution.gpu_runner import GPURunner
from longreach_engine.kernels.gpu import device_matrix, paged_attention, sampling, w8a8
from longreach_engine.kernels.gpu.backend import TritonKernels
from longreach_engine.kernels.gpu.library_attention import AttentionLibrary, attention_ops
from longreach_engine.kernels.gpu.skinny_gemm import SkinnyGEMM
from longreach_engine.kernels.gpu.split_k import SplitKPlan, Task
from longreach_engine.kernels.pinned_pool import PinnedPool
from longreach_engine.kernels.reference import TorchLayers
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.config import QuantizationScheme
from longreach_engine.startup.backend import choose_backend
from longreach_engine.startup.self_check import comparison, fallback
from longreach_engine.startup.self_check.comparison import Comparison
from longreach_engine.startup.self_check.fallback import choose_fast_paths
from longreach_engine.startup.self_check.tiny_model import tiny_config
from longreach_engine.system.process_groups import SINGLE_RANK, ParallelState
from support.driving import TRITON_DEVICE
from support.models import FAMILIES, write_model

pytestmark = pytest.mark.slow

ON_GPU = TRITON_DEVICE == "cuda"
DTYPE = "bfloat16" if ON_GPU else "float16"  # the interpreter multiplies bfloat16 wrongly
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), **HEADS)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """Torch stands in for two kernels that have a program for each token, and for the GPU's libraries."""
    if ON_GPU:
        return
    for name in ("_norm", "gated_linear"):
        monkeypatch.setattr(TritonKernels, name, getattr(TorchLayers, name))
    flash = AttentionLibrary("flash", attention_ops(torch.device("cpu"))["flash"])
    monkeypatch.setattr(
        GPUBackend,
        "usable_libraries",
        lambda _, cache: [flash] if cache.is_full_attention else [],
    )


def config_for(folder, **settings):
    defaults = {"device": TRITON_DEVICE, "kernels": "triton", "dtype": DTYPE, "threads": 1}
    return EngineConfig(str(folder), **defaults | settings)


def comparison_for(folder, **settings):
    model = read_model_config(folder)
    return Comparison(config_for(folder, **settings), folder, tiny_config(model, model.shape))


def choose(folder, parallel=SINGLE_RANK, **settings):
    model = read_model_config(folder)
    return choose_fast_paths(config_for(folder, **settings), folder, model, model.shape, parallel)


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

    wrap(monkeypatch, paged_attention, "plan_split_k", change)
    wrap(monkeypatch, paged_attention, "plan_cascade", change)


def break_cascade(monkeypatch):
    def change(plan):
        tasks = Task(*plan.prefill_tasks.T)
        on_prefix = (tasks.num_rows > 0) & (tasks.num_rows < 10) & (tasks.key_stop == tasks.position_offset)
        tasks.key_stop[on_prefix] -= 64
        return plan

    wrap(monkeypatch, paged_attention, "plan_cascade", change)


def break_graphs(monkeypatch):
    """A graph of four decodes gives what it gave at its first replay."""
    begin, first = _CapturedDecoder.begin, {}

    def stale_begin(decoder, context):
        hidden = begin(decoder, context)
        return first.setdefault(4, hidden.clone()).clone() if len(hidden) == 4 else hidden

    monkeypatch.setattr(_CapturedDecoder, "begin", stale_begin)


def break_mixed_graphs(monkeypatch):
    def change(plan):
        tasks = Task(*plan.prefill_tasks.T)
        tasks.key_start[(tasks.num_rows >= 10) & (tasks.key_start == 0)] = 64
        return plan

    wrap(monkeypatch, SplitKPlan, "padded", change)


def break_async_scheduling(monkeypatch):
    forward = GPURunner._forward
    monkeypatch.setattr(GPURunner, "_forward", lambda runner, plan, tokens=None: forward(runner, plan))


def break_libraries(monkeypatch):
    wrap(monkeypatch, AttentionLibrary, "attend", lambda result: (result[0], result[1] * 1.44))  # in base 2


def break_skinny_gemm(monkeypatch):
    gemv = SkinnyGEMM.gemv
    monkeypatch.setattr(SkinnyGEMM, "gemv", lambda layer, x, norm, residual: gemv(layer, x, norm, None))


def break_w8a8(monkeypatch):
    def with_wrong_scales(x, weight, scales, bias):
        return x @ (weight.float() * scales.roll(1)[:, None] * 1.5).to(x.dtype).T

    monkeypatch.setattr(w8a8, "w8a8_gemm", with_wrong_scales)


def break_pinned_pages(monkeypatch):
    """The pool hands out a buffer that is still in use."""
    taken = []
    wrap(monkeypatch, PinnedPool, "take", lambda data: taken.append(data) or taken[len(taken) - 1 & ~1])


FAULTS = {
    "split-K": (break_split_k, {}),
    "graphs": (break_graphs, {}),
    "mixed_graphs": (break_mixed_graphs, {}),
    "async_scheduling": (break_async_scheduling, {}),
    "cascade_attention": (break_cascade, {}),
    "attention_libraries": (break_libraries, {"kv_dtype": "auto"}),
    "skinny_gemm": (break_skinny_gemm, {}),
    "native_8bit": (break_w8a8, {"quantize": "int8"}),
    "pinned_pages": (break_pinned_pages, {"host_cache": 1 << 30}),
}


def test_every_fast_path_has_a_fault_here():
    assert {field.name for field in fields(FastPaths)} <= {
        *FAULTS,
        "tensor_parallel_graphs",
        "dependent_launch",
    }


@pytest.mark.parametrize("path", FAULTS)
def test_a_wrong_path_exceeds_even_the_tolerance_of_bfloat16_and_8_bits(folder, monkeypatch, path):
    def in_float16(config, *arguments, **options):
        backend = choose_backend(replace(config, dtype=DTYPE), *arguments, **options)
        backend.dtype = "bfloat16"  # which sets the tolerance
        return backend

    monkeypatch.setattr(comparison, "choose_backend", in_float16)
    fault, settings = FAULTS[path]
    fault(monkeypatch)
    found, allowed = comparison_for(folder, **{"kv_dtype": "int8"} | settings).measure(ALL_FAST_PATHS)
    assert found > allowed


def test_a_quantized_checkpoint_has_the_quantized_kernels_checked(folder, monkeypatch):
    wrap(monkeypatch, device_matrix, "_coding", lambda coding: (coding[0], coding[1] // 2))
    model = replace(read_model_config(folder), quantization=QuantizationScheme("gptq", frozenset({4})))
    with pytest.raises(StartupError, match="Logprobs differ"):
        choose_fast_paths(config_for(folder), folder, model, model.shape, SINGLE_RANK)


def test_a_wrong_sampler_is_noticed(folder, monkeypatch):
    wrap(monkeypatch, sampling, "_settings", lambda _: (1, 1, -1e9))
    with pytest.raises(StartupError, match="sampling kernel"):
        comparison_for(folder).check(ALL_FAST_PATHS)


@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["llama"])
@pytest.mark.parametrize(
    "settings",
    [{"host_cache": 1 << 30}, *[{"quantize": "int8", "kv_dtype": "int8", "rope": "grouped"}] * ON_GPU],
)
def test_sound_kernels_pass(tmp_path, family, settings):
    comparison_for(write_model(tmp_path, family=family, **HEADS), **settings).check(ALL_FAST_PATHS)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"quantize": "int8", "rope": "none"}),
        ("gemma3_text", {"kv_dtype": "int8", "rope": "grouped"}),
        ("granite", {"rope": "yarn", "rope_factor": 2}),
    ],
)
def test_other_sound_kernels_pass_in_bfloat16(tmp_path, family, settings):
    """The Numba kernels round at other places than the reference does, as a GPU will."""
    folder, on_cpu = write_model(tmp_path, family=family), {"device": "cpu", "kernels": "numba"}
    found, allowed = comparison_for(folder, dtype="bfloat16", **on_cpu | settings).measure(ALL_FAST_PATHS)
    assert 0 < found < allowed / 2


def fail_when(monkeypatch, is_broken):
    """Replace the measurement, for the tests of what is done with it."""

    def measure(check, paths):
        if is_broken(paths):
            raise RuntimeError("the real\nerror")
        return 0, 1

    monkeypatch.setattr(Comparison, "measure", measure)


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


@pytest.mark.parametrize("failing", ["cascade", "capture", "replay"])
def test_a_path_that_fails_on_another_rank_is_turned_off_here_too(folder, monkeypatch, failing):
    def run_rank(is_faulty, minimum):
        calls = []

        def call(name):
            calls.append(name)
            if is_faulty and name == failing:
                raise RuntimeError(name)

        all_reduce = SimpleNamespace(capture=lambda: call("capture"), check_replay=lambda: call("replay"))
        monkeypatch.setattr(fallback, "CapturedAllReduce", lambda group: all_reduce)
        fail_when(monkeypatch, lambda paths: is_faulty and failing == "cascade" and paths.cascade_attention)
        return choose(folder, ParallelState(SimpleNamespace(minimum=minimum)), tensor_parallel=2), calls

    votes = []
    theirs = run_rank(True, lambda vote: votes.append(vote) or vote)
    paths, calls = ours = run_rank(False, lambda vote: min(vote, votes.pop(0)))
    assert ours == theirs and not votes
    lost = "cascade_attention" if failing == "cascade" else "tensor_parallel_graphs"
    assert paths == replace(ALL_FAST_PATHS, **{lost: False})
    assert ("replay" in calls) == (failing != "capture")  # it would wait for the rank that has no graph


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
