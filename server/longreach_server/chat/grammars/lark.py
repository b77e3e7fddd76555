"""Writing a grammar rule by rule, and checking that llguidance can enforce it."""

import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import takewhile
from typing import Any

from llguidance import regex_to_lark

from longreach_engine import RequestError
from longreach_engine.sampling.grammars import grammar_error
from longreach_server.chat.formats import CALL_ID, CALL_INDEX, CALL_NAME, pieces
from longreach_server.chat.schemas import Schema
from longreach_server.text.cancellation import stop_if_cancelled
from longreach_server.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"
_MAX_REFERENCE_DEPTH = 1000
_MAX_GRAMMAR = 1 << 20  # characters
_PLACEHOLDER_PATTERNS = {
    CALL_ID: "/[a-zA-Z0-9]{9}/",
    CALL_INDEX: "/[0-9]{1,3}/",
    CALL_NAME: r"/[\w.-]{1,128}/",
}


class Lark:
    """Each method returns an expression, to be used in the body of a rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: dict[str, str] = {}
        self._size, self._spells_a_token = 0, False

    def declare(self) -> str:
        """Name a rule whose body is still to come, so that the body can refer to it."""
        name = f"rule_{len(self._rules)}"
        self._rules[name] = ""
        return name

    def define(self, name: str, body: str, options: str = "") -> str:
        stop_if_cancelled()
        self._rules[name] = f"{name}{options}: {body}"
        self._size += len(body)
        if self._size > _MAX_GRAMMAR:
            raise ValueError(f"it is over the limit of {_MAX_GRAMMAR:,} characters")
        return name

    def rule(self, body: str, options: str = "") -> str:
        return self.define(self.declare(), body, options)

    def terminal(self, body: str) -> str:
        """A body that is matched as one regular expression."""
        return self.define(f"TERMINAL_{len(self._rules)}", body)

    def one_of(self, options: Iterable[str]) -> str:
        if not (body := " | ".join(options)):
            raise ValueError("no value satisfies it")
        return self.rule(body)

    def client_text(self, text: str) -> str:
        self._note_client_text(text)
        return _quote(text)

    def regex(self, pattern: str) -> str:
        self._note_client_text(pattern.replace("\\", ""))
        return f"/{regex_to_lark(pattern, '')}/"

    def json(self, schema: Schema, colon: str = ": ", comma: str = ", ") -> str:
        check_schema(schema)
        # With free whitespace, a model that is unsure can pad for ever.
        layout = {"whitespace_flexible": False, "key_separator": colon, "item_separator": comma}
        text = json.dumps(schema | {"x-guidance": layout | {"coerce_one_of": True}}, ensure_ascii=False)
        self._note_client_text(text)
        return self.rule(f"%json {text}")

    def format_text(self, text: str) -> str:
        """A fixed text of the model's format. A marker in it is a single token, if the tokenizer has one."""
        parts, plain = [], ""
        for piece in pieces(text):
            token = self.token_id(piece)
            if special := _PLACEHOLDER_PATTERNS.get(piece) or (token is not None and f"<[{token}]>"):
                parts += [_quote(plain), special] if plain else [special]
                plain = ""
            else:
                plain += piece
        return " ".join([*parts, _quote(plain)] if plain or not parts else parts)

    def token_id(self, piece: str) -> int | None:
        return self._tokenizer.added_ids.get(piece) if piece[:1] in ("<", "[") and len(piece) > 1 else None

    def text_without(self, markers: Iterable[str], openings: Iterable[str] = ()) -> str:
        """Any text that holds none of the markers, and starts with none of the openings."""
        conditions = [f"~({ANY_TEXT} {_quote(marker)} {ANY_TEXT})" for marker in markers]
        for opening in openings:  # a parser allows whitespace before each piece
            spaced = " ".join(rf"/\s*/ {_quote(piece)}" for piece in pieces(opening) if not piece.isspace())
            conditions.append(f"~({spaced} {ANY_TEXT})")
        return self.terminal(" & ".join([ANY_TEXT, *conditions]))

    def text_then(self, text: str, ending: str, max_tokens: int | None = None, padding: str = "") -> str:
        """Text that matches the terminal `text`, and then a fixed text of the format.

        A text that reaches `max_tokens` may still end with `padding`, as the template would write it.
        """
        before_token = "".join(takewhile(lambda piece: self.token_id(piece) is None, pieces(ending)))
        if before_token.strip():  # the lexer must stop at the first match of an ending in plain text
            if max_tokens is not None:  # llguidance cannot count the tokens of such a match
                text = self.terminal(f"{text} & /(?s:.{{0,{3 * max_tokens}}})/")
            first = self.rule(f"{text} {_quote(before_token)}", "[lazy]")
        elif max_tokens is not None:
            first = f"{self.rule(text, f'[max_tokens={max_tokens}]')} {_quote(padding)}?"
        else:
            first = self.rule(text)
        return f"{first} {self.format_text(ending.removeprefix(before_token))}"

    def source(self, start: str) -> str:
        self.define("start", start)
        # llguidance tokenizes a forced text itself, and would find the control token that it spells.
        options = ['%llguidance {"no_forcing": true}'] if self._spells_a_token else []
        return "\n".join([*options, *self._rules.values()])

    def _note_client_text(self, text: str) -> None:
        self._spells_a_token = self._spells_a_token or self._tokenizer.spells_added_token(text)


def _quote(text: str) -> str:
    return re.sub("\x7f", r"\\u007f", json.dumps(text, ensure_ascii=False))


def check_schema(schema: Schema) -> None:
    """Refuse what would overflow llguidance's stack, or what it would silently round."""
    depths: dict[str, int] = {}  # no chain of references is deeper than the sum of these
    rebased = '"$id"' in json.dumps(schema)  # then one spelling can mean many targets
    pending: list[tuple[Any, int, bool]] = [(schema, 1, False)]
    while pending:
        value, depth, is_literal = pending.pop()
        if isinstance(value, dict):
            if isinstance(target := value.get("$ref"), str):
                key = str(len(depths)) if rebased else target
                depths[key] = max(depth, depths.get(key, 0))
            pending += [(item, depth + 1, name in ("const", "enum")) for name, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, depth + 1, is_literal) for item in value]
        elif is_literal and isinstance(value, int) and abs(value) > 2**53:
            raise ValueError("it has a whole number beyond 2**53")
    if sum(depths.values()) > _MAX_REFERENCE_DEPTH:
        raise ValueError(f"the depths of its references add up to more than {_MAX_REFERENCE_DEPTH}")


def build_grammar(
    write: Callable[[Lark], str], field: str, tokenizer: Tokenizer, namespace: tuple[str, ...]
) -> str:
    """`write` returns the start rule's body. This compiles the grammar, so call it off the event loop."""
    lark = Lark(tokenizer)
    try:
        grammar = lark.source(write(lark))
        if error := _compile_error(grammar, namespace):
            raise ValueError(error.splitlines()[0][:500])
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The schema or pattern in {field} cannot be enforced: {error}", field) from None
    return grammar


@lru_cache(maxsize=32)
def _compile_error(grammar: str, _namespace: tuple[str, ...]) -> str:
    """The namespace is only part of the cache's key, so that timing reveals no other tenant's grammar."""
    return grammar_error(grammar)
