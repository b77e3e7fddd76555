"""A GGUF file's own tokenizer, template and sampling defaults."""

import json
import subprocess

import gguf
import pytest
import tokenizers
from transformers import LlamaTokenizer

from longreach_engine.model.checkpoint.download import download_config_files
from longreach_engine.model.checkpoint.gguf.file import GGUFFile
from longreach_engine.model.checkpoint.gguf.tokenizer import tokenizer_json
from support.gguf_files import SAMPLES, rewrite, sample
from support.in_process import serving_in_process
from support.models import token_ids, words
from support.serving import COMMAND, problems, serving

TEXTS = [
    "",
    " Hello  world!\n\n\tIt'S 12345.67 o'clock \r\n",
    "naïve e\u0301 日本語のテキスト 🦙‍🔥 ١٢٣٤",
    "def f(x):\n        return x**2  # </s>\n",
    "<|im_start|>user\n<tool_call>{}</tool_call><|im_end|>",
]


def from_metadata(tmp_path, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = GGUFFile(tmp_path, metadata | {"general.architecture": "llama"}, {})
    return tokenizers.Tokenizer.from_str(json.dumps(tokenizer_json(file)))


def test_a_file_chats_with_its_own_template_and_defaults(tmp_path):
    path = rewrite(sample("llama", tmp_path), tmp_path / "greedy.gguf", {"general.sampling.top_k": 1})
    messages = [{"role": "user", "content": "the river"}]
    with serving_in_process(path) as server:
        assert server.prompt(messages=messages) == "<s><|turn|>user\nthe river<|end|><|turn|>assistant\n"
        replies = [server.chat(messages, seed=seed).json()["choices"] for seed in range(2)]
        assert replies[0] == replies[1]
        answer = {"type": "json_schema", "json_schema": {"name": "answer", "schema": {"enum": ["stone"]}}}
        (choice,) = server.chat(messages, response_format=answer, max_tokens=30).json()["choices"]
        assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ("stone", "stop")


def test_sentencepieces_scores_give_the_tokens_that_transformers_does(tmp_path):
    learned = tokenizers.SentencePieceBPETokenizer()
    learned.train_from_iterator([words(500)], special_tokens=[], show_progress=False)
    pieces = sorted(learned.get_vocab(), key=learned.token_to_id)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    kinds = gguf.TokenType
    types = [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(pieces)]
    scores = [-float(rank) for rank in range(len(tokens))]
    ours = from_metadata(
        tmp_path,
        model="llama",
        tokens=tokens,
        token_type=types,
        scores=scores,
        bos_token_id=1,
        unknown_token_id=0,
    )
    merges = list(map(tuple, json.loads(learned.to_str())["model"]["merges"]))
    theirs = LlamaTokenizer(
        {token: id_ for id_, token in enumerate(tokens)}, merges, add_bos_token=True, legacy=True
    )
    for text in (*TEXTS, words(50, seed=1)):
        assert ours.encode(text).ids == theirs.encode(text)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "pre"), [("SmolLM2-135M-Instruct", "smollm"), ("SmolLM3-3B", "smaug-bpe")])
def test_a_published_vocabulary_tokenizes_as_the_original_does(tmp_path, model, pre):
    folder = download_config_files(f"HuggingFaceTB/{model}")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = list(map(original.id_to_token, range(original.get_vocab_size())))
    types = [gguf.TokenType.NORMAL] * len(tokens)
    for id_, added in original.get_added_tokens_decoder().items():
        types[id_] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    merges = gguf.SpecialVocab(folder, load_merges=True).merges
    ours = from_metadata(tmp_path, model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=merges)
    for text in TEXTS:
        assert (ids := ours.encode(text).ids) == original.encode(text).ids
        assert ours.decode(ids) == original.decode(ids)


@pytest.mark.slow
def test_the_command_serves_a_file_on_two_ranks(tmp_path):
    expected = json.loads((SAMPLES / "qwen3_5.json").read_text())[0]
    with serving(sample("qwen3_5", tmp_path), "--tensor-parallel", "2", "--dtype", "float32") as server:
        reply = server.complete(token_ids(90), max_tokens=1, temperature=0, logprobs=1).json()
        assert not problems(server.startup_log)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
        [max(expected.values())], abs=1e-3
    )


@pytest.mark.slow
def test_a_file_cannot_be_finetuned(tmp_path):
    (data := tmp_path / "a.txt").write_text(words(10))
    flags = ["--context", "512", "--out", tmp_path / "out"]
    ended = subprocess.run(
        [COMMAND[0], "finetune", sample("llama", tmp_path), data, *flags], stderr=subprocess.PIPE, text=True
    )
    assert ended.returncode == 1
    assert "is GGUF, which cannot be trained" in ended.stderr
