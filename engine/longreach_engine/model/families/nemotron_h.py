"""Nemotron-H and Nemotron 3: each layer is just one of Mamba-2, attention without RoPE, an MLP or experts."""

from dataclasses import replace

from longreach_engine.config import RecurrentShape
from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families.family import Family, HFConfig, check_multiple, expert_counts, positive
from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.moe import NEMOTRON_H_MOE
from longreach_engine.model.layers.recurrent import Mamba2Spec
from longreach_engine.moe_config import MoEConfig

# In the order of `RecurrentShape`'s fields
_RECURRENT_KEYS = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")


def _configure(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    check_multiple(hf, "mamba_num_heads", of="n_groups")
    heads, groups, state_size, head_size, conv_width = (positive(hf, name) for name in _RECURRENT_KEYS)
    limits, types = hf["time_step_limit"], hf["layer_types"]
    if len(limits) != 2 or not 0 <= limits[0] <= limits[1]:
        raise ValueError(f"time_step_limit is {limits}; it must be a lower and an upper limit, from 0 up.")
    return replace(model, conv_bias=hf["use_conv_bias"], dt_limits=(limits[0], limits[1])).with_shape(
        recurrent=RecurrentShape(heads, groups, state_size, head_size, conv_width, delta_rule=False),
        mlp_sizes=tuple(hf["intermediate_size"] if each == "mlp" else 0 for each in types),
        moe=_moe_config(hf) if "moe" in types else None,
        gated_mlp=False,
        tied=False,  # whatever the config says, as in transformers
    )


def _moe_config(hf: HFConfig) -> MoEConfig:
    return MoEConfig(
        *expert_counts(hf, "n_routed_experts"),
        intermediate_size=positive(hf, "moe_intermediate_size"),
        layers=frozenset(layer for layer, each in enumerate(hf["layer_types"]) if each == "moe"),
        renormalize=hf["norm_topk_prob"],
        scoring="sigmoid",
        routed_scale=positive(hf, "routed_scaling_factor"),
        shared_size=positive(hf, "moe_shared_expert_intermediate_size"),
    )


FAMILY = Family(
    "NemotronHConfig",
    ("NemotronHForCausalLM", "NemotronHModel"),
    (
        *_RECURRENT_KEYS,
        *("layers_block_type", "hybrid_override_pattern", "layer_norm_epsilon", "mlp_hidden_act"),
        *("use_conv_bias", "time_step_limit", "n_routed_experts", "num_local_experts", "num_experts_per_tok"),
        *("moe_intermediate_size", "moe_shared_expert_intermediate_size"),
        *("norm_topk_prob", "routed_scaling_factor"),
        *("mamba_n_groups", "mamba_d_conv", "mamba_dt_limit", "mamba_conv_bias"),  # older spellings
    ),
    AttentionSpec(module="mixer", pre_norm="norm"),
    NEMOTRON_H_MOE,
    recurrent=Mamba2Spec(),
    other_layers={"linear_attention": "recurrent", "mlp": "none", "moe": "none"},
    configure=_configure,
    aliases={"rms_norm_eps": "layer_norm_epsilon", "hidden_act": "mlp_hidden_act"},
    restricted={
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), (False,)),
        **dict.fromkeys(("n_group", "topk_group", "n_shared_experts"), (1,)),
        "moe_latent_size": (),
    },
    inert=(
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual", "hidden_dropout"),
        *("mamba_dt_min", "mamba_dt_max", "mamba_dt_init_floor", "expand", "mamba_expand", "norm_eps"),
        *("chunk_size", "mamba_chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32"),
        *("num_logits_to_keep", "moe_shared_expert_overlap"),
        *("num_nextn_predict_layers", "mtp_layers_block_type", "mtp_hybrid_override_pattern"),
    ),
    has_rope=False,
)
