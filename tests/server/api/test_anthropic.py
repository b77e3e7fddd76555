"""The Messages API, through Anthropic's SDK, and the shapes that Claude Code sends."""

import json
from contextlib import ExitStack

import anthropic
import pytest
from anthropic.types import Message

from support.in_process import serving_in_process
from support.models import LIMIT, words
from support.requests import CALLS, CHAT_TOOLS, HELLO, MESSAGES_TOOLS, PLACE, SCRIPT, THOUGHT, tokens_until

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ADAPTIVE = {"type": "adaptive"}


def client(server, key="unused"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0).messages


def create(server, messages=HELLO, stream=False, **fields):
    fields = {"model": server.model, "messages": messages, "max_tokens": 1000} | fields
    if not stream:
        return Message.model_validate(client(server).create(**fields).to_dict())
    with client(server).stream(**fields) as events:
        return events.get_final_message()


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_with_thinking_runs_from_the_cache(scripted, stream, display):
    server, system = scripted(SCRIPT), words(5, f"{stream}{display}")
    fields = {"tools": MESSAGES_TOOLS, "thinking": ADAPTIVE | {"display": display}, "system": system}
    first = create(server, stream=stream, **fields)
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text) == ("Hm, both." if display == "summarized" else "", "Sure.")
    assert [(call.name, json.dumps(call.input)) for call in calls] == CALLS
    assert first.stop_reason == "tool_use"
    assert first.usage.output_tokens_details.thinking_tokens == len(server.service.tokenizer.encode(THOUGHT))

    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    messages = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = create(scripted("Rain."), messages, stream, **fields)
    assert (second.content[0].text, second.stop_reason) == ("Rain.", "end_turn")
    assert second.usage.cache_read_input_tokens == prompt_tokens(first.usage) + first.usage.output_tokens - 1
    counted = client(server).count_tokens(model=server.model, messages=messages, **fields).input_tokens
    assert counted == prompt_tokens(second.usage)


def test_the_same_chat_has_the_same_prompt_in_chat_completions(scripted):
    server = scripted("")
    create(server, system="be", tools=MESSAGES_TOOLS, thinking=ADAPTIVE)
    assert server.last_prompt == server.prompt(
        messages=[{"role": "system", "content": "be"}, *HELLO], tools=CHAT_TOOLS
    )


def test_an_agents_request_keeps_its_late_system_message_and_drops_the_billing_header(scripted):
    server, cached = scripted("Done.", "tags"), {"cache_control": {"type": "ephemeral"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [IMAGE], "is_error": True}
    body = {
        "max_tokens": 32000,
        "system": [
            {"type": "text", "text": "x-anthropic-billing-header: a=1;"},
            {"type": "text", "text": "RULES"} | cached,
        ],
        "messages": [
            *HELLO,
            {"role": "system", "content": "LATE"},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "toolu_1", "name": "time", "input": {}}],
            },
            {"role": "user", "content": [result | cached, {"type": "text", "text": "NEXT"}]},
        ],
        "tools": [*MESSAGES_TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": ADAPTIVE,
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "a"},
    }
    assert server.http.post("/v1/messages?beta=true", json=body).status_code == 200
    prompt = server.last_prompt
    places = [
        prompt.index(text) for text in ("RULES", "the river", "LATE", "Error: [An image was left out", "NEXT")
    ]
    assert places == sorted(places)
    assert "billing" not in prompt and "web_search" not in prompt


def test_thinking_is_off_unless_asked_for_and_keeps_to_its_budget(scripted):
    server = scripted("<think>" + " of" * 30)
    create(server)
    assert server.last_prompt.endswith("</think>\n\n")
    thinking, text = create(server, thinking={"type": "enabled", "budget_tokens": 4}).content
    assert (thinking.thinking, text.type) == (" of" * 4, "text")


def test_old_thinking_is_cleared_when_the_request_asks(scripted):
    server = scripted("", "tags")
    turns = [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": f"MUSING{turn}", "signature": ""}]}
        for turn in (1, 2)
    ]
    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    create(
        server,
        [*HELLO, turns[0], *HELLO, turns[1], *HELLO],
        extra_body={"context_management": {"edits": [edit]}},
    )
    assert ("MUSING1" in server.last_prompt, "MUSING2" in server.last_prompt) == (False, True)


