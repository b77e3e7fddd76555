"""The checks of logprobs against transformers that `gpu.py` makes before it times anything."""

from copy import deepcopy

import torch
from transformers import (
    PreTrainedModel,
)

from gpu_driver import DEVICE, DTYPE, STEPS, Engine, K, instantiate, questions_on, random_model, random_prompt
from longreach_engine import Output
from longreach_engine.config import Quantization
from longreach_engine.kernels.interface import LinearWeights
from longreach_engine.kernels.quantized_weight import as_floats
from longreach_engine.model.quantization import quantize, quantize_head

CHECK_WINDOW, CHECK_LIMIT = 6 * K + 64, 12 * K + 64 + STEPS  # 64 more, so that a toy reaches the W8A8 GEMMs


def round_rows(rows: torch.Tensor, quantization: Quantization, is_head: bool = False) -> torch.Tensor:
    rounded = (quantize_head if is_head else quantize)(LinearWeights(rows.flatten(0, -2)), quantization)
    return as_floats(rounded.weight).to(rows.dtype).view_as(rows)


def transformers_logprobs(
    model: PreTrainedModel, prompt: list[int], outputs: list[Output], dtype: str, quantization: Quantization
) -> torch.Tensor:
    """[tokens of the reply, vocabulary]. Quantization rounds weights, and at 8 bits their inputs too."""
    config = deepcopy(model.config)
    ntk_exponent = config.head_dim / (config.head_dim - 2)
    config.rope_parameters["rope_theta"] *= outputs[0].rope_scale ** ntk_exponent
    oracle = instantiate(config, dtype)
    oracle.load_state_dict(model.state_dict())
    for module in oracle.modules():
        if quantization != "none" and isinstance(module, torch.nn.Linear):
            module.weight.copy_(round_rows(module.weight, quantization, module is oracle.lm_head))
            if quantization != "int4":
                module.register_forward_pre_hook(lambda _, inputs: round_rows(inputs[0], quantization))
    tokens = torch.tensor([prompt + [each.token for each in outputs[:-1]]], device=DEVICE)
    return oracle(tokens, logits_to_keep=len(outputs)).logits[0].float().log_softmax(1)


@torch.inference_mode()
def check_reply(
    model: PreTrainedModel, prompt: list[int], outputs: list[Output], quantization: Quantization = "none"
) -> float:
    """Our logprobs must be about as near float32's as transformers' are. Returns the ratio of the errors."""
    top = torch.tensor([each.logprobs.top for each in outputs], device=DEVICE)
    exact, rounded = (
        transformers_logprobs(model, prompt, outputs, *precision).gather(1, top[..., 0].long())
        for precision in (("float32", "none"), (DTYPE, quantization))
    )
    ours, theirs = ((result - exact).abs().mean().item() for result in (top[..., 1], rounded))
    if not ours <= 1.25 * theirs:
        raise RuntimeError(
            f"At {len(prompt):,} tokens the mean logprob error is {ours:.2e}, and transformers' {theirs:.2e}."
        )
    return ours / theirs


def check_accuracy(quantization: Quantization, kv_dtype: str) -> float:
    """Inside and past the window, and then on short turns that share a cached prefix, one with a penalty."""
    model, document = random_model(layers=2, window=CHECK_WINDOW), random_prompt(8 * K + 64)
    settings = {"max_context": CHECK_LIMIT, "kv_memory": 2**30, "kv_dtype": kv_dtype}
    engine = Engine(model.config, model.state_dict(), quantize=quantization, **settings)
    prompts, questions = [random_prompt(K), document], questions_on(document, 3)
    replies = engine.run(prompts, STEPS, logprobs=20).replies
    replies += engine.run(questions, STEPS, penalize_first=True, logprobs=20).replies
    checked = zip(prompts + questions, replies, strict=True)
    return max(check_reply(model, prompt, outputs, quantization) for prompt, outputs in checked)
