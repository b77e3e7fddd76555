"""GGUF's architectures: each one's family, its `config.json`, and how its tensors differ from Llama's."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from gguf import Keys

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.gguf.file import GGUFFile
from longreach_engine.model.checkpoint.gguf.rope import DEFAULT_BASE, rope_parameters
from longreach_engine.model.checkpoint.gguf.settings import Settings
from longreach_engine.model.families.family import HFConfig

logger = logging.getLogger(__name__)

# These change the arithmetic, unless they have the value here or the architecture reads them.
_RESTRICTED = {
    "attention.causal": True,
    "hidden_activation": None,
    **dict.fromkeys(("expert_count", "pooling_type", "attention.max_alibi_bias", "attention.clamp_kqv"), 0),
    **dict.fromkeys(("attention.scale", "attn_logit_softcapping", "final_logit_softcapping"), 0),
    **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
}
_INERT = (  # the tensors' shapes show these, or they do not change the logits of text
    *("vocab_size", "attention.value_length", "attention.value_length_swa", "rope.dimension_count_swa"),
    *("rope.dimension_sections", "rope.scaling.finetuned", "expert_used_count"),
    *("full_attention_interval", "attention.recurrent_layers", "attention.layer_norm_epsilon"),
)
_ROTATED_WEIGHTS = "prism.hadamard."  # such a file needs its activations to be transformed


@dataclass(frozen=True)
class Architecture:
    model_type: str
    # From the config that every architecture has, the settings that this one adds or replaces
    configure: Callable[[Settings, HFConfig], HFConfig] = lambda settings, config: {}
    _: KW_ONLY
    names: Mapping[str, str] = field(default_factory=dict)  # of a block's tensors, where they are not Llama's
    interleaved_rope: bool = False  # whether the dimensions that RoPE pairs were made neighbours


def find_architecture(file: GGUFFile) -> Architecture:
    name = file.metadata.get(Keys.General.ARCHITECTURE)
    if file.metadata.get(Keys.General.TYPE, "model") != "model" or name == "clip":
        kind = file.metadata.get(Keys.General.TYPE, "mmproj")
        raise StartupError(f"{file.path} has general.type = {kind!r}. Name the language model's own file.")
    if name not in ARCHITECTURES:
        raise StartupError(
            f"{file.path} has the architecture {name!r}, which is not supported. "
            f"From GGUF, Longreach runs {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[name]


def config_json(file: GGUFFile) -> HFConfig:
    architecture = find_architecture(file)
    settings = Settings(file)
    config = {"model_type": architecture.model_type, **_common(settings)}
    config |= architecture.configure(settings, config)
    if rotated := [key for key in file.metadata if key.startswith(_ROTATED_WEIGHTS)]:
        raise StartupError(f"{file.path} has {rotated[0]}, which is not supported.")
    for key, allowed in _RESTRICTED.items():
        if settings.is_unread(key) and settings[key] != allowed:
            raise settings.unsupported(key)
    for key in _INERT:
        settings.get(key)
    if settings.unread:
        logger.warning("Ignoring these unknown keys of %s: %s.", file.path, sorted(settings.unread))
    return config


def _common(settings: Settings) -> HFConfig:
    if not settings.has("token_embd.weight"):
        raise ValueError("it lacks the tensor token_embd.weight")
    hidden_size, heads = settings["embedding_length"], max(settings.by_layer("attention.head_count"))
    head_size = settings.get("attention.key_length") or hidden_size // heads
    config = {
        "num_hidden_layers": settings.layers,
        "hidden_size": hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": max(settings.by_layer("attention.head_count_kv", heads)),
        "head_dim": head_size,
        "vocab_size": settings.file.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not settings.has("output.weight"),
        "max_position_embeddings": settings["context_length"],
        "rms_norm_eps": settings.get("attention.layer_norm_rms_epsilon")
        or settings["attention.layer_norm_epsilon"],
        "rope_parameters": rope_parameters(settings, head_size),
        "eos_token_id": None,  # or else transformers' default for the family would end a reply
        "pad_token_id": None,
    }
    if size := max(settings.by_layer("feed_forward_length", 0)):
        config["intermediate_size"] = size
    if any(name.endswith(".attn_output.bias") for name in settings.file.tensors):
        config["attention_bias"] = True
    if any(name.endswith(".ffn_down.bias") for name in settings.file.tensors):
        config["mlp_bias"] = True
    return config


def _layers_with(settings: Settings, tensor: str) -> list[bool]:
    return [settings.has(f"blk.{layer}.{tensor}.weight") for layer in range(settings.layers)]


def _sliding_layers(settings: Settings, period: int) -> HFConfig:
    """The pattern is a flag for each layer, or the distance between the layers that attend in full."""
    window, pattern = (settings.get(f"attention.sliding_window{end}") for end in ("", "_pattern"))
    if not isinstance(pattern, list):
        pattern = [(layer + 1) % (pattern or period) for layer in range(settings.layers)]
    types = ["sliding_attention" if window and each else "full_attention" for each in pattern]
    return {"layer_types": types[: settings.layers]} | ({"sliding_window": window} if window else {})


def _experts(settings: Settings) -> HFConfig:
    return {
        "num_experts": settings["expert_count"],
        "num_experts_per_tok": settings["expert_used_count"],
        "moe_intermediate_size": max(settings.by_layer("expert_feed_forward_length")),
    }


def _qwen3_moe(settings: Settings, config: HFConfig) -> HFConfig:
    dense = [layer for layer, sparse in enumerate(_layers_with(settings, "ffn_gate_inp")) if not sparse]
    return _experts(settings) | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _smollm3(settings: Settings, config: HFConfig) -> HFConfig:
    """Without a pattern, every fourth layer has no RoPE, which is also transformers' default."""
    pattern = settings.get("attention.rope_pattern")
    return {"no_rope_layers": list(map(int, pattern))} if pattern else {}


