"""The contents of `tokenizer.json`, `tokenizer_config.json` and `generation_config.json`, from a GGUF file.

transformers can build these too, but it is slow, and drops the NFC normalization and whole-word lookup that
Qwen's and Llama 3's tokenizers have. A file only names its pre-tokenizer, so the known ones are listed here.
"""

from dataclasses import dataclass, replace
from typing import Any

from gguf import Keys, TokenType

from longreach_engine.errors import StartupError
from longreach_engine.model.checkpoint.gguf.file import GGUFFile

JSON = dict[str, Any]

_KEYS = Keys.Tokenizer
_NAMED_TOKENS = {
    "bos_token": _KEYS.BOS_ID,
    "eos_token": _KEYS.EOS_ID,
    "unk_token": _KEYS.UNK_ID,
    "pad_token": _KEYS.PAD_ID,
}
_SAMPLING = {
    "temperature": Keys.General.SAMPLING_TEMP,
    "top_k": Keys.General.SAMPLING_TOP_K,
    "top_p": Keys.General.SAMPLING_TOP_P,
    "min_p": Keys.General.SAMPLING_MIN_P,
    "repetition_penalty": Keys.General.SAMPLING_PENALTY_REPEAT,
}
# A file keeps only one of a model's EOS tokens, so the others are known by their spellings.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
_ADDED_TYPES = {TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED}


@dataclass(frozen=True)
class _ByteLevel:
    pattern: str | None = None  # of the words within which tokens merge, if it is not GPT-2's
    single_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says


def _pattern(words: str, digits: str, symbols: str = r"[^\s\p{L}\p{N}]+[\r\n]*") -> str:
    return rf"{words}|{digits}| ?{symbols}|\s*[\r\n]+|\s+(?!\S)|\s+"


def _cased_words(ending: str) -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_WORDS, _MARKED_WORDS = _CONTRACTION + "|" + _LEAD + r"\p{L}+", _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+"
_SYMBOLS_AND_SLASHES = r"[^\s\p{L}\p{N}]+[\r\n/]*"
_CL100K = _ByteLevel(_pattern(_WORDS, r"\p{N}{1,3}"))
_TEKKEN = _ByteLevel(_pattern(_cased_words(""), r"\p{N}", _SYMBOLS_AND_SLASHES), ignore_merges=True)
_O200K = _ByteLevel(_pattern(_cased_words(f"{_CONTRACTION}?"), r"\p{N}{1,3}", _SYMBOLS_AND_SLASHES))
_PRE_TOKENIZERS = {
    "gpt-2": _ByteLevel(),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _ByteLevel(single_digits=True)),
    "dbrx": _CL100K,
    "smaug-bpe": replace(_CL100K, ignore_merges=True),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), replace(_CL100K, ignore_merges=True, adds_bos=True)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _ByteLevel(_pattern(_WORDS, r"\p{N}"), nfc=True)),
    "qwen35": _ByteLevel(_pattern(_MARKED_WORDS, r"\p{N}", r"[^\s\p{L}\p{M}\p{N}]+[\r\n]*"), nfc=True),
    **dict.fromkeys(("tekken", "pixtral"), replace(_TEKKEN, adds_bos=True)),
    "gpt-4o": replace(_O200K, ignore_merges=True),
}


def tokenizer_json(file: GGUFFile) -> JSON:
    metadata = file.metadata
    if (model := metadata.get(_KEYS.MODEL)) == "gpt2":
        parts, adds_bos = _byte_level(file)
    elif model in ("llama", "gemma4"):
        parts, adds_bos = _sentencepiece(file), True
    else:
        raise StartupError(f"{file.path} has the tokenizer {model!r}, which is not supported.")
    tokens, types = metadata[_KEYS.LIST], metadata[_KEYS.TOKEN_TYPE]
    vocabulary = {
        token: id_
        for id_, (token, type_) in enumerate(zip(tokens, types, strict=True))
        if not (token.startswith("[PAD") and type_ == TokenType.UNUSED)  # these only fill the embedding
    }
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    return parts | {
        "version": "1.0",
        "added_tokens": _added_tokens(file),
        "post_processor": _post_processor(file, adds_bos),
    }


def tokenizer_config(file: GGUFFile) -> JSON:
    metadata = file.metadata
    keys = {name: f"{_KEYS.CHAT_TEMPLATE}.{name}" for name in metadata.get(_KEYS.CHAT_TEMPLATES, ())}
    keys["default"] = _KEYS.CHAT_TEMPLATE
    templates = [{"name": name, "template": metadata[key]} for name, key in keys.items() if key in metadata]
    named = {name: _spelling(file, key) for name, key in _NAMED_TOKENS.items()}
    return {"chat_template": templates, **named}


