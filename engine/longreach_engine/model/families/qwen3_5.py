"""Qwen3.5 and 3.6: gated delta rule layers between gated attention layers, with an MLP or experts."""

from dataclasses import replace

from longreach_engine.config import RecurrentShape
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families.family import Family, HFConfig, check_multiple, expert_counts, positive
from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.moe import MoESpec
from longreach_engine.model.layers.recurrent import GatedDeltaNetSpec
from longreach_engine.moe_config import MoEConfig

_RECURRENT_KEYS = (  # in the order of `RecurrentShape`'s fields
    *("linear_num_value_heads", "linear_num_key_heads"),
    *("linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"),
)


def _configure_dense(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    check_multiple(hf, "linear_num_value_heads", of="linear_num_key_heads")
    heads, key_heads, key_size, value_size, conv_width = (positive(hf, name) for name in _RECURRENT_KEYS)
    recurrent = RecurrentShape(heads, key_heads, key_size, value_size, conv_width, delta_rule=True)
    return model.with_shape(recurrent=recurrent, attention_gate=True)


def _configure_moe(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    moe = MoEConfig(
        *expert_counts(hf, "num_experts"),
        intermediate_size=hf["moe_intermediate_size"],
        layers=frozenset(range(model.shape.layers)),
        renormalize=True,
        shared_size=positive(hf, "shared_expert_intermediate_size"),
        shared_gate=True,
    )
    return _configure_dense(hf, model).with_shape(moe=moe)


DENSE = Family(
    "Qwen3_5TextConfig",
    ("Qwen3_5ForCausalLM", "Qwen3_5TextModel"),
    (*_RECURRENT_KEYS, "hidden_act", "attention_bias", "full_attention_interval"),
    AttentionSpec(qk_norm=True),
    recurrent=GatedDeltaNetSpec(),
    other_layers={"linear_attention": "recurrent"},
    configure=_configure_dense,
    restricted={
        "hidden_act": ("silu", "swish"),  # the convolution's too
        "output_gate_type": ("silu", "swish"),
        "attn_output_gate": (True,),
        "mlp_only_layers": ([],),
    },
    inert=("mtp_num_hidden_layers", "mtp_use_dedicated_embeddings", "mamba_ssm_dtype"),
    rope_settings=("mrope_section", "mrope_interleaved"),  # a text token's three positions are equal
    partial_rotary=True,
    norm_offset=1.0,
)
MOE = replace(
    DENSE,
    config_class="Qwen3_5MoeTextConfig",
    architectures=("Qwen3_5MoeForCausalLM", "Qwen3_5MoeTextModel"),
    settings=(
        *DENSE.settings,
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size", "shared_expert_intermediate_size"),
    ),
    feed_forward=MoESpec(),
    configure=_configure_moe,
    aliases={"intermediate_size": "moe_intermediate_size"},
)
