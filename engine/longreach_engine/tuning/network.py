"""transformers' model, with stretched positions and the parts that are trained."""

import warnings
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from longreach_engine.model.config import ModelConfig
from longreach_engine.positions.extension import ContextExtension
from longreach_engine.positions.rope_config import RopeConfig
from longreach_engine.tuning.attention import shifted_attention

_LOSS_ROWS = 512  # logits for a whole sequence would be larger than the model

transformers.AttentionInterface.register("longreach_shifted", shifted_attention)


class Network:
    def __init__(
        self,
        folder: Path,
        model: ModelConfig,
        extension: ContextExtension,
        rank: int,
        device: str,
        dtype: torch.dtype,
    ) -> None:
        base: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="longreach_shifted", use_safetensors=True
        )
        self._body, self._head = base.get_decoder(), base.get_output_embeddings()
        self._logit_scale, self._device, self._dtype = model.logit_scale, device, dtype
        _set_rotary(self._body.rotary_emb, extension.apply(model.rope_configs[0]))
        base.activation_checkpointing_enable({"use_reentrant": False})

        prefix = next(name for name, module in base.named_modules() if module is self._body)
        names = [name for name, _ in self._body.named_modules(prefix=prefix)]
        settings = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=2 * rank,
            target_modules=rf"{prefix}\.layers\.\d+\.self_attn\.\w+_proj",
            modules_to_save=[name for name in names if name.endswith(("norm", "embed_tokens"))],
        )
        with warnings.catch_warnings(
            action="ignore"
        ):  # that a tied head keeps the old embedding, as it should
            self.adapted: Any = peft.get_peft_model(base, settings).to(device)
        self.trained = {name: each for name, each in self.adapted.named_parameters() if each.requires_grad}
        for parameter in self.trained.values():
            parameter.data = parameter.data.float()  # a step is smaller than bfloat16 can register

    def loss(self, tokens: Tensor, learn: bool) -> float:
        """The mean loss over one sequence. With `learn` attention is sparse, and gradients are added up."""
        self.adapted.train(learn)
        tokens, total = tokens.to(self._device, torch.long), 0.0
        precision = torch.autocast(self._device, self._dtype, enabled=self._dtype != torch.float32)
        with torch.set_grad_enabled(learn):
            with precision:
                hidden = self._body(tokens[None], use_cache=False).last_hidden_state[0, :-1]
            gradients: list[Tensor] = []
            for rows, targets in zip(
                hidden.detach().split(_LOSS_ROWS), tokens[1:].split(_LOSS_ROWS), strict=True
            ):
                logits = self._head((rows.requires_grad_(learn) * self._logit_scale).to(self._dtype))
                loss = functional.cross_entropy(logits.float(), targets, reduction="sum") / len(hidden)
                total += loss.item()
                gradients += torch.autograd.grad(loss, rows) if learn else ()
            if learn:
                hidden.backward(torch.cat(gradients))
        return total


def _set_rotary(embedding: Any, rotary: RopeConfig) -> None:
    """Train with the very frequencies that will be served. Gemma keeps a set for each type of layer."""
    by_layer = isinstance(embedding.rope_type, dict)
    prefix = "full_attention_" * by_layer
    setattr(embedding, f"{prefix}inv_freq", torch.from_numpy(rotary.frequencies).float())
    setattr(embedding, f"{prefix}attention_scaling", rotary.attention_factor)
    embedding.rope_type = embedding.rope_type | {"full_attention": "default"} if by_layer else "default"
