"""Grammars, in llguidance's Lark syntax, for structured output and forced tool calls."""

import json
from functools import lru_cache
from typing import Any

from longreach_engine import RequestError
from longreach_engine.grammars import grammar_fault

MAX_FORCED_CALLS = 16
_MAX_GRAMMAR = 1 << 20  # characters

# With free whitespace, a model that is unsure can pad for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": True}


def _json_rule(schema: dict[str, Any]) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT})}"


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


def check(grammar: str, field: str, namespace: tuple[str, ...]) -> None:
    """This compiles the grammar, so call it off the event loop."""
    if len(grammar) > _MAX_GRAMMAR:
        raise RequestError(f"The schema in {field} is over the limit of {_MAX_GRAMMAR:,} characters.", field)
    if fault := _fault(grammar, namespace):
        raise RequestError(f"The schema in {field} cannot be enforced: {fault.splitlines()[0][:500]}", field)


@lru_cache(maxsize=32)
def _fault(grammar: str, _: tuple[str, ...]) -> str:
    return grammar_fault(grammar)
