import json
import random

import pytest

from longreach_server.chat.output_parser import OutputParser, ParserConfig
from longreach_server.chat.tool_calls import BARE_JSON, HERMES, MISTRAL, format_of

F, G = '{"name": "f", "arguments": {"a": "</tool_call> é"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", {"a": "</tool_call> é"}), ("g", {})]
FRAGMENTS = [
    F,
    G,
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<think>",
    "</think>",
    *"\n {}[],;<f",
    "hi",
]


def read(pieces, form=HERMES, **settings):
    reader = OutputParser(ParserConfig(calls=form, tools=frozenset("fg"), **settings))
    parts = [reader.feed(piece, final=False) for piece in pieces] + [reader.feed("", final=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.text for part in parts), calls


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>"),
        (HERMES, f"<tool_call>{F}</tool_call><tool_call>{G}"),
        (BARE_JSON, f" {F}; {G}".replace("arguments", "parameters")),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]"),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": "</tool_call> é"}[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}'),
    ],
)
def test_each_format_gives_its_calls(form, text):
    assert read(text, form) == ("", "", BOTH)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, 'so <tool_call>{"name": "f", "argum'),
        (HERMES, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        (HERMES, "<tool_call>" + "[" * 5000),
        (HERMES, "a <tool_ca"),
        (BARE_JSON, '{"answer": 42}'),
        (BARE_JSON, '{"name": "f", "age": 3}'),
        (BARE_JSON, f"For example {G}"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_is_no_call_stays_text(form, text):
    assert read(text, form) == ("", text, [])


def test_reasoning_text_and_calls_come_apart():
    text = f"<think>\nmaybe <tool_call>{F}</think>\n\nSure.<tool_call>{G}</tool_call>\nDone."
    expected = (f"maybe <tool_call>{F}", "Sure.Done.", [("g", {})])
    assert read(text, may_reason=True) == expected
    assert read(text.removeprefix("<think>"), may_reason=True, is_reasoning=True) == expected
    assert read("a <think>b</think>", may_reason=True) == ("", "a <think>b</think>", [])


def test_the_result_is_the_same_however_the_text_is_split():
    rng, called = random.Random(0), 0
    for _ in range(4000):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(9)))
        form, (may, has) = (
            rng.choice([HERMES, MISTRAL, BARE_JSON, None]),
            rng.choice([(0, 0), (1, 0), (1, 1)]),
        )
        edges = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30)))
        pieces = [text[start:end] for start, end in zip([0, *edges], [*edges, len(text)], strict=True)]
        whole = read([text], form, may_reason=may, is_reasoning=has)
        assert read(pieces, form, may_reason=may, is_reasoning=has) == whole, text
        called += bool(whole[2])
    assert called > 30


def test_the_format_comes_from_the_template():
    templates = [
        "{{ '<tool_call>' }}",
        "{{ '[TOOL_CALLS]' }}",
        "<|start_header_id|>ipython",
        "{{ messages }}",
    ]
    assert [format_of(template) for template in templates] == [HERMES, MISTRAL, BARE_JSON, HERMES]


def test_prose_between_calls_loses_none_and_a_forced_call_cut_short_is_dropped():
    assert read(f"<tool_call>{F}</tool_call> and <tool_call>{G}</tool_call>") == ("", "and ", BOTH)
    assert read(f"{F}\n{G[:-5]}", BARE_JSON, forced=True) == ("", "", BOTH[:1])
