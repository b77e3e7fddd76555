"""The Responses API, through the OpenAI SDK, and the shapes that Codex sends."""

import json
import random

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from longreach_server.api.openai.responses.tools import CustomInput
from support.chats import random_split
from support.models import words
from support.requests import (
    CALLS,
    CHAT_TOOLS,
    HELLO,
    RESPONSES_TOOLS,
    SCRIPT,
    THOUGHT,
    hermes_call,
    tokens_until,
)

EVENT = TypeAdapter(ResponseStreamEvent)
AGENT_TOOLS = [
    {"type": "namespace", "name": "notes", "description": "ABOUT NOTES", "tools": RESPONSES_TOOLS},
    {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "GRAMMAR"},
    },
    {"type": "web_search", "external_web_access": False},
    {"type": "tool_search", "execution": "client"},
]


def stream(server, **body):
    lines = server.http.post("/v1/responses", json=body | {"stream": True}).text.split("\n")
    return [EVENT.validate_json(line[6:]) for line in lines if line.startswith("data: ")]


def test_a_response_streams_the_items_that_the_whole_one_has(scripted):
    server = scripted(SCRIPT)
    body = {"model": server.model, "input": "the river", "tools": RESPONSES_TOOLS}
    whole = Response.model_validate(server.http.post("/v1/responses", json=body).json())
    events = stream(server, **body)
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    arguments = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(arguments) > 10 and "".join(arguments) == CALLS[0][1] + CALLS[1][1]
    with server.sdk.responses.stream(**body) as helper:
        helped = helper.get_final_response()
    for response in (whole, events[-1].response, helped):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm, both.", "Sure.")
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.usage.output_tokens == len(server.service.tokenizer.encode(SCRIPT)) + 1
        reasoning_tokens = response.usage.output_tokens_details.reasoning_tokens
        assert reasoning_tokens == len(server.service.tokenizer.encode(THOUGHT))


def test_a_responses_output_goes_back_in_as_the_same_chat_and_is_cached(scripted):
    server, shared = scripted(SCRIPT), {"instructions": "be", "tools": RESPONSES_TOOLS}
    first = server.sdk.responses.create(model=server.model, input=HELLO, **shared)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]
    ]
    second = server.sdk.responses.create(
        model=server.model, input=[*HELLO, *first.output, *results], **shared
    )
    assert second.usage.input_tokens_details.cached_tokens == first.usage.total_tokens - 1

    calls = [{"id": "a", "function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    answer = {"role": "assistant", "content": "Sure.", "reasoning": "Hm, both.", "tool_calls": calls}
    chat = [{"role": "system", "content": "be"}, *HELLO, answer, *[{"role": "tool", "content": "ok"}] * 2]
    usage = server.chat(chat, tools=CHAT_TOOLS).json()["usage"]
    assert (
        usage["prompt_tokens_details"]["cached_tokens"] + 1
        == usage["prompt_tokens"]
        == second.usage.input_tokens
    )


def test_a_cut_call_is_incomplete_and_never_done(scripted):
    server = scripted(SCRIPT)
    events = stream(
        server, input="the", tools=RESPONSES_TOOLS, max_output_tokens=tokens_until(server, "days")
    )
    assert (events[-1].type, events[-1].response.output[-1].status) == ("response.incomplete", "incomplete")
    done = [event.item.type for event in events if event.type == "response.output_item.done"]
    assert done == ["reasoning", "message"]


def test_an_agents_loop_with_namespaces_custom_and_hosted_tools_and_an_image(scripted):
    patch = '*** Begin\n+"é"\n'
    calls = (
        hermes_call("notes__weather", CALLS[0][1]),
        hermes_call("patch", json.dumps({"input": patch}, ensure_ascii=False)),
    )
    server = scripted("\n".join(calls))
    opening = [
        {
            "type": "message",
            "id": "m",
            "role": role,
            "content": [{"type": "input_text", "text": f"TEXT{index}"}],
        }
        for index, role in enumerate(["developer", "developer", "user", "user"])
    ]
    fields = {
        "tools": AGENT_TOOLS,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "prompt_cache_key": "a",
        "client_metadata": {"turn_id": "b"},
    }
    events = stream(server, input=opening, **fields)
    function, custom = first = events[-1].response.output
    assert (function.namespace, function.name, function.arguments) == ("notes", *CALLS[0])
    assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", patch)
    inputs = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    assert len(inputs) > 5 and "".join(inputs) == patch

    results = [
        {
            "type": "function_call_output",
            "call_id": function.call_id,
            "output": [{"type": "input_image", "image_url": "data:,"}],
        },
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "PATCHED"},
    ]
    second = stream(server, input=[*opening, *(item.to_dict() for item in first), *results], **fields)[
        -1
    ].response
    assert second.usage.input_tokens_details.cached_tokens == events[-1].response.usage.total_tokens - 1
    for text in (
        "TEXT0",
        "TEXT1",
        "TEXT2",
        "TEXT3",
        "ABOUT NOTES",
        "GRAMMAR",
        "[An image was left out",
        "PATCHED",
    ):
        assert text in server.last_prompt
    assert "search" not in server.last_prompt


def test_a_custom_tools_input_streams_whole_however_its_escapes_are_split():
    text, rng = 'a"\\ é\n🙂\\u', random.Random(0)
    for _ in range(200):
        reader = CustomInput()
        assert "".join(map(reader.feed, random_split(json.dumps({"input": text, "x": "y"}), rng))) == text


def test_responses_truncate_only_when_asked(server):
    def ask(**fields):
        return server.http.post(
            "/v1/responses", json={"input": words(2000), "max_output_tokens": 2} | fields
        ).json()

    assert (ask()["error"]["code"], ask()["error"]["param"]) == ("context_length_exceeded", "input")
    cut = ask(truncation="auto", ignore_eos=True)
    assert (cut["status"], cut["context"]["dropped_tokens"] > 0) == ("incomplete", True)


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"input": []},
        {"input": [{"type": "item_reference"}]},
        {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]},
        {"include": ["message.output_text.logprobs"]},
        {"tools": [{"type": "namespace", "name": "a", "tools": [5]}]},
        {"tool_choice": {"type": "web_search"}},
        {"seed": "x"},
        {"n": 2},
        {"bad_words": ["a"]},
    ],
    ids=lambda fields: str(fields)[:50],
)
def test_state_images_and_bad_fields_are_refused_by_name(server, fields):
    error = server.http.post("/v1/responses", json={"input": "the"} | fields).json()["error"]
    assert error["param"] == next(iter(fields))


def test_a_tool_in_a_namespace_can_be_forced(server):
    choice = {"type": "function", "namespace": "notes", "name": "weather"}
    body = {"input": "the", "tools": AGENT_TOOLS[:1], "tool_choice": choice, "truncation": "disabled"}
    (call,) = server.http.post("/v1/responses", json=body).json()["output"]
    assert (call["namespace"], call["name"]) == ("notes", "weather")
