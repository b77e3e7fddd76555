import pytest

from support.gguf_files import SAMPLES, assert_runs_as_the_original, sample


@pytest.mark.parametrize("name", sorted(path.stem for path in SAMPLES.glob("*.json")))
def test_a_file_that_llama_cpp_converted_runs_as_transformers_runs_the_original(name, tmp_path):
    assert_runs_as_the_original(sample(name, tmp_path), name)
