import pytest
import torch
from gguf import GGMLQuantizationType
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from longreach_engine.model.checkpoint.gguf.architectures import config_json
from longreach_engine.model.checkpoint.gguf.file import read_gguf
from support.gguf_files import SAMPLES, assert_runs_as_the_original, rewrite, sample


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.json")))
@pytest.mark.slow
def test_a_file_that_llama_cpp_converted_runs_as_transformers_runs_the_original(name, tmp_path):
    assert_runs_as_the_original(sample(name, tmp_path), name)


@pytest.mark.parametrize(("head_size", "factor"), [(128, 8.0), (64, 32.0)])
def test_the_published_llama_3_scalings_are_recovered_from_their_divisors(tmp_path, head_size, factor):
    rope = {"rope_type": "llama3", "rope_theta": 500_000.0, "factor": factor, "low_freq_factor": 1.0}
    rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    config = LlamaConfig(head_dim=head_size, max_position_embeddings=131_072, rope_parameters=dict(rope))
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    divisors = 500_000 ** -(torch.arange(0, head_size, 2) / head_size) / scaled
    metadata = {"llama.rope.freq_base": 500_000.0, "llama.context_length": 131_072}
    metadata |= dict.fromkeys(("llama.attention.key_length", "llama.rope.dimension_count"), head_size)
    tensors = {"rope_freqs.weight": (divisors.numpy(), GGMLQuantizationType.F32)}
    path = rewrite(sample("llama", tmp_path), tmp_path / "scaled.gguf", metadata, tensors)
    assert config_json(read_gguf(path))["rope_parameters"] == rope
