"""Split, cut, damaged and unsupported files."""

import codecs
import gzip
import random
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as TensorType

from longreach_engine import StartupError
from longreach_engine.model.checkpoint.config import read_model_config
from longreach_engine.model.checkpoint.gguf.file import read_gguf
from longreach_engine.model.checkpoint.source import open_checkpoint
from support.driving import Driver
from support.gguf_files import assert_runs_as_the_original, rewrite, sample

UP = "blk.0.ffn_up.weight"


@pytest.fixture
def llama(tmp_path):
    return sample("llama", tmp_path)


def refusal(model):
    with pytest.raises(StartupError) as caught:
        Driver.load(model)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def split(source, folder):
    rewrite(source, folder / "model-Q8_0.gguf", split_max_tensors=8, small_first_shard=True)
    return sorted(folder.glob("model-*.gguf"))


def test_the_header_is_read_as_ggufs_own_reader_reads_it(tmp_path):
    path = sample("gemma4", tmp_path)
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert ours.metadata == {key: pytest.approx(x) if type(x) is float else x for key, x in fields.items()}
    assert {name: (each.type, each.read().tobytes()) for name, each in ours.tensors.items()} == {
        each.name: (each.tensor_type, each.data.tobytes()) for each in theirs.tensors
    }


def test_a_split_file_opens_by_any_part_or_by_its_folder(llama, tmp_path):
    (folder := tmp_path / "split").mkdir()
    parts = split(llama, folder)
    assert len(parts) == 4
    for name in (parts[0], parts[2], folder):
        assert_runs_as_the_original(name, "llama")


def test_a_missing_or_renamed_part_is_named(llama, tmp_path):
    parts = split(llama, tmp_path)
    renamed = parts[0].rename(tmp_path / "renamed.gguf")
    assert f"Put {parts[0].name} beside it" in refusal(parts[1])
    assert "is one of 4 parts" in refusal(renamed)


def test_a_folder_of_several_models_lists_them(llama, tmp_path):
    sample("qwen3", tmp_path)
    assert refusal(tmp_path).endswith("llama.gguf, qwen3.gguf.")


def test_a_file_needs_no_extension_as_in_ollamas_store(llama):
    assert_runs_as_the_original(llama.rename(llama.with_name("sha256-0123")), "llama")


def test_a_missing_file_is_not_looked_for_on_the_hub(tmp_path):
    assert refusal(tmp_path / "absent.gguf").startswith("There is no file")


def test_a_file_that_is_cut_anywhere_gets_one_line(llama):
    content = llama.read_bytes()
    for size in (0, 3, 7, 8, 23, *range(24, 14_000, 331), len(content) // 2, len(content) - 40):
        llama.write_bytes(content[:size])
        assert "Download or copy it again" in refusal(llama)


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: content.decode(errors="replace").encode(),
        lambda content: codecs.BOM_UTF8 + content,
        gzip.compress,
    ],
    ids=["crlf", "utf-8", "bom", "gzip"],
)
def test_a_file_that_was_copied_as_text_or_compressed_gets_one_line(llama, change):
    llama.write_bytes(change(llama.read_bytes()))
    assert "Download or copy it again" in refusal(llama)


def test_a_file_whose_end_was_never_written_is_refused(llama):
    content = llama.read_bytes()
    llama.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))
    assert "only zeros" in refusal(llama)


def test_a_changed_byte_in_the_header_is_harmless_or_gets_one_line(llama):
    content, generator, refused = llama.read_bytes(), random.Random(0), 0
    header = min(each.offset for each in read_gguf(llama).tensors.values())
    for position in [*range(0, 900, 9), *range(header - 1200, header, 12)]:
        changed = bytes([content[position] ^ 1 << generator.randrange(8)])
        llama.write_bytes(content[:position] + changed + content[position + 1 :])
        try:
            checkpoint = open_checkpoint(str(llama))
            checkpoint.list_tensors(read_model_config(checkpoint.folder))
        except StartupError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 50


def test_a_scale_that_is_not_finite_is_refused_by_its_tensors_name(llama):
    with llama.open("r+b") as file:
        file.seek(read_gguf(llama).tensors[UP].offset)
        file.write(np.float16("nan").tobytes())
    assert f"The tensor {UP} in {llama} holds nan" in refusal(llama)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"<!DOCTYPE html>\n", "is not a GGUF file: it starts with b'<!DOCTYP'"),
        (b"GGUF\1\0\0\0", "is of version 1"),
        (b"GGUF\0\0\0\3", "is big-endian"),
    ],
)
def test_another_kind_of_file_is_told_apart(tmp_path, content, message):
    (path := tmp_path / "model.gguf").write_bytes(content)
    assert message in refusal(path)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "falcon"}, "the architecture 'falcon', which is not supported"),
        ({"general.type": "adapter"}, "general.type = 'adapter'"),
        ({"llama.expert_count": 8}, "llama.expert_count = 8, which is not supported"),
        ({"llama.rope.scaling.type": "new"}, "llama.rope.scaling.type = 'new', which is not supported"),
        ({"llama.embedding_length": None}, "it lacks llama.embedding_length"),
        ({"llama.block_count": 1}, "the tensor model.layers.1."),
        ({"tokenizer.ggml.model": "rwkv"}, "the tokenizer 'rwkv', which is not supported"),
        ({"tokenizer.ggml.pre": "viking"}, "the pre-tokenizer 'viking', which is not supported"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(llama, tmp_path, metadata, message):
    found = refusal(rewrite(llama, tmp_path / "changed.gguf", metadata))
    assert message in found


def test_a_tensor_that_no_layer_reads_is_refused(llama, tmp_path):
    extra = {"blk.0.ffn_new.weight": (np.ones(1, np.float32), TensorType.F32)}
    assert "blk.0.ffn_new.weight" in refusal(rewrite(llama, tmp_path / "changed.gguf", tensors=extra))


def test_layers_that_predict_further_tokens_are_skipped(llama, tmp_path):
    metadata = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    extra = {"blk.2.nextn.enorm.weight": (np.ones(64, np.float32), TensorType.F32)}
    assert_runs_as_the_original(rewrite(llama, tmp_path / "changed.gguf", metadata, extra), "llama")


def test_an_unknown_type_is_refused_by_its_name_or_number(llama, tmp_path):
    blocks = {UP: (np.ones((96, 80), np.uint8), TensorType.Q8_1)}
    assert "the type Q8_1" in refusal(rewrite(llama, tmp_path / "changed.gguf", tensors=blocks))
    entry = UP.encode() + struct.pack("<I2Q", 2, 64, 96)
    llama.write_bytes(llama.read_bytes().replace(entry + bytes([TensorType.Q8_0]), entry + bytes([99])))
    assert f"{UP} in {llama} has the unknown type 99" in refusal(llama)