def _phi3(settings: Settings, config: HFConfig) -> HFConfig:
    original = settings.get("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = settings.get("attention.sliding_window") or None
    return {"sliding_window": window, "original_max_position_embeddings": original}


def _granite(settings: Settings, config: HFConfig) -> HFConfig:
    if settings.get("rope.scaling.finetuned") is False:  # here it means that there is no RoPE
        raise settings.unsupported("rope.scaling.finetuned")
    return {
        "attention_multiplier": settings.get("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": settings.get("embedding_scale") or 1.0,
        "residual_multiplier": settings.get("residual_scale") or 1.0,
        "logits_scaling": settings.get("logit_scale") or 1.0,
    }


def _mistral3(settings: Settings, config: HFConfig) -> HFConfig:
    """Mistral Small 3 has this architecture too, without Ministral's scaling of queries."""
    if not (beta := settings.get("attention.temperature_scale")):
        return {"model_type": "mistral", "sliding_window": None}
    return {"rope_parameters": config["rope_parameters"] | {"llama_4_scaling_beta": beta}}


def _gemma(settings: Settings, config: HFConfig) -> HFConfig:
    sliding = {"rope_type": "default", "rope_theta": settings.get("rope.freq_base_swa", DEFAULT_BASE)}
    rope = {"full_attention": config["rope_parameters"], "sliding_attention": sliding}
    return _sliding_layers(settings, period=6) | {"rope_parameters": rope}


def _gemma3(settings: Settings, config: HFConfig) -> HFConfig:
    """The file lacks the queries' scale. It goes by the head size in all but the 27B model, of 62 layers."""
    is_27b = settings.layers == 62
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return _gemma(settings, config) | {"query_pre_attn_scalar": scalar}


def _gemma4(settings: Settings, config: HFConfig) -> HFConfig:
    own = _gemma(settings, config)
    kv_heads = dict(zip(own["layer_types"], settings.by_layer("attention.head_count_kv"), strict=True))
    full, sizes = own["layer_types"].index("full_attention"), settings.by_layer("feed_forward_length")
    if settings.get("expert_count"):
        own |= _experts(settings) | {"enable_moe_block": True}
        own["top_k_experts"] = own.pop("num_experts_per_tok")
    return own | {
        "head_dim": settings["attention.key_length_swa"],
        "global_head_dim": config["head_dim"],
        "num_key_value_heads": kv_heads["sliding_attention"],
        "num_global_key_value_heads": kv_heads["full_attention"],
        "attention_k_eq_v": _layers_with(settings, "attn_k")[full] > _layers_with(settings, "attn_v")[full],
        "intermediate_size": sizes[0],
        "use_double_wide_mlp": sizes[-1] != sizes[0],
        "num_kv_shared_layers": settings.get("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": settings.get("final_logit_softcapping") or None,
    }


def _gpt_oss(settings: Settings, config: HFConfig) -> HFConfig:
    """Earlier files do not say that its YaRN ramp is not truncated."""
    experts, rope = _experts(settings), config["rope_parameters"]
    return _sliding_layers(settings, period=2) | {
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "intermediate_size": experts["moe_intermediate_size"],
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


def _qwen35(settings: Settings, config: HFConfig) -> HFConfig:
    heads, is_recurrent = settings["ssm.time_step_rank"], _layers_with(settings, "ssm_out")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in is_recurrent],
        "partial_rotary_factor": config["rope_parameters"].get("partial_rotary_factor", 1.0),
        "linear_num_value_heads": heads,
        "linear_num_key_heads": settings["ssm.group_count"],
        "linear_key_head_dim": settings["ssm.state_size"],
        "linear_value_head_dim": settings["ssm.inner_size"] // heads,
        "linear_conv_kernel_dim": settings["ssm.conv_kernel"],
    }


def _qwen35_moe(settings: Settings, config: HFConfig) -> HFConfig:
    shared = {"shared_expert_intermediate_size": settings["expert_shared_feed_forward_length"]}
    return _qwen35(settings, config) | _experts(settings) | shared | {"intermediate_size": None}


def _nemotron_h(settings: Settings, config: HFConfig) -> HFConfig:
    marks = {"ssm_out": "M", "attn_output": "*", "ffn_gate_inp": "E", "ffn_down": "-"}
    found = {
        layer: marks[name] for name in marks for layer, has in enumerate(_layers_with(settings, name)) if has
    }
    heads = settings["ssm.time_step_rank"]
    own: dict[str, Any] = {
        "hybrid_override_pattern": "".join(found[layer] for layer in range(settings.layers)),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": settings["ssm.inner_size"] // heads,
        "n_groups": settings["ssm.group_count"],
        "ssm_state_size": settings["ssm.state_size"],
        "conv_kernel": settings["ssm.conv_kernel"],
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in settings.file.tensors),
    }
    if "E" not in found.values():
        return own
    own |= _experts(settings) | settings.present(
        moe_shared_expert_intermediate_size="expert_shared_feed_forward_length",
        n_shared_experts="expert_shared_count",
        norm_topk_prob="expert_weights_norm",
        routed_scaling_factor="expert_weights_scale",
        moe_latent_size="moe_latent_size",
    )
    own["n_routed_experts"] = own.pop("num_experts")
    return own


_GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA4_NAMES = _GEMMA_NAMES | {
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm_{index}": f"post_feedforward_layernorm_{index}" for index in (1, 2)},
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_QWEN35_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_NEMOTRON_NAMES = {
    "attn_norm": "norm",
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    "attn_output": "mixer.o_proj",
    "ssm_in": "mixer.in_proj",
    "ssm_conv1d": "mixer.conv1d",
    "ssm_a": "mixer.A_log",
    "ssm_d": "mixer.D",
    "ssm_dt.bias": "mixer.dt_bias",
    "ssm_norm": "mixer.norm",
    "ssm_out": "mixer.out_proj",
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    **{
        f"ffn_{part}{end}": f"mixer.{module}{part}_proj"
        for part in ("up", "down")
        for end, module in {"": "", "_exps": "experts.{}.", "_shexp": "shared_experts."}.items()
    },
}
_PHI3_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GPT_OSS_NAMES = {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"}

ARCHITECTURES = {
    "llama": Architecture("llama", interleaved_rope=True),  # and Mistral, before version 3
    "mistral3": Architecture("ministral3", _mistral3, interleaved_rope=True),
    "smollm3": Architecture("smollm3", _smollm3, interleaved_rope=True),
    "granite": Architecture("granite", _granite, interleaved_rope=True),
    "phi3": Architecture("phi3", _phi3, names=_PHI3_NAMES),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe),
    "qwen35": Architecture("qwen3_5_text", _qwen35, names=_QWEN35_NAMES),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, names=_QWEN35_NAMES),
    "gemma3": Architecture("gemma3_text", _gemma3, names=_GEMMA_NAMES),
    "gemma4": Architecture("gemma4_text", _gemma4, names=_GEMMA4_NAMES),
    "gpt-oss": Architecture("gpt_oss", _gpt_oss, names=_GPT_OSS_NAMES),
    "nemotron_h": Architecture("nemotron_h", _nemotron_h, names=_NEMOTRON_NAMES),
    "nemotron_h_moe": Architecture("nemotron_h", _nemotron_h, names=_NEMOTRON_NAMES),
}
