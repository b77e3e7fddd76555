import random

import pytest
import tokenizers

from longreach_server.text.detokenizer import Detokenizer, StopChecker
from longreach_server.text.tokenizer import Tokenizer
from support.models import VOCABULARY, write_tokenizer

FRAGMENTS = [
    "the",
    " river",
    " ",
    "\n",
    "é",
    "日本語",
    "🙂",
    "👩‍👩‍👧",
    "\ufffd",
    "<|end|>",
    "<s>",
    "\x00",
    "t",
]


@pytest.fixture(params=["byte-level", "sentencepiece"])
def folder(request, tmp_path):
    return write_tokenizer(tmp_path, request.param)


def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def detokenize(tokenizer, tokens, continues_text=False, skip_special_tokens=False):
    detokenizer = Detokenizer(tokenizer, continues_text, tokenizer.control_ids if skip_special_tokens else ())
    return "".join(map(detokenizer.feed, tokens)) + detokenizer.flush()


@pytest.mark.parametrize("skip", [False, True])
def test_text_token_by_token_equals_the_librarys_whole_text(folder, skip):
    tokenizer, oracle, rng = Tokenizer(folder), library(folder), random.Random(0)
    for _ in range(300):
        tokens = tokenizer.encode("".join(rng.choices(FRAGMENTS, k=rng.randrange(12))))
        assert detokenize(tokenizer, tokens, skip_special_tokens=skip) == oracle.decode(tokens, skip)


def test_broken_bytes_and_ids_past_the_tokenizers_end_decode_like_the_library(tmp_path):
    folder, rng = write_tokenizer(tmp_path), random.Random(0)
    tokenizer, oracle = Tokenizer(folder), library(folder)
    for _ in range(300):
        tokens = rng.choices(range(VOCABULARY), k=rng.randrange(20))
        assert detokenize(tokenizer, tokens) == oracle.decode(tokens, False)


def test_a_completion_keeps_its_leading_space(folder):
    tokenizer = Tokenizer(folder)
    tokens = tokenizer.encode("under the")[len(tokenizer.encode("under")) :]
    assert detokenize(tokenizer, tokens, continues_text=True) == " the"


def test_stop_strings_cut_at_the_same_place_however_text_is_split():
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices("abc", k=rng.randrange(20)))
        stops = ["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(rng.randrange(3))]
        cuts = (
            end - len(stop)
            for end in range(len(text) + 1)
            for stop in sorted(stops, key=len)[::-1]
            if text[:end].endswith(stop)
        )
        cut = next(cuts, None)
        scanner, released, at = StopChecker(stops), "", 0
        while at < len(text) and not scanner.matched:
            piece = text[at : (at := at + rng.randrange(5))]
            released += scanner.feed(piece, final=at >= len(text))
        assert (released, scanner.matched in stops) == (text[:cut], cut is not None)


def test_text_is_held_back_only_while_it_could_become_a_stop():
    scanner = StopChecker(["END"])
    assert [scanner.feed(piece, final=False) for piece in ("an E", "N", "T", "x")] == ["an ", "", "ENT", "x"]


def test_text_encoded_in_cached_pieces_equals_the_librarys_whole(folder):
    tokenizer, oracle, rng = Tokenizer(folder), library(folder), random.Random(0)
    for _ in range(500):
        text = "t" * rng.randrange(2) + "".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))
        assert tokenizer.encode(text) == oracle.encode(text, add_special_tokens=False).ids
