"""A GPU's new memory holds whatever was there before. Here it holds NaN, which no result may depend on."""

import pytest
import torch

from support.driving import BACKENDS, Driver
from support.models import assert_matches_transformers, token_ids, write_model

pytestmark = pytest.mark.slow


@pytest.fixture
def nan_in_new_memory():
    torch.use_deterministic_algorithms(True, warn_only=True)  # this also fills integers with their maximum
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("family", "kv_dtype"), [("qwen3_moe", "auto"), ("gemma3_text", "int8")])
def test_no_reply_depends_on_what_new_memory_holds(tmp_path, nan_in_new_memory, family, kv_dtype):
    folder = write_model(tmp_path, family=family, num_attention_heads=2, num_key_value_heads=1, head_dim=24)
    settings, tolerance = BACKENDS["triton"]
    driver = Driver.load(folder, kv_dtype=kv_dtype, max_step_tokens=100, **settings)
    assert torch.empty(1, device=settings["device"]).isnan()
    prompts = [token_ids(126) + token_ids(length, seed=length) for length in (1, 4, 9)]
    for prompt, outputs in zip(prompts, driver.run_together(prompts, 4), strict=True):
        assert_matches_transformers(
            folder, prompt, outputs, tolerance=0.2 if kv_dtype == "int8" else tolerance
        )