def generation_config(file: GGUFFile) -> JSON:
    metadata, added = file.metadata, {each["content"]: each["id"] for each in _added_tokens(file)}
    # In gpt-oss, <|end|> ends only one message of a turn.
    ends = _ENDS - {"<|end|>"} if "<|return|>" in added else _ENDS
    named = {metadata[key] for key in (_KEYS.EOS_ID, _KEYS.EOT_ID, _KEYS.EOM_ID) if key in metadata}
    sampling = {name: metadata[key] for name, key in _SAMPLING.items() if key in metadata}
    return {"eos_token_id": sorted(named | {added[each] for each in ends & added.keys()}), **sampling}


def _byte_level(file: GGUFFile) -> tuple[JSON, bool]:
    """Its parts, and whether it adds a BOS unless the file says."""
    if (name := file.metadata.get(_KEYS.PRE)) not in _PRE_TOKENIZERS:
        raise StartupError(
            f"{file.path} has the pre-tokenizer {name!r}, which is not supported. "
            f"Longreach knows {', '.join(_PRE_TOKENIZERS)}."
        )
    style = _PRE_TOKENIZERS[name]
    steps: list[JSON] = [{"type": "Digits", "individual_digits": True}] if style.single_digits else []
    if style.pattern:
        pattern = {"Regex": style.pattern}
        steps.append({"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False})
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    steps.append(to_bytes | {"use_regex": not style.pattern})
    parts = {
        "normalizer": {"type": "NFC"} if style.nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"merges": file.metadata[_KEYS.MERGES], "ignore_merges": style.ignore_merges},
        "decoder": to_bytes,
    }
    return parts, style.adds_bos


def _sentencepiece(file: GGUFFile) -> JSON:
    adds_space = file.metadata.get(_KEYS.ADD_PREFIX, True)
    normalizers: list[JSON] = [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    decoders: list[JSON] = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    pre_tokenizer = None
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if _is_phi3(file):
            normalizers.insert(0, {"type": "Prepend", "prepend": "▁"})
        else:  # this adds no second space where a template has one, as after Mistral's [INST]
            pre_tokenizer = {"type": "Metaspace", "replacement": "▁", "split": False}
    merges = file.metadata.get(_KEYS.MERGES) or _merges_by_score(file)
    unknown = _spelling(file, _KEYS.UNK_ID)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "model": {"merges": merges, "byte_fallback": True, "unk_token": unknown, "fuse_unk": True},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _merges_by_score(file: GGUFFile) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a token, starting with the best score."""
    columns = (file.metadata[key] for key in (_KEYS.LIST, _KEYS.SCORES, _KEYS.TOKEN_TYPE))
    scores = {token: score for token, score, type_ in zip(*columns, strict=True) if type_ == TokenType.NORMAL}
    merges = [
        (token[:cut], token[cut:])
        for token in scores
        for cut in range(1, len(token))
        if token[:cut] in scores and token[cut:] in scores
    ]
    # Runs of spaces have equal scores. Growing the longest one first joins them from the left.
    has_ranks = len(set(scores.values())) > 2
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0]) * has_ranks))


def _added_tokens(file: GGUFFile) -> list[JSON]:
    tokens, types = file.metadata[_KEYS.LIST], file.metadata[_KEYS.TOKEN_TYPE]
    is_phi3 = _is_phi3(file)  # most of its added tokens absorb the whitespace after them
    return [
        {
            "id": id_,
            "content": tokens[id_],
            "special": type_ != TokenType.USER_DEFINED,
            "rstrip": is_phi3 and tokens[id_] not in ("<unk>", "<s>", "<|endoftext|>"),
            **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
        }
        for id_, type_ in enumerate(types)
        if type_ in _ADDED_TYPES
    ]


def _post_processor(file: GGUFFile, adds_bos: bool) -> JSON | None:
    """A final EOS is never added: it would end the prompt's text."""
    bos = _spelling(file, _KEYS.BOS_ID)
    if bos is None or not file.metadata.get(_KEYS.ADD_BOS, adds_bos):
        return None
    start = {"SpecialToken": {"id": bos, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {bos: {"id": bos, "ids": [file.metadata[_KEYS.BOS_ID]], "tokens": [bos]}},
    }


def _spelling(file: GGUFFile, id_key: str) -> str | None:
    """An id past the vocabulary stands for no token."""
    tokens: list[str] = file.metadata[_KEYS.LIST]
    id_: int = file.metadata.get(id_key, -1)
    return tokens[id_] if 0 <= id_ < len(tokens) else None


def _is_phi3(file: GGUFFile) -> bool:
    """Phi-4 has the same architecture, and a byte-level tokenizer."""
    return (file.metadata[Keys.General.ARCHITECTURE], file.metadata[_KEYS.MODEL]) == ("phi3", "llama")
