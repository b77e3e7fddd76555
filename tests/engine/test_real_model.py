"""A trained model in bfloat16 on the Numba kernels. Run with -s to see the figures."""

import os
from pydoc_data.topics import topics  # real prose that every Python has

import pytest
import torch
from tokenizers import Tokenizer

from support.driving import Driver
from support.models import fresh_pass

MODEL = os.environ.get("TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
PROMPT_TOKENS = int(os.environ.get("TEST_PROMPT_TOKENS", "700"))
STEPS = 96


@pytest.mark.slow
def test_it_strays_from_float32_no_further_than_transformers_own_bfloat16():
    driver = Driver.load(MODEL, dtype="bfloat16", max_context=None)
    assert driver.core.info.kernels == "numba"
    folder = driver.core.info.folder
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    prompt = tokenizer.encode("\n".join(topics.values())).ids[:PROMPT_TOKENS]
    outputs = driver.run(prompt, STEPS, logprobs=20)

    tokens, scale = prompt + [output.token for output in outputs[:-1]], outputs[0].rope_scale
    ranked = torch.tensor([[token for token, _ in output.logprobs.top] for output in outputs])
    ours = torch.tensor([[logprob for _, logprob in output.logprobs.top] for output in outputs])
    exact, theirs = (
        fresh_pass(folder, tokens, scale, dtype, STEPS).gather(1, ranked)
        for dtype in (torch.float32, torch.bfloat16)
    )
    our_error, their_error = (ours - exact).abs(), (theirs - exact).abs()
    print(f"\nmean error: ours {our_error.mean():.4f}, transformers' {their_error.mean():.4f}")
    print(f"worst error: ours {our_error.max():.4f}, transformers' {their_error.max():.4f}")
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()
