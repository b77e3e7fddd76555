"""Adapters that PEFT writes, and PEFT as the oracle for them."""

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.models import token_ids

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROMPT = token_ids(90)


def write_adapter(model, folder, config=None, seed=0, vocabulary=None, save_embeddings="auto", **options):
    """Returns PEFT's model, with every trained tensor moved well away from its start."""
    base = AutoModelForCausalLM.from_pretrained(model, config=config or AutoConfig.from_pretrained(model))
    torch.manual_seed(seed)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    settings = {"task_type": "CAUSAL_LM", "target_modules": ATTENTION, "r": 4, "lora_alpha": 12} | options
    adapted = peft.get_peft_model(base, peft.LoraConfig(**settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, save_embedding_layers=save_embeddings)
    return adapted.eval()


def assert_matches(adapted, driver, tolerance=1e-3, prompt=PROMPT):
    outputs = driver.run(prompt)
    with torch.no_grad():
        tokens = torch.tensor([prompt + [output.token for output in outputs]])
        expected = adapted(tokens).logits[0, len(prompt) - 1 :].log_softmax(-1)
    assert driver.core.info.vocabulary == expected.shape[1]
    for output, row in zip(outputs, expected, strict=False):
        assert max(abs(logprob - row[token]) for token, logprob in output.logprobs.top) < tolerance
