"""The model families. Each picks the parts of a block, and names the keys that it has in `config.json`."""

from longreach_engine.model.families import gemma4, gpt_oss, llama_like, ministral3, nemotron_h, qwen3_5

FAMILIES = {  # by `model_type`
    **llama_like.FAMILIES,
    "ministral3": ministral3.FAMILY,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "nemotron_h": nemotron_h.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
}
# The `model_type` of each multimodal checkpoint, and that of its `text_config` if it names none.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma4": "gemma4_text",
}
