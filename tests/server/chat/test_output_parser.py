import json
import random
from dataclasses import replace

import pytest

from longreach_server.chat.conversation import Message, Tool
from longreach_server.chat.events import ArgumentsDelta
from longreach_server.chat.parsing.output_parser import OutputParser
from support.chats import ARGUMENTS, CALLS, EDIT, TEMPLATES, Chat, parse, random_split

F, G = '{"name": "edit", "arguments": {"code": "</tool_call> é"}}', '{"name": "clock", "arguments": {}}'
BOTH = [("edit", {"code": "</tool_call> é"}), ("clock", {})]


def written(chat):
    """A reply with calls as the template writes it, with what it must parse to, and the parser's settings."""
    config = chat.plan().parser_config
    calls = CALLS[: 1 if config.calls.between is None else 2]
    text = chat.reply(Message("assistant", calls=calls))
    return text, [(call.name, call.arguments) for call in calls], config


@pytest.fixture
def read(chats):
    def read(name, text, cut=False, tools=None, **changes):
        config = chats(name).plan(*[tools] if tools else []).parser_config
        config = replace(config, **{"starts_in_reasoning": False} | changes)
        assert parse(config, [text], cut) == parse(config, text, cut)
        return parse(config, [text], cut)

    return read


def test_calls_as_the_template_writes_them_parse_back_however_they_are_split(chat):
    text, expected, config = written(chat)
    rng = random.Random(0)
    for pieces in ([text], text, *(random_split(text, rng) for _ in range(20))):
        assert parse(config, pieces) == ("", "", expected)


def test_a_reply_cut_anywhere_never_gives_a_call_that_looks_complete(chat):
    text, expected, config = written(chat)
    for end in range(text.index("edit"), len(text) if config.calls.close else text.rindex("}")):
        *complete, last = parse(config, [text[:end]], cut=True)[2] or [("edit", "")]
        assert complete == expected[: len(complete)]
        if isinstance(last[1], str):
            with pytest.raises(json.JSONDecodeError):
                json.loads(last[1])
        else:
            assert [*complete, last] == expected[: len(complete) + 1]
            assert len(complete) + 1 < len(expected) or not text[end:].strip()


def test_a_turn_that_ends_inside_the_arguments_gives_no_complete_call(chat):
    text, _, config = written(chat)
    for end in range(text.index("edit") + 4, text.index("spans")):
        assert all(isinstance(arguments, str) for _, arguments in parse(config, [text[:end]])[2])


@pytest.mark.parametrize(
    ("members", "expected"), [('"args": {"a": 1}', {"a": 1}), ('"a": 1', {"a": 1}), ('"arguments": null', {})]
)
def test_arguments_under_another_key_are_not_lost(read, members, expected):
    assert read("hermes", f'<tool_call>{{"name": "edit", {members}}}</tool_call>')[2] == [("edit", expected)]


def test_arguments_stream_as_they_are_written(chat):
    text, _, config = written(chat)
    events = OutputParser(config).feed(text[: text.index("return")])
    streamed = "".join(event.text for event in events if isinstance(event, ArgumentsDelta))
    assert streamed == json.dumps(ARGUMENTS)[: json.dumps(ARGUMENTS).index("return")]


