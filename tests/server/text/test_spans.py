"""Long texts are tokenized in spans. The library, given the whole text, is the oracle."""

import random
import string
import threading

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from longreach_engine import RequestError
from longreach_engine.model.checkpoint.download import download_config_files
from longreach_server.chat.conversation import Message
from longreach_server.text import spans
from longreach_server.text.cancellation import Cancelled, cancelled_by
from longreach_server.text.tokenizer import Tokenizer
from support.chats import Chat
from support.models import words, write_tokenizer

ALPHABETS = [
    words(99).replace(" ", "\0 ").split("\0"),
    string.ascii_letters,
    string.digits,
    "0123456789,,.\n",
    " \t\r\n",
    "日本語の文章。中国",
    ["🙂", "👩‍👩‍👧", "e\u0301", "é", "'s", "'"],
    ["<|end|>", "<|im_end|>", "<|im", "<think>", " ", "a"],
    ["ab"],
    *" \nx7=",
]
REAL = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"]


def mixed_text(rng):
    runs = (rng.choices(rng.choice(ALPHABETS), k=rng.choice([1, 30, 900, 5000])) for _ in range(12))
    return "".join(map("".join, runs))


def write_sentencepiece(folder, legacy):
    """Llama 2's kind, for which a whole text is one word, with either way of prepending a space."""
    tokenizer = tokenizers.Tokenizer(models.BPE(unk_token="<unk>"))
    if legacy:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="always", split=False)
    rng = random.Random(0)
    lines = ["".join(rng.choices(alphabet, k=20)) for alphabet in ALPHABETS * 9]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>", "<|end|>"], show_progress=False)
    tokenizer.train_from_iterator(lines, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def assert_tokens_and_offsets_are_the_librarys(folder, seeds):
    tokenizer, oracle = Tokenizer(folder), library(folder)
    for seed in seeds:
        text = mixed_text(rng := random.Random(seed))
        whole = oracle.encode(text, add_special_tokens=False)
        assert tokenizer.encode(text) == whole.ids, seed
        size, start_of = tokenizer.locate(text, False, ())
        assert [size] == [len(whole)] == tokenizer.count([text], ()), seed
        token = rng.randrange(size)
        assert start_of(token) == whole.token_to_chars(token)[0], seed


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(spans, "SPAN", 3000)


@pytest.mark.parametrize("kind", ["byte-level", "legacy", "metaspace"])
def test_spans_give_the_tokens_of_the_whole_text(tmp_path, short_spans, kind):
    folder = (
        write_tokenizer(tmp_path) if kind == "byte-level" else write_sentencepiece(tmp_path, kind == "legacy")
    )
    assert_tokens_and_offsets_are_the_librarys(folder, range(2))


def test_a_unigram_tokenizer_gets_the_text_whole(tmp_path, short_spans):
    pieces = [("<unk>", 0.0), ("a", -1.0), ("x", -3.1), ("xx", -3.3), ("xxxxxxx", -3.7)]
    tokenizers.Tokenizer(models.Unigram(pieces, 0)).save(str(tmp_path / "tokenizer.json"))
    for text in ("x" * length for length in range(7000, 7007)):
        assert Tokenizer(tmp_path).encode(text) == library(tmp_path).encode(text).ids


@pytest.mark.slow
@pytest.mark.parametrize("model", REAL)
def test_spans_give_the_tokens_of_the_whole_text_with_real_tokenizers(short_spans, model):
    folder = download_config_files(model)
    assert_tokens_and_offsets_are_the_librarys(folder, range(25))


def test_no_seam_lies_in_blanks_whose_end_decides_their_start(tmp_path, short_spans):
    tokenizer = tokenizers.Tokenizer(models.BPE({"a": 0, "\n": 1, " ": 2, "\n ": 3}, [("\n", " ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(r"\s*[\r\n]+|\s+"), "isolated")
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = "a\n" + " " * 9000 + "\na"
    assert Tokenizer(tmp_path).encode(text) == tokenizer.encode(text).ids


def test_a_long_message_keeps_its_typed_control_tokens_as_text(tiny, short_spans):
    typed, oracle = "<|end|> the<|turn|>x" * 500, library(tiny)
    oracle.encode_special_tokens = True
    inside = oracle.encode(f"user\n{typed}", add_special_tokens=False).ids
    assert Chat(tiny).encode([Message("user", typed)])[2 : 2 + len(inside)] == inside


def test_the_library_gets_a_span_at_a_time_and_none_once_cancelled(tiny, monkeypatch):
    tokenizer, cancelled, sizes = Tokenizer(tiny), threading.Event(), []
    encode_pieces = tokenizer._encode_pieces

    def cancel_at_the_fifth(texts, namespace):
        ids = encode_pieces(texts, namespace)
        sizes.append(sum(map(len, texts)))
        if len(sizes) == 5:
            cancelled.set()
        return ids

    monkeypatch.setattr(tokenizer, "_encode_pieces", cancel_at_the_fifth)
    for text in (words(50_000), "the<|end|>" * 30_000):
        sizes.clear()
        cancelled.clear()
        with cancelled_by(cancelled), pytest.raises(Cancelled):
            tokenizer.encode(text)
        assert len(sizes) == 5
        assert max(sizes) <= spans.SPAN


def test_a_run_with_no_seam_is_refused_at_the_limit(tiny, short_spans, monkeypatch):
    monkeypatch.setattr(spans, "MAX_SPAN", 6000)
    with pytest.raises(RequestError, match="6,000 characters"):
        Tokenizer(tiny).encode("\n" + " " * 7000)
