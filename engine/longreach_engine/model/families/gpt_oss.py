"""gpt-oss: attention sinks, alternating sliding and full layers, and experts with biases."""

from dataclasses import replace

from longreach_engine.kernels.interface import ClampedSwiGLU
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families.family import Family, HFConfig, expert_counts, positive
from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.moe import GPT_OSS_MOE
from longreach_engine.moe_config import MoEConfig


def _configure(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    moe = MoEConfig(
        *expert_counts(hf, "num_local_experts"),
        intermediate_size=hf["intermediate_size"],
        layers=frozenset(range(model.shape.layers)),
        renormalize=True,
    )
    activation = ClampedSwiGLU(positive(hf, "swiglu_alpha"), positive(hf, "swiglu_limit"))
    return replace(model, activation=activation, attention_sinks=True).with_shape(moe=moe)


FAMILY = Family(
    "GptOssConfig",
    ("GptOssForCausalLM", "GptOssModel"),
    (
        *("hidden_act", "attention_bias", "sliding_window", "swiglu_alpha", "swiglu_limit"),
        *("num_local_experts", "num_experts", "num_experts_per_tok"),
    ),
    AttentionSpec(),
    GPT_OSS_MOE,
    configure=_configure,
    restricted={"hidden_act": ("silu", "swish")},
    inert=("experts_per_token", "initial_context_length"),  # they repeat other keys, for OpenAI's own code
)
