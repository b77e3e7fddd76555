"""A GGUF file's tensors under transformers' names. Stacked experts and fused projections are taken apart."""

import re
from collections.abc import Iterator

from longreach_engine.config import ModelShape
from longreach_engine.model.checkpoint.gguf.architectures import find_architecture
from longreach_engine.model.checkpoint.gguf.file import GGUFFile, TensorInfo
from longreach_engine.model.checkpoint.gguf.rope import ROPE_TENSORS
from longreach_engine.model.checkpoint.gguf.settings import Settings

# A key is a whole name, or a module's name without `.weight` or `.bias`. `{}` stands for an expert's number.
_MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
}
_IN_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")


def named_tensors(file: GGUFFile, shape: ModelShape) -> dict[str, TensorInfo]:
    """An unknown tensor keeps its name, and so is refused as one that no layer has read."""
    names, tensors = {**_BLOCK_NAMES, **find_architecture(file).names}, {}
    # Qwen3.5's `attn_qkv` is a recurrent layer's input, or else attention's projections, fused.
    attention_names = {key: name for key, name in names.items() if not name.startswith("linear_attn.")}
    prediction_layers = range(shape.layers, Settings(file)["block_count"])
    for info in file.tensors.values():
        if not (in_block := _IN_BLOCK.fullmatch(info.name)):
            tensors[_translate(info.name, _MODEL_NAMES) or info.name] = info
        elif (layer := int(in_block[1])) not in prediction_layers:
            has_attention = f"blk.{layer}.attn_output.weight" in file.tensors
            own_names = attention_names if has_attention else names
            for name, part in _block_parts(in_block[2], info, own_names, shape):
                tensors[f"model.layers.{layer}.{name}" if name else info.name] = part
    return {name: info for name, info in tensors.items() if not _is_inert(name)}


def _is_inert(name: str) -> bool:
    """The config has RoPE's tensors. An input's scale is for rounding activations to 4 bits."""
    return name in ROPE_TENSORS or name.endswith(".input_scale")


def _block_parts(
    name: str, info: TensorInfo, names: dict[str, str], shape: ModelShape
) -> Iterator[tuple[str | None, TensorInfo]]:
    """`name` is the tensor's within its block."""
    module, _, kind = name.rpartition(".")
    if own := _translate(name, names):
        for expert, part in enumerate(info.unbind() if "{}" in own else [info]):
            yield own.format(expert), part
    elif module == "ffn_gate_up_exps":
        for expert, both in enumerate(info.unbind()):
            for half, part in zip(("gate", "up"), both.split(*[both.shape[0] // 2] * 2), strict=True):
                yield f"{names[f'ffn_{half}_exps'].format(expert)}.{kind}", part
    elif sizes := _fused_sizes(module, info.shape[0], shape):
        for own_module, part in zip(sizes, info.split(*sizes.values()), strict=True):
            yield _translate(f"{own_module}.{kind}", names), part
    else:
        yield None, info


def _fused_sizes(module: str, outputs: int, shape: ModelShape) -> dict[str, int]:
    """The projections that the converter joins into this one, with the outputs of each."""
    if module == "attn_qkv":
        kv_size = shape.kv_heads * shape.head_size
        return {"attn_q": outputs - 2 * kv_size, "attn_k": kv_size, "attn_v": kv_size}
    if module == "attn_qkv_gate" and shape.recurrent:
        gate_size = shape.recurrent.heads * shape.recurrent.value_size
        return {"attn_qkv": outputs - gate_size, "attn_gate": gate_size}
    if module == "ssm_beta_alpha":
        return dict.fromkeys(("ssm_beta", "ssm_alpha"), outputs // 2)
    return {}


def _translate(name: str, names: dict[str, str]) -> str | None:
    module, _, kind = name.rpartition(".")
    if name not in names and module in names and kind in ("weight", "bias", "scale"):
        return f"{names[module]}.{kind}"
    return names.get(name)
