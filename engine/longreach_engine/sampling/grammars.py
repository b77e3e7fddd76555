"""Structured output: compiling grammars with llguidance. It can be slow, so it runs on its own threads."""

from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from longreach_engine.messages import EngineInfo

_LIMITS = LLParserLimits(verbose_errors=False)


def grammar_error(grammar: str) -> str:
    """Why a grammar cannot be compiled, or an empty string."""
    return LLMatcher.validate_grammar(grammar, limits=_LIMITS)


class GrammarCompiler:
    def __init__(self, info: EngineInfo) -> None:
        self._info = info
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def matcher(self, grammar: str, namespace: tuple[str, ...]) -> LLMatcher:
        """A matcher at the grammar's start. One that failed to compile reports an error when used."""
        return self._compiled(grammar, namespace).deep_copy()

    def _compile(self, grammar: str, _namespace: tuple[str, ...]) -> LLMatcher:
        """The namespace is only part of the cache's key, so that timing reveals no other tenant's grammar."""
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        info = self._info
        source = (info.checkpoint.folder_with("tokenizer.json") / "tokenizer.json").read_text("utf-8-sig")
        # A tokenizer may have more tokens than the model has logits, or fewer. The mask is cut or padded.
        return LLTokenizer(source, None, sorted(info.eos_tokens) or None)
