"""The model that is trained: transformers' own, with scaled RoPE, shifted attention and a LoRA adapter."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from longreach_engine.errors import StartupError
from longreach_engine.model.config import ModelConfig
from longreach_engine.positions.extension import ContextExtension
from longreach_engine.positions.rope_config import RopeConfig
from longreach_engine.tuning.shifted_attention import shifted_attention

SHIFTED_ATTENTION = "longreach_shifted"  # its name as an `attn_implementation`
_LOSS_CHUNK_TOKENS = 512  # the logits of a whole sequence would be larger than the model

transformers.AttentionInterface.register(SHIFTED_ATTENTION, shifted_attention)


def check_trainable(config: ModelConfig) -> None:
    if not len(config.rope_configs[0].frequencies):
        raise StartupError(f"Fine-tuning extends a model's RoPE, and {config.model_type} has none.")
    if config.quantization:
        raise StartupError(
            f"Fine-tuning needs an unquantized checkpoint, and this one is in {config.quantization.method}. "
            "Train on the original. The adapter can then be served with either."
        )
    if config.attention_sinks:
        raise StartupError(f"Fine-tuning does not support the attention sinks of {config.model_type}.")


class LoraModel:
    """Trains LoRA on the attention projections, and the embedding and the norms in full."""

    def __init__(
        self,
        folder: Path,
        config: ModelConfig,
        extension: ContextExtension,
        lora_rank: int,
        device: str,
        dtype: torch.dtype,
    ) -> None:
        # transformers lists mistral3 only as a multimodal model.
        is_causal_lm = (
            type(transformers.AutoConfig.from_pretrained(folder)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        )
        auto_class = (
            transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
        )
        base: Any = auto_class.from_pretrained(
            folder, dtype=dtype, attn_implementation=SHIFTED_ATTENTION, weights_only=True
        )
        self._decoder, self._lm_head = base.get_decoder(), base.get_output_embeddings()
        self._logit_scale, self._device, self._dtype = config.logit_scale, device, dtype
        self._soft_cap = config.logit_soft_cap
        _set_rope(self._decoder.rotary_emb, extension.apply(config.rope_configs[0]))
        base.activation_checkpointing_enable({"use_reentrant": False})

        lora_config = _lora_config(base, lora_rank)
        # PEFT warns that a tied LM head keeps the old embedding, which is what we want.
        with warnings.catch_warnings(action="ignore"):
            self.peft_model: Any = peft.get_peft_model(base, lora_config).to(device)
        self.trainable = {
            name: parameter
            for name, parameter in self.peft_model.named_parameters()
            if parameter.requires_grad
        }
        for parameter in self.trainable.values():
            parameter.data = parameter.data.float()  # bfloat16 would round most updates to nothing

    def loss(self, tokens: Tensor, training: bool) -> float:
        """The mean loss over one sequence. In training, attention is sparse and gradients accumulate."""
        self.peft_model.train(training)
        tokens = tokens.to(self._device, torch.long)
        with torch.set_grad_enabled(training):
            with torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32):
                hidden = self._decoder(tokens[None], use_cache=False).last_hidden_state[0, :-1]
            return self._chunked_cross_entropy(hidden, tokens[1:], training)

    def _chunked_cross_entropy(self, hidden: Tensor, targets: Tensor, training: bool) -> float:
        """Backpropagate through the LM head one chunk at a time, and then through the decoder once."""
        total = 0.0
        hidden_gradients: list[Tensor] = []
        chunks = zip(
            hidden.detach().split(_LOSS_CHUNK_TOKENS), targets.split(_LOSS_CHUNK_TOKENS), strict=True
        )
        for chunk, chunk_targets in chunks:
            chunk.requires_grad_(training)
            logits = self._lm_head((chunk * self._logit_scale).to(self._dtype)).float()
            if self._soft_cap:
                logits = (logits / self._soft_cap).tanh() * self._soft_cap
            loss = functional.cross_entropy(logits, chunk_targets, reduction="sum") / len(hidden)
            total += loss.item()
            if training:
                hidden_gradients += torch.autograd.grad(loss, chunk)
        if training:
            hidden.backward(torch.cat(hidden_gradients))
        return total


def _lora_config(base: Any, lora_rank: int) -> peft.LoraConfig:
    decoder = base.get_decoder()
    prefix = next(name for name, module in base.named_modules() if module is decoder)
    module_names = [name for name, _ in decoder.named_modules(prefix=prefix)]
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora_rank,
        lora_alpha=2 * lora_rank,
        target_modules=rf"{prefix}\.layers\.\d+\.self_attn\.\w+_proj",
        modules_to_save=[name for name in module_names if name.endswith(("norm", "embed_tokens"))],
    )


def _set_rope(rotary_embedding: Any, rope: RopeConfig) -> None:
    """Give transformers the frequencies that the engine will serve with, and stop it from rescaling them."""
    if isinstance(rotary_embedding.rope_type, dict):  # Gemma has a RoPE for each type of layer
        prefix = "full_attention_"
        rotary_embedding.rope_type = rotary_embedding.rope_type | {"full_attention": "default"}
    else:
        prefix = ""
        rotary_embedding.rope_type = "default"
    setattr(rotary_embedding, f"{prefix}inv_freq", torch.from_numpy(rope.frequencies).float())
    setattr(rotary_embedding, f"{prefix}attention_scaling", rope.attention_factor)
