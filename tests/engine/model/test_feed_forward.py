"""Each family's feed-forward part against transformers' own modules, whole and in shards."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier

import pytest
import torch
import transformers

from longreach_engine.config import ModelShape
from longreach_engine.kernels.interface import ClampedSwiGLU
from longreach_engine.kernels.reference import ReferenceKernels
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.layers.moe import GPT_OSS_MOE, NEMOTRON_H_MOE, MoESpec
from longreach_engine.model.layers.parallel_moe import ParallelMoESpec
from longreach_engine.model.loader import WeightLoader
from longreach_engine.moe_config import MoEConfig
from longreach_engine.system.process_groups import ProcessGroup

pytestmark = pytest.mark.slow

HIDDEN, EPSILON = 64, 1e-5
MOE = MoEConfig(6, 2, 32, frozenset([0]), renormalize=True)
SHAPE = ModelShape(1, HIDDEN, 96, 2, 2, 32, 100, True, moe=MOE)


def with_norm(module, name="mlp", norm_name="post_attention_layernorm"):
    parts = torch.nn.ModuleDict({name: module, norm_name: torch.nn.RMSNorm(HIDDEN, EPSILON)})

    def forward(x):
        output = module(parts[norm_name](x))
        return x + (output[0] if isinstance(output, tuple) else output)

    return parts, forward


def qwen3_5():
    from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeSparseMoeBlock

    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}
    hf = transformers.Qwen3_5MoeTextConfig(hidden_size=HIDDEN, num_experts=6, num_experts_per_tok=2, **sizes)
    shape = replace(SHAPE, moe=replace(MOE, shared_size=48, shared_gate=True))
    return MoESpec(), shape, "silu", *with_norm(Qwen3_5MoeSparseMoeBlock(hf))


def gpt_oss():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    experts = {"num_local_experts": 6, "num_experts_per_tok": 2}
    hf = transformers.GptOssConfig(hidden_size=HIDDEN, intermediate_size=32, swiglu_limit=1.5, **experts)
    return GPT_OSS_MOE, SHAPE, ClampedSwiGLU(hf.swiglu_alpha, 1.5), *with_norm(GptOssMLP(hf))


def nemotron_h():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMoE

    sizes = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 64}
    routing = {"n_routed_experts": 6, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5}
    module = NemotronHMoE(transformers.NemotronHConfig(hidden_size=HIDDEN, **sizes, **routing))
    moe = replace(MOE, scoring="sigmoid", routed_scale=2.5, shared_size=64)
    shape = replace(SHAPE, moe=moe, gated_mlp=False)
    return NEMOTRON_H_MOE, shape, "relu2", *with_norm(module, "mixer", "norm")


def nemotron_h_dense():
    from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMLP

    module = NemotronHMLP(transformers.NemotronHConfig(hidden_size=HIDDEN, intermediate_size=96))
    shape = replace(SHAPE, moe=None, gated_mlp=False)
    return NEMOTRON_H_MOE, shape, "relu2", *with_norm(module, "mixer", "norm")


class NoAttention(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return torch.zeros_like(hidden_states), None


def gemma4(experts=True):
    from transformers.models.gemma4.modeling_gemma4 import Gemma4TextDecoderLayer

    moe = {"enable_moe_block": experts, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 128, "hidden_size_per_layer_input": 0}
    layer = Gemma4TextDecoderLayer(transformers.Gemma4TextConfig(rms_norm_eps=EPSILON, **sizes, **moe), 0)
    layer.self_attn = NoAttention()
    layer.input_layernorm = layer.post_attention_layernorm = torch.nn.Identity()
    del layer.layer_scalar
    layer.layer_scalar = 1.0
    shape = replace(SHAPE, moe=MOE if experts else None, mlp_sizes=(128,))
    return ParallelMoESpec(), shape, "gelu", layer, layer


def gemma4_dense():
    return gemma4(experts=False)


def randomize(module, unstack):
    """Returns the tensors, with stacked experts split as the checkpoint's reader splits them."""
    torch.manual_seed(0)
    tensors = {}
    for name, tensor in module.state_dict(prefix="model.layers.0.").items():
        is_scale = "norm" in name or "scale" in name
        values = torch.rand_like(tensor) + 0.5 if is_scale else torch.randn_like(tensor) / 8
        tensor.copy_(values.bfloat16())
        if tensor.ndim == 3 and unstack:
            stem, last = name.rsplit(".", 1)
            projections = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
            for projection, stacked in zip(projections, tensor.chunk(len(projections), 1), strict=True):
                tensors |= {f"{stem}.{i}.{projection}.weight": each for i, each in enumerate(stacked)}
        else:
            tensors[name] = tensor
    return tensors


class UnreadWeights(dict):
    def take(self, name, *shape):
        assert self[name].shape == shape
        return self.pop(name)

    take_matrix = take


@dataclass(frozen=True)
class ThreadGroup(ProcessGroup):
    """Its ranks are threads, and its handle is a barrier and a list."""

    def all_reduce(self, values):
        barrier, shares = self.handle
        shares[self.rank] = values
        barrier.wait()
        total = sum(shares)
        barrier.wait()
        return total


@pytest.mark.parametrize(
    ("backend", "ranks", "quantization", "tolerance"),
    [
        ("reference", 1, "none", 1e-5),
        ("reference", 2, "none", 1e-5),
        ("reference", 2, "int8", 0.04),
        ("numba", 1, "none", 0.015),
        ("numba", 2, "int8", 0.04),
    ],
)
@pytest.mark.parametrize("family", [qwen3_5, gpt_oss, nemotron_h, nemotron_h_dense, gemma4, gemma4_dense])
def test_the_part_matches_transformers(family, backend, ranks, quantization, tolerance):
    spec, shape, activation, module, their_forward = family()
    tensors = randomize(module, unstack=spec is not GPT_OSS_MOE)
    config = ModelConfig("", shape, [], activation, EPSILON, 0.0, False, False, 1.0, 1.0, frozenset())
    x, handle = torch.randn(24, HIDDEN), (Barrier(ranks, timeout=300), [None] * ranks)
    if backend == "numba":
        from longreach_engine.kernels.cpu.backend import NumbaKernels

        kernels, rows = NumbaKernels(shape, threads=2), x.numpy().copy
    else:
        kernels, rows = ReferenceKernels(shape, torch.float32), x.clone

    def load(rank):
        weights = UnreadWeights(tensors)
        part = spec.load(
            WeightLoader(config, weights, kernels, ThreadGroup(rank, ranks, handle), quantization), 0
        )
        assert not weights
        return part

    with ThreadPoolExecutor(ranks) as threads:
        results = list(threads.map(lambda part: part.forward(rows()), map(load, range(ranks))))
    with torch.no_grad():
        expected = their_forward(x[None]).view_as(x) - x
    for result in results:
        error = torch.as_tensor(result) - x - expected
        assert (error.norm(dim=1) <= tolerance * expected.norm(dim=1)).all()
