"""Grammars, in llguidance's Lark syntax, for structured output and forced tool calls."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from longreach_engine import RequestError
from longreach_engine.sampling.grammars import grammar_error
from longreach_server.text.tokenizer import Tokenizer

MAX_FORCED_CALLS = 16
_MAX_REFERENCE_DEPTH = 1000
_MAX_GRAMMAR = 1 << 20  # characters

# With free whitespace, a model that is unsure can pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def _json_rule(schema: dict[str, Any]) -> str:
    _check_schema(schema)
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT}, ensure_ascii=False)}"


def _check_schema(schema: dict[str, Any]) -> None:
    """Refuse what would overflow llguidance's stack, or what it would silently round."""
    depths: dict[str, int] = {}  # no chain of references is deeper than the sum of these
    rebased = '"$id"' in json.dumps(schema)  # then one spelling can mean many targets
    pending: list[tuple[Any, int, bool]] = [(schema, 1, False)]
    while pending:
        value, depth, literal = pending.pop()
        if isinstance(value, dict):
            if isinstance(target := value.get("$ref"), str):
                key = str(len(depths)) if rebased else target
                depths[key] = max(depth, depths.get(key, 0))
            pending += [(item, depth + 1, name in ("const", "enum")) for name, item in value.items()]
        elif isinstance(value, list):
            pending += [(item, depth + 1, literal) for item in value]
        elif literal and isinstance(value, int) and abs(value) > 2**53:
            raise ValueError("it has a whole number beyond 2**53")
    if sum(depths.values()) > _MAX_REFERENCE_DEPTH:
        raise ValueError(f"the depths of its references add up to more than {_MAX_REFERENCE_DEPTH}")


def for_schema(schema: dict[str, Any]) -> str:
    return f"start: {_json_rule(schema)}"


def for_calls(parameters: dict[str, dict[str, Any]], several: bool, otherwise: dict[str, Any] | None) -> str:
    """Calls to the tools that `parameters` names or, if there is a schema `otherwise`, an answer in it."""
    more = f' ("\\n" call){{0,{MAX_FORCED_CALLS - 1}}}' * several
    answer = "" if otherwise is None else f" | {_json_rule(otherwise)}"
    rules = [
        f"start: call{more}{answer}",
        "call: " + " | ".join(f"call_{index}" for index in range(len(parameters))),
    ]
    for index, (name, schema) in enumerate(parameters.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        rules.append(f'call_{index}: {opening} {_json_rule(schema | {"type": "object"})} "}}"')
    return "\n".join(rules)


def checked(write: Callable[[], str], field: str, tokenizer: Tokenizer, namespace: tuple[str, ...]) -> str:
    """Write a grammar and compile it, which must happen off the event loop."""
    try:
        grammar = write()
        if len(grammar) > _MAX_GRAMMAR:
            raise ValueError(f"it is over the limit of {_MAX_GRAMMAR:,} characters")
        if tokenizer.escape(grammar, markers=False) != grammar:
            # llguidance would tokenize a forced text, and find the control token that it spells.
            grammar = f'%llguidance {{"no_forcing": true}}\n{grammar}'
        if fault := _fault(grammar, namespace):
            raise ValueError(fault.splitlines()[0][:500])
    except ValueError as error:
        raise RequestError(f"The schema in {field} cannot be enforced: {error}", field) from None
    return grammar


@lru_cache(maxsize=32)
def _fault(grammar: str, _: tuple[str, ...]) -> str:
    return grammar_error(grammar)
