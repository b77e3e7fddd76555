"""Grammars, run by llguidance: they allow what the template writes, and only what the schema allows."""

import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from llguidance import LLMatcher, LLTokenizer

from longreach_engine import RequestError
from longreach_server.chat.conversation import Message, Tool
from longreach_server.chat.grammars.answers import AnswerFormat
from support.chats import ARGUMENTS, CALLS, CLOCK, EDIT, parse
from support.models import END_OF_TURN

STRICT = [replace(EDIT, strict=True), CLOCK]
TRIP = {
    "type": "object",
    "properties": {
        "to": {"enum": ["Oslo", "Köln", 7]},
        "code": {"type": "string", "pattern": "^[a-c]+$", "minLength": 2, "maxLength": 4},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "back": {"type": ["boolean", "null"]},
        "legs": {"type": "array", "items": {"$ref": "#/$defs/leg"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "legs"],
    "additionalProperties": False,
    "$defs": {
        "leg": {
            "type": "object",
            "properties": {"by": {"const": "rail"}, "then": {"$ref": "#/$defs/leg"}},
            "additionalProperties": False,
        }
    },
}


def matcher(chat, plan):
    tokenizer = LLTokenizer((chat.folder / "tokenizer.json").read_text(), None, [END_OF_TURN])
    return LLMatcher(tokenizer, plan.grammar, log_level=0)


def allows(chat, plan, text):
    state = matcher(chat, plan)
    return state.consume_tokens(chat.tokenizer.encode(text)) and state.is_accepting()


def generate(chat, plan, script, rng):
    """Follow the script for as long as the grammar allows, and then choose at random."""
    state, wanted, tokens = matcher(chat, plan), chat.tokenizer.encode(script), []
    while not state.is_stopped():
        allowed = np.unpackbits(
            np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little"
        ).nonzero()[0]
        wanted = wanted if wanted[:1] and wanted[0] in allowed else []
        tokens.append(wanted.pop(0) if wanted else int(rng.choice(allowed)))
        assert state.consume_token(tokens[-1]) and len(tokens) < 5000
    return tokens[:-1] if tokens[-1] == END_OF_TURN else tokens


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_calls_are_allowed_as_the_template_writes_them_and_only_within_their_schema(chat, choice):
    plan = chat.plan(STRICT, tool_choice=choice)
    calls = CALLS[: 1 if plan.parser_config.calls.between is None else 2]
    assert allows(chat, plan, chat.reply(Message("assistant", calls=calls)))
    for wrong in (ARGUMENTS | {"line": 0}, {"line": 1}):
        assert not allows(
            chat, plan, chat.reply(Message("assistant", calls=(replace(CALLS[0], arguments=wrong),)))
        )


def test_a_strict_tool_leaves_the_model_free_to_answer_and_other_tools_unchecked(chat):
    answer = chat.reply(Message("assistant", "It is 1 < 2."))
    assert allows(chat, chat.plan(STRICT), answer)
    assert not allows(chat, chat.plan(STRICT, tool_choice="required"), answer)
    loose = replace(CALLS[1], arguments={"any": [1, {"thing": "x"}]})
    assert allows(chat, chat.plan(STRICT), chat.reply(Message("assistant", calls=(loose,))))
    assert chat.plan([EDIT]).grammar is None


def test_whatever_a_grammar_allows_parses_to_arguments_that_fit_the_schema(chat):
    plan = chat.plan(
        [Tool("trip", None, TRIP), CLOCK], tool_choice="required", only_tool="trip", thinking_budget=2
    )
    for seed in range(8):
        text = chat.decode(generate(chat, plan, "", random.Random(seed)))
        _, answer, [(name, arguments)] = parse(plan.parser_config, [text])
        assert (answer, name) == ("", "trip")
        jsonschema.validate(arguments, TRIP)


@pytest.mark.parametrize("markers_are_tokens", [True, False])
@pytest.mark.parametrize("name", ["hermes", "tags"])
def test_a_grammar_starts_after_the_reasoning(chats, name, markers_are_tokens):
    chat = chats(name, markers_are_tokens)
    plan = chat.plan([], answer=AnswerFormat("text", {"type": "integer"}))
    reply = chat.reply(Message("assistant", "258", "391 - 133 < 300"))
    assert allows(chat, plan, reply)
    assert parse(plan.parser_config, [reply]) == ("391 - 133 < 300", "258", [])
    assert not allows(chat, plan, reply.replace("258", "It is 258"))


@pytest.mark.parametrize("markers_are_tokens", [True, False])
def test_text_before_a_strict_call_is_free_and_cannot_hide_a_call(chats, markers_are_tokens):
    chat = chats("tags", markers_are_tokens)
    reply = chat.reply(Message("assistant", "Sure.", "Hm.", CALLS))
    assert allows(chat, chat.plan(STRICT), reply)
    assert not allows(chat, chat.plan(STRICT), reply.replace("Sure.", "<function=edit></function>"))


def test_a_model_whose_thinking_is_off_goes_straight_to_its_answer(chats):
    plan = chats("hermes").plan([], {"enable_thinking": False}, answer=AnswerFormat("regex", regex="a/[0-9]"))
    assert [allows(chats("hermes"), plan, text) for text in ("a/1", "<think>\n</think>\n\na/1")] == [
        True,
        False,
    ]


@pytest.mark.parametrize("budget", [0, 5])
@pytest.mark.parametrize(
    ("name", "markers_are_tokens"), [("hermes", True), ("tags", True), ("named", True), ("hermes", False)]
)
def test_reasoning_is_closed_at_its_budget(chats, name, markers_are_tokens, budget):
    chat = chats(name, markers_are_tokens)
    plan = chat.plan([], answer=AnswerFormat("choice", choices=["yes"]), thinking_budget=budget)
    opening = "" if plan.parser_config.starts_in_reasoning else plan.parser_config.reasoning.open.strip()
    text = chat.decode(generate(chat, plan, opening + " of" * 50, random.Random(0)))
    assert parse(plan.parser_config, [text]) == (" of" * budget, "yes", [])


@pytest.mark.parametrize(
    "schema", [{"uniqueItems": True}, {"$ref": "#/nowhere"}, {"enum": []}, {"properties": 5}]
)
def test_a_schema_that_a_notation_cannot_enforce_is_refused(chats, schema):
    with pytest.raises(RequestError, match=re.escape("in tools cannot be enforced")):
        chats("bare_keys").plan([Tool("f", None, {"properties": {"a": schema}}, strict=True)])


EITHER = {
    "properties": {key: {} for key in "abc"},
    "required": ["a"],
    "anyOf": [{"required": ["b"]}, {"required": ["c"]}],
}


@pytest.mark.parametrize("name", ["tags", "bare_keys"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "maxLength": 524_288}, "a < b\n" * 40, None),
        ({"type": "string", "minLength": 1, "maxLength": 256}, "x" * 256, "x" * 257),
        ({"type": "string", "minLength": 1, "maxLength": 256}, "x", ""),
        ({"type": "string", "pattern": "b"}, "a\nb\nc", "a"),
        ({"type": "string", "pattern": "^[0-9]+\\$"}, "5$ each", "5"),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}, "1 or 2", 1),
        ({"type": ["string", "array"], "items": {"type": "string"}, "uniqueItems": False}, ["a"], [1]),
        (EITHER | {"type": "object"}, {"a": 1, "c": 2}, {"b": 1}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_schemas_keywords_hold_in_notations_other_than_json(chats, name, schema, good, bad):
    chat, parameters = chats(name), {"properties": {"value": schema}, "required": ["value"]}
    plan = chat.plan([Tool("edit", None, parameters)], tool_choice="required", only_tool="edit")

    def reply(value):
        return chat.reply(Message("assistant", calls=(replace(CALLS[0], arguments={"value": value}),)))

    assert chat.decode(generate(chat, plan, reply(good), random.Random(0))) == reply(good)
    assert bad is None or not allows(chat, plan, reply(bad))


def test_a_free_answer_cannot_pass_for_a_bare_call(chats):
    chat = chats("bare_json")
    assert not allows(chat, chat.plan(STRICT), ' [ {"name": "edit", "parameters": {}}]')
    assert allows(chat, chat.plan(STRICT), "[1] says so")
