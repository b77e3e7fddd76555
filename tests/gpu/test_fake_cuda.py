"""The engine's CUDA-only branches, at Llama-3.1-8B's width, on a stand-in for the GPU."""

import pytest
import torch
from transformers import LlamaConfig

from longreach_engine import EngineConfig, StartupError
from longreach_engine.startup.core import build_core, load_core
from longreach_engine.startup.model import build_model
from longreach_engine.startup.tiny_model import RandomWeights
from longreach_engine.system.process_groups import SINGLE_RANK
from support.driving import Driver
from support.fake_cuda import FakeCUDA
from support.models import token_ids

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")]

LAYERS = 2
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


def start(folder, **settings):
    shape = WIDTH | {"vocab_size": 128256, "num_hidden_layers": LAYERS, "max_position_embeddings": 16384}
    LlamaConfig(**shape).save_pretrained(folder)
    defaults = {"kv_memory": 1 << 30, "step_time": 3600, "speculation": "none", "max_running": 8}
    config = EngineConfig(str(folder), **defaults | settings)
    model = build_model(config, SINGLE_RANK, folder, lambda *_: FakeWeights(0))
    assert (model.info.device, model.info.dtype) == ("cuda", "bfloat16")
    return Driver(build_core(config, model))


def counts_by_step(cuda, driver, prompts, max_tokens, **sampling):
    cuda.take_counts()
    for prompt in prompts:
        driver.add(prompt, max_tokens, logprobs=None, **sampling)
    steps = []
    while not driver.core.scheduler.idle:
        driver.step()
        steps.append(cuda.take_counts())
    assert not driver.errors
    return steps


def syncs_in_captures(cuda):
    return [name for graph in cuda.graphs for kind, name in graph.events if kind == "sync"]


@pytest.mark.parametrize(
    ("settings", "launches_per_layer"),
    [({}, 11), ({"quantize": "fp8", "kv_dtype": "int8"}, 13)],
    ids=["bfloat16", "8-bit"],
)
def test_captures_hold_no_sync_and_a_decode_step_is_one_replay(cuda, tmp_path, settings, launches_per_layer):
    driver, document = start(tmp_path, **settings), token_ids(9000)
    assert cuda.graphs and not syncs_in_captures(cuda)
    assert max(len(graph.events) for graph in cuda.graphs) <= launches_per_layer * LAYERS + 4

    for prompts in ([document], [document + token_ids(20, seed) for seed in range(4)]):
        steps = counts_by_step(cuda, driver, prompts, 6)
        assert all(step["sync"] == 1 for step in steps)  # the wait for the step's own result
        assert all(step["launch"] <= 20 * LAYERS + 20 for step in steps)
        for step in steps[-4:-1]:
            assert step["replay"] == 1 and step["launch"] <= 10


def test_the_stand_in_notices_each_kind_of_sync(cuda):
    on_gpu = torch.zeros(4, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        on_gpu.add_(1).sum()
        assert not syncs_in_captures(cuda)
        (
            on_gpu[0].item(),
            on_gpu.tolist(),
            on_gpu.to("cpu"),
            on_gpu.copy_(torch.ones(4)),
            torch.cuda.synchronize(),
        )
    assert len(syncs_in_captures(cuda)) == 5


def test_a_gpu_that_computes_nothing_is_refused_before_the_weights_are_fetched(cuda, tmp_path):
    LlamaConfig(**WIDTH, num_hidden_layers=LAYERS).save_pretrained(tmp_path)  # with no weights to find
    with pytest.raises(StartupError, match="failed its self-check. Logprobs differ"):
        load_core(EngineConfig(str(tmp_path)))
