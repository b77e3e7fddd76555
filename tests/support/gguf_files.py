"""GGUF files that llama.cpp converted, and copies of them that gguf's own writer changes."""

import json
import lzma
from pathlib import Path

import gguf

from support.driving import Driver
from support.models import token_ids

SAMPLES = Path(__file__).parents[1] / "engine/model/gguf/samples"


def sample(name, folder):
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((SAMPLES / f"{name}.gguf.xz").read_bytes()))
    return path


def rewrite(source, path, metadata=None, tensors=None, **options):
    """`metadata` has new values by key, and `tensors` has (data, type) by name. None removes either."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values = {key: field.contents() for key, field in fields.items()} | (metadata or {})
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {each.name: (each.data, each.tensor_type) for each in reader.tensors} | (tensors or {})
    for name, tensor in stored.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def assert_runs_as_the_original(model, name, tolerance=1e-3, **settings):
    """The logprobs are transformers', for the checkpoint that the sample `name` was converted from."""
    steps = json.loads((SAMPLES / f"{name}.json").read_text())
    driver, tokens = Driver.load(model, **settings), token_ids(90)
    for expected in steps:
        (output,) = driver.run(tokens, 1, logprobs=20)
        found = dict(output.logprobs.top)
        assert max(abs(found[int(token)] - logprob) for token, logprob in expected.items()) < tolerance
        tokens.append(int(next(iter(expected))))
