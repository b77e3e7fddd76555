import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from longreach_engine.positions.rope_config import read_rope_config
from longreach_engine.positions.rotary_embedding import RotaryEmbedding
from longreach_engine.positions.tiers import Tiers

YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 4.0},
        {"type": "dynamic", "factor": 4.0},
        LLAMA3 | {"original_max_position_embeddings": 8192},
        YARN,
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"attention_factor": 0.9},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ],
)
def test_frequencies_equal_transformers(scaling, head_size):
    settings = {"head_dim": head_size, "max_position_embeddings": 32768, "rope_theta": 5e5}
    config = LlamaConfig.from_dict(settings | {"rope_scaling": scaling and dict(scaling)})
    ours, theirs = read_rope_config(config.rope_parameters, head_size, 32768), LlamaRotaryEmbedding(config)
    np.testing.assert_allclose(ours.frequencies, theirs.inv_freq, rtol=1e-5)
    assert ours.attention_factor == pytest.approx(theirs.attention_scaling)


@pytest.mark.parametrize("declared", [256, 1024])
def test_a_yarn_window_is_scaled_once(declared):
    settings = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 256}
    assert read_rope_config(settings, 64, declared).window == 1024


def test_tiers_double_at_the_windows_multiples():
    tiers = Tiers(100)
    assert [tiers.of(length) for length in (1, 100, 101, 200, 201, 400, 401)] == [1, 1, 2, 2, 4, 4, 8]
    assert [tiers.scale(tier) for tier in (1, 2, 4)] == [1, 3, 7]


def test_angles_keep_their_precision_at_a_million_tokens():
    rope = read_rope_config({"rope_type": "default", "rope_theta": 1e4}, 64, 2**21)
    cos, _ = RotaryEmbedding([rope], Tiers(2**21), 64, 2**21).cos_sin(
        [1], np.array([1]), np.array([1_000_003])
    )
    assert cos[0, 0, 1] == pytest.approx(np.cos(1_000_003 * 1e4 ** (-1 / 32)), abs=1e-6)