def test_any_text_parses_the_same_however_it_is_split(chat):
    text, _, config = written(chat)
    markers = [*config.markers, *(config.reasoning.open, config.reasoning.close)]
    rng, called = random.Random(0), 0
    for _ in range(300):
        start, end = sorted(rng.choices(range(len(text)), k=2))
        fragments = [
            text,
            text,
            text[:end],
            text[start:],
            text[start:end],
            *sorted(markers),
            *'\n {}[],;<"\\',
            "hi",
        ]
        reply, cut = "".join(rng.choices(fragments, k=rng.randrange(6))), rng.random() < 0.3
        varied = replace(config, starts_in_reasoning=rng.random() < 0.2, parallel_calls=rng.random() < 0.8)
        whole = parse(varied, [reply], cut)
        assert parse(varied, random_split(reply, rng), cut) == whole, reply
        called += bool(whole[2])
    assert called > 10


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", f"<tool_call>{F}</tool_call><tool_call>{G}"),
        ("hermes", '<tool_call>{"arguments": {"code": "</tool_call> é"}, "name": "edit"}\n{"name": "clock"}'),
        ("hermes", f"<tool_call>{F[:-1]}</tool_call>\n<tool_call>{G}</tool_call>".replace('"', "'")),
        ("bare_json", f" {F}; {G}".replace("arguments", "parameters")),
        ("listed", f"[TOOL_CALLS] [{F}, {G}]"),
        ("tools_field", f"<|tool_call|>[{F}, {G}]<|/tool_call|>"),
        (
            "named",
            '[TOOL_CALLS]edit[ARGS]{"code": "</tool_call> é"}[TOOL_CALLS]clock[CALL_ID]abcdefghi[ARGS]{}',
        ),
        (
            "tags",
            "<function=edit><parameter=code></tool_call> é</parameter></function><function=clock></function>",
        ),
    ],
)
def test_what_models_write_in_place_of_their_format_gives_its_calls(read, name, text):
    assert read(name, text) == ("", "", BOTH)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", 'so <tool_call>{"name": "edit", "argum'),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 5000),
        ("hermes", '<tool_call>{"a": ' + "[" * 5000),
        ("hermes", "a <tool_ca"),
        ("hermes", "a <think>b</think> \n"),
        ("tags", "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        ("bare_json", '{"answer": 42}'),
        ("bare_json", '{"name": "edit", "age": 3}'),
        ("bare_json", f"For example {G}"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_no_call_stays_text(read, name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"code": "a\nb\tc"}', {"code": "a\nb\tc"}),
        ('{"code": "\\d+ \\u00e9 \\user", "dry": True,}', {"code": "\\d+ é \\user", "dry": True}),
        ('"{\\"code\\": \\"a\\"}"', {"code": "a"}),
        ('{"line": NaN}', {"invalid_json": '{"line": NaN}}'}),
        ('{"code": "a"b"}', {"invalid_json": '{"code": "a"b"}}'}),
    ],
)
def test_faulty_json_is_mended_or_else_passed_on_for_the_client_to_refuse(read, arguments, expected):
    text = f'<tool_call>{{"name": "edit", "arguments": {arguments}}}</tool_call>'
    assert read("hermes", text) == ("", "", [("edit", expected)])


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "\n  true\n", "\n  true\n"),
        ({"type": "string"}, "a</parameter>b", "a</parameter>b"),
        ({"type": "string"}, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None of it", "None of it"),
        ({"type": ["string", "number"]}, "5", 5),
        ({"type": ["string", "number"]}, "[5]", "[5]"),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"$ref": "#/properties/value"}, "1", 1),
        ({}, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_value_in_tags_takes_its_type_from_the_schema(read, schema, text, expected):
    tools = [replace(EDIT, parameters={"properties": {"value": schema}})]
    reply = (
        f"<tool_call>\n<function=edit>\n<parameter=value>\n{text}\n</parameter>\n</function>\n</tool_call>"
    )
    assert read("tags", reply, tools=tools) == ("", "", [("edit", {"value": expected})])


def test_reasoning_text_and_calls_come_apart(read):
    text = f"<think>\nmaybe <tool_call>{G}\n</think>\n\nSure.\n<tool_call>{G}</tool_call>\nDone."
    expected = (f"maybe <tool_call>{G}", "Sure.\nDone.", [("clock", {})])
    assert read("hermes", text) == expected
    assert read("hermes", text.removeprefix("<think>"), starts_in_reasoning=True) == expected


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("named", "[THINK]Hm.[/THINK]Yes."),
        ("tools_field", "<think>\nHm.\n</think>\n\nYes."),
        ("bare_keys", "<|channel>thought\nHm.\n<channel|>Yes."),
        (
            "harmony",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        ),
    ],
)
def test_reasoning_is_returned_apart_in_each_format(read, name, text):
    assert read(name, text) == ("Hm.", "Yes.", [])


def test_a_call_that_ends_unclosed_reasoning_is_a_call(read):
    draft, call = f"<tool_call>{F}</tool_call>", f"<tool_call>{G}</tool_call>"
    assert read("hermes", f"<think>Or {draft}? No.\n{call}\n") == (f"Or {draft}? No.", "", BOTH[1:])
    for text, cut in ((f"So {call}", True), (f"So {call} or not", False), (f"So {call}{draft[:45]}", False)):
        assert read("hermes", f"<think>{text}", cut) == (text, "", [])


def test_calls_may_be_separated_by_line_breaks_alone(tmp_path):
    chat = Chat.with_template(tmp_path, TEMPLATES["pythonic"].replace('else ", "', 'else "\\n"'))
    text, expected, config = written(chat)
    assert ")\nclock()" in text
    assert parse(config, text) == ("", "", expected)


def test_harmony_names_a_tool_before_or_after_its_channel(read):
    text = (
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}"
    )
    assert read("harmony", text) == ("", "Looking.", BOTH[1:])


def test_prose_between_calls_loses_none_and_a_second_call_can_be_refused(read):
    text = f"<tool_call>{F}</tool_call> and <tool_call>{G}</tool_call>"
    assert read("hermes", text) == ("", " and", BOTH)
    assert read("hermes", text, parallel_calls=False) == ("", " and", BOTH[:1])
    assert read("bare_json", f"{F}\n{G[:-5]}", cut=True) == ("", "", BOTH[:1])
    assert read("hermes", text, tools=[Tool("other")]) == ("", text, [])
