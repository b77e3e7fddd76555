"""The families that differ from Llama by little more than a row."""

from longreach_engine.model.config import ModelConfig
from longreach_engine.model.families.family import Family, HFConfig, expert_counts
from longreach_engine.model.layers.attention import AttentionSpec
from longreach_engine.model.layers.mlp import MLPSpec
from longreach_engine.model.layers.moe import MoESpec
from longreach_engine.moe_config import MoEConfig

_LLAMA_KEYS = ("hidden_act", "attention_bias", "mlp_bias")
_QWEN_KEYS = ("hidden_act", "sliding_window", "use_sliding_window")
_EXPERT_KEYS = (
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("norm_topk_prob", "decoder_sparse_step", "mlp_only_layers"),
)


def _configure_qwen3_moe(hf: HFConfig, model: ModelConfig) -> ModelConfig:
    if not hf.get("num_experts"):
        return model
    step = hf["decoder_sparse_step"]
    layers = frozenset(range(step - 1, hf["num_hidden_layers"], step)) - set(hf["mlp_only_layers"])
    count, top_k = expert_counts(hf, "num_experts")
    return model.with_shape(
        moe=MoEConfig(count, top_k, hf["moe_intermediate_size"], layers, hf["norm_topk_prob"])
    )


FAMILIES = {  # by `model_type`
    "llama": Family("LlamaConfig", ("LlamaForCausalLM", "LLaMAForCausalLM", "LlamaModel"), _LLAMA_KEYS),
    "mistral": Family(
        "MistralConfig", ("MistralForCausalLM", "MistralModel"), ("hidden_act", "sliding_window")
    ),
    "qwen2": Family(
        "Qwen2Config",
        ("Qwen2ForCausalLM", "Qwen2Model"),
        (*_QWEN_KEYS, "max_window_layers"),
        AttentionSpec(qkv_bias=True),
    ),
    "qwen3": Family(
        "Qwen3Config",
        ("Qwen3ForCausalLM", "Qwen3Model"),
        (*_QWEN_KEYS, "max_window_layers", "attention_bias"),
        AttentionSpec(qk_norm=True),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeConfig",
        ("Qwen3MoeForCausalLM", "Qwen3MoeModel"),
        (*_QWEN_KEYS, *_EXPERT_KEYS, "attention_bias"),
        AttentionSpec(qk_norm=True),
        MoESpec(),
        configure=_configure_qwen3_moe,
        inert=("max_window_layers",),
        mixed_layers=False,
    ),
    "phi3": Family(
        "Phi3Config",
        ("Phi3ForCausalLM", "Phi3Model"),
        ("hidden_act", "sliding_window"),
        AttentionSpec(fused_qkv=True),
        MLPSpec(fused_gate_up=True),
        partial_rotary=True,
        mixed_layers=False,
    ),
    "smollm3": Family(
        "SmolLM3Config",
        ("SmolLM3ForCausalLM", "SmolLM3Model"),
        (*_LLAMA_KEYS, "sliding_window", "use_sliding_window", "no_rope_layers", "no_rope_layer_interval"),
    ),
    "granite": Family(
        "GraniteConfig",
        ("GraniteForCausalLM", "GraniteModel"),
        (
            *_LLAMA_KEYS,
            "embedding_multiplier",
            "residual_multiplier",
            "attention_multiplier",
            "logits_scaling",
        ),
    ),
    "gemma3_text": Family(
        "Gemma3TextConfig",
        ("Gemma3ForCausalLM", "Gemma3TextModel"),
        (
            *("hidden_activation", "attention_bias", "query_pre_attn_scalar", "rope_local_base_freq"),
            *("sliding_window", "sliding_window_pattern"),
        ),
        AttentionSpec(qk_norm=True, post_norm="post_attention_layernorm"),
        MLPSpec(pre_norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
        restricted={
            "attn_logit_softcapping": (),
            "final_logit_softcapping": (),
            "use_bidirectional_attention": (False,),
        },
        norm_offset=1.0,
        scaled_embedding=True,
    ),
}
