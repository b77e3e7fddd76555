"""Tiny random checkpoints, and transformers as the oracle for them."""

import copy
import json
import random

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM

WINDOW, LIMIT, VOCABULARY = 256, 1024, 400
BOS, END_OF_TURN, TURN = range(3)
CONTROLS = ["<s>", "<|end|>", "<|turn|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
WORDS = ["the", "river", "stone", "under", "bright", "morning", "user", "assistant", "of", "and", "café"]
MIXED_LAYERS = {"sliding_window": 50, "layer_types": ["sliding_attention", "full_attention"]}
DELTA_RULE = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
FAMILIES = {  # each with what sets it apart turned on
    "llama": {},
    "mistral": {"sliding_window": 70},
    "qwen2": {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1},
    "qwen3": {"attention_bias": True},
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 48,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    "phi3": {"head_dim": 16, "partial_rotary_factor": 0.75, "sliding_window": 300},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.1,
        "logits_scaling": 1.5,
        "rms_norm_eps": 0.05,
    },
    "gemma3_text": MIXED_LAYERS | {"query_pre_attn_scalar": 20},
    "ministral3": {
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    },
    "qwen3_5_text": DELTA_RULE | {"attention_bias": True},
    "qwen3_5_moe_text": DELTA_RULE
    | {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 48,
    },
    "nemotron_h": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-*ME",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 16,
        "time_step_limit": [0.005, 0.3],
        "n_routed_experts": 5,
        "num_experts_per_tok": 2,
        "routed_scaling_factor": 2.5,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 64,
    },
    # It has both what the largest models have, and what the small ones have.
    "gemma4_text": {
        "sliding_window": 50,
        "global_head_dim": 64,
        "final_logit_softcapping": 5.0,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "attention_k_eq_v": True,
        "num_key_value_heads": 4,
        "num_global_key_value_heads": 2,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
        "hidden_size_per_layer_input": 16,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "gpt_oss": MIXED_LAYERS
    | {
        "intermediate_size": 32,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
}
# Factors for some tensors. Without them, rounding to bfloat16 moves transformers' own logprobs by up to 2:
# it changes the choice between nearly tied experts, and Gemma 4 leaves the scale of its scores to `k_norm`.
RESCALED = {
    "qwen3_5_moe_text": {"experts.down_proj": 0.15},
    "nemotron_h": {"experts.down_proj": 0.05},
    "gpt_oss": {"experts.down_proj": 0.2, "experts.down_proj_bias": 0.2},
    "gemma4_text": {"k_norm.weight": 0.25, "router.scale": 30, "post_feedforward_layernorm_2.weight": 0.2},
}
# Their layers have tensors of different shapes, by `layer_types`.
UNEVEN_FAMILIES = ["qwen3_5_text", "qwen3_5_moe_text", "nemotron_h", "gemma4_text"]
# For a test that is quick on the other families.
EACH_FAMILY = [
    pytest.param(
        name, marks=[pytest.mark.slow] if name in (*UNEVEN_FAMILIES, "gpt_oss", "ministral3") else []
    )
    for name in FAMILIES
]


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def token_ids(count, seed=0):
    return random.Random(seed).choices(range(len(CONTROLS), VOCABULARY), k=count)


def write_tokenizer(folder, style="byte-level"):
    """Either of the two kinds that Llama-family checkpoints ship. Both add a BOS."""
    if style == "byte-level":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(special_tokens=CONTROLS, initial_alphabet=alphabet, show_progress=False)
        tokenizer.train_from_iterator([words(500)], trainer)
    else:
        pieces = [
            *CONTROLS,
            *(f"<0x{byte:02X}>" for byte in range(256)),
            *"▁abcdefghijklmnopqrstuvwxyz",
            "▁t",
        ]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "t")], byte_fallback=True))
        tokenizer.add_special_tokens(CONTROLS)
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_model(folder, max_shard_size="1GB", family="llama", **overrides):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 112,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": WINDOW,
        "bos_token_id": BOS,
        "eos_token_id": END_OF_TURN,
        "pad_token_id": None,
        "initializer_range": 0.15,  # large enough that attention is sharp, and so positions matter
    }
    settings |= copy.deepcopy(FAMILIES[family] | overrides)
    if family == "gemma4_text":
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.2 * torch.randn_like(vector)  # norms and biases start as ones and zeros
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "e_score_correction_bias", "_proj_bias")):  # and so do these
            tensor += 0.2 * torch.randn_like(tensor)
        elif name.endswith("A_log"):  # or else a state is forgotten within a token or two
            tensor -= 4
        tensor *= next((factor for end, factor in RESCALED.get(family, {}).items() if name.endswith(end)), 1)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    return write_tokenizer(folder)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@torch.inference_mode()
def fresh_pass(model, tokens, scale=1.0, dtype=torch.float32, last=0, **rope_changes):
    """transformers' logprobs after each of the `last` tokens (or all), at the NTK base for `scale`."""
    config = AutoConfig.from_pretrained(model)
    after_yarn = None
    if scale != 1 or rope_changes:
        rope = config.rope_parameters.get("full_attention", config.rope_parameters)
        if rope["rope_type"] == "proportional":
            width = config.per_layer_config["full_attention"].head_dim
        else:
            width = config.head_dim * (rope.get("partial_rotary_factor") or 1)
        rope.update(rope_changes)
        base_ratio = scale ** (width / (width - 2))
        if rope["rope_type"] == "yarn" and scale != 1:  # YaRN's ramp stays where the saved base puts it
            after_yarn = base_ratio ** (-torch.arange(0, width, 2) / width)
        else:
            rope["rope_theta"] *= base_ratio
    network = AutoModelForCausalLM.from_pretrained(model, config=config, dtype=dtype)
    if after_yarn is not None:
        network.model.rotary_emb.inv_freq *= after_yarn
    return network(torch.tensor([tokens]), logits_to_keep=last).logits[0].float().log_softmax(-1)


def assert_matches_transformers(folder, prompt, outputs, window=WINDOW, factor=2, tolerance=1e-3):
    """Every step must equal one fresh pass over the whole sequence, at the tier of that step's length."""
    tokens, passes = [*prompt, *(output.token for output in outputs)], {}
    assert outputs
    if json.loads((folder / "config.json").read_text())["model_type"] == "nemotron_h":
        window = len(tokens)  # it has no RoPE, and so one tier
    for length, output in enumerate(outputs, len(prompt)):
        tier = next(tier for tier in (1, 2, 4, 8, 16) if length <= tier * window)
        scale = factor * tier - (factor - 1)
        if tier not in passes:
            passes[tier] = fresh_pass(folder, tokens[: tier * window], scale)
        assert output.rope_scale == scale
        for token, logprob in [(output.token, output.logprobs.chosen), *output.logprobs.top]:
            assert abs(logprob - passes[tier][length - 1, token]) < tolerance, f"at length {length}"


def assert_drawn_as_transformers_filters(tokens, logits, sampling):
    scores = torch.tensor(logits)[None]
    for warper in (
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.MinPLogitsWarper(sampling.min_p),
        transformers.TopKLogitsWarper(sampling.top_k or len(logits)),
        transformers.TopPLogitsWarper(sampling.top_p),
    ):
        scores = warper(None, scores)
    expected = scores[0].double().softmax(0) * len(tokens)
    counts = torch.tensor(tokens).bincount(minlength=len(logits))
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()


def add_tokens(folder, markers=(), controls=()):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(markers))
    tokenizer.add_special_tokens(list(controls))
    tokenizer.save(str(folder / "tokenizer.json"))
