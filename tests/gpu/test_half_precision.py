"""The engine in bfloat16, its default on a GPU. The interpreter can run only float16."""

import pytest
import torch

from support.driving import BACKENDS, TRITON_DEVICE, Driver
from support.models import FAMILIES, fresh_pass, token_ids, write_model

pytestmark = pytest.mark.slow

ON_GPU = TRITON_DEVICE == "cuda"
ERROR_RATIO = 3  # times transformers' own error in that dtype


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"] if ON_GPU else ["float16"])
@pytest.mark.parametrize("family", FAMILIES if ON_GPU else ["llama"])
def test_the_engine_is_about_as_near_to_float32_as_transformers_is(tmp_path, family, dtype):
    # With every expert in use, rounding cannot change which ones a token takes.
    experts = (
        {"num_experts_per_tok": FAMILIES[family]["num_experts"]} if "num_experts" in FAMILIES[family] else {}
    )
    folder = write_model(tmp_path, family=family, **experts)
    driver = Driver.load(folder, **BACKENDS["triton"][0], dtype=dtype, max_step_tokens=100)
    prompts = [token_ids(126) + token_ids(length, seed=length) for length in (1, 4, 9)]
    ours, theirs = [], []
    for prompt, outputs in zip(prompts, driver.run_together(prompts, 4), strict=True):
        tokens = prompt + [output.token for output in outputs[:-1]]
        exact = fresh_pass(folder, tokens, last=len(outputs))
        rounded = fresh_pass(folder, tokens, dtype=getattr(torch, dtype), last=len(outputs))
        for row, output in enumerate(outputs):
            for token, logprob in output.logprobs.top:
                ours.append(logprob - exact[row, token])
                theirs.append(rounded[row, token] - exact[row, token])
    assert torch.tensor(ours).norm() < ERROR_RATIO * torch.tensor(theirs).norm()