def test_cache_control_pins_the_prompt_and_usage_says_so(scripted):
    server, system = (
        scripted(""),
        [{"type": "text", "text": words(200), "cache_control": {"type": "ephemeral"}}],
    )
    first, second = (
        create(server, system=system, extra_body={"cache_salt": "pinned"}).usage for _ in range(2)
    )
    total = prompt_tokens(first)
    assert (first.cache_read_input_tokens, first.cache_creation_input_tokens) == (0, total // 64 * 64)
    assert (second.cache_read_input_tokens, second.cache_creation_input_tokens) == (total - 1, 0)
    assert server.metric("longreach_kept_pages") >= total // 64


@pytest.mark.parametrize("stream", [False, True])
def test_each_stop_reason(scripted, server, stream):
    stopped = create(scripted("One. Two."), stream=stream, stop_sequences=["Tw"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "One. ",
        "stop_sequence",
        "Tw",
    )
    assert create(scripted("One. Two."), stream=stream, max_tokens=2).stop_reason == "max_tokens"
    full = create(
        server, [{"role": "user", "content": words(LIMIT - 20)}], stream, extra_body={"ignore_eos": True}
    )
    assert full.stop_reason == "model_context_window_exceeded"


def test_a_cut_call_is_never_closed(scripted):
    server = scripted(SCRIPT)
    fields = {"tools": MESSAGES_TOOLS, "thinking": ADAPTIVE, "max_tokens": tokens_until(server, "days")}
    whole = create(server, **fields)
    assert ([block.type for block in whole.content], whole.stop_reason) == (
        ["thinking", "text"],
        "max_tokens",
    )
    events = [
        event.type
        for event in client(server).create(model=server.model, messages=HELLO, stream=True, **fields)
    ]
    assert (events.count("content_block_start"), events.count("content_block_stop")) == (3, 2)


def test_tool_choice_a_schema_and_a_prefilled_answer(scripted, server):
    (call,) = create(server, tools=MESSAGES_TOOLS, tool_choice={"type": "tool", "name": "weather"}).content
    (text,) = create(server, output_config={"format": {"type": "json_schema", "schema": PLACE}}).content
    assert call.input.keys() == json.loads(text.text).keys() == {"city", "days"}
    one = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.type for block in create(server, tools=MESSAGES_TOOLS[:1], tool_choice=one).content] == [
        "tool_use"
    ]
    create(scripted(""), [*HELLO, {"role": "assistant", "content": "It is"}])
    assert scripted("").last_prompt.endswith("assistant\nIt is")


@pytest.mark.parametrize(
    ("fields", "error", "words_in_it"),
    [
        (
            {"messages": [{"role": "user", "content": words(LIMIT)}]},
            anthropic.BadRequestError,
            r"prompt is too long: \d+ tokens > 1023 maximum",
        ),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, anthropic.BadRequestError, "text only"),
        ({"messages": [{"role": "user", "content": [5]}]}, anthropic.BadRequestError, "messages.0.content.0"),
        ({"tool_choice": {"type": "tool"}}, anthropic.BadRequestError, "needs a name"),
        (
            {"extra_body": {"context_management": {"edits": [{"type": "compact"}]}}},
            anthropic.BadRequestError,
            "context_management",
        ),
        ({"model": "other"}, anthropic.NotFoundError, "other"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_anthropics_shape(server, fields, error, words_in_it):
    with pytest.raises(error, match=words_in_it) as caught:
        create(server, stream=True, **fields)
    kind = "not_found_error" if error is anthropic.NotFoundError else "invalid_request_error"
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)


def test_a_key_goes_in_x_api_key_and_prefill_sends_pings(tiny):
    with serving_in_process(tiny, api_keys=("secret",), keep_alive=0.001, max_step_tokens=8) as server:
        fields = {
            "model": server.model,
            "messages": [{"role": "user", "content": words(30)}],
            "max_tokens": 1,
        }
        with pytest.raises(anthropic.AuthenticationError) as caught:
            client(server, "wrong").create(**fields)
        assert caught.value.body["error"]["type"] == "authentication_error"
        with ExitStack() as hold:
            hold.enter_context(server.holding_sequences(8))
            with client(server, "secret").with_streaming_response.create(**fields, stream=True) as response:
                names = (line for line in response.iter_lines() if line.startswith("event: "))
                assert [next(names) for _ in range(3)] == [
                    "event: message_start",
                    "event: ping",
                    "event: ping",
                ]
                hold.close()
                assert list(names)[-2:] == ["event: message_delta", "event: message_stop"]


def test_documents_and_search_results_reach_the_prompt_as_text(scripted):
    blocks = [
        {
            "type": "document",
            "title": "ONE",
            "source": {"type": "text", "media_type": "text/plain", "data": "TWO"},
        },
        {"type": "document", "source": {"type": "content", "content": [{"type": "text", "text": "THREE"}]}},
        {
            "type": "search_result",
            "source": "FOUR",
            "title": "FIVE",
            "content": [{"type": "text", "text": "SIX"}],
        },
    ]
    create(scripted(""), [{"role": "user", "content": blocks}])
    assert all(word in scripted("").last_prompt for word in ("ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX"))
