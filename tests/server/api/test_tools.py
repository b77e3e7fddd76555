"""Tool calls, reasoning and structured output through the SDK, in chat and in Responses."""

import json
from typing import Literal

import jsonschema
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from support.in_process import serving_in_process
from support.models import TEMPLATE, add_tokens, words, write_model

HELLO = [{"role": "user", "content": "the river"}]
PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Köln"]}},
}
FUNCTIONS = [{"name": "weather", "parameters": PLACE, "strict": True}, {"name": "time", "strict": True}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
FLAT_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
SCRIPT = (
    "<think>Hm, both.</think>Sure."
    '<tool_call>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}</tool_call>\n'
    '<tool_call>{"name": "time", "arguments": {}}</tool_call>'
)
CALLS = [("weather", '{"city": "Oslo", "days": 2}'), ("time", "{}")]


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    template = (
        "{# <think> <tool_call> #}{% if tools %}TOOLS {{ tools | tojson }}{% endif %}{{ flavour }}" + TEMPLATE
    )
    folder = write_model(tmp_path_factory.mktemp("scripted"))
    add_tokens(folder, ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    (folder / "chat_template.jinja").write_text(template)
    with serving_in_process(folder, max_context=2048) as running:
        running.script(SCRIPT)
        yield running


def prompt_text(server, **fields):
    tokens = server.http.post("/tokenize", json=fields).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


def test_reasoning_text_and_two_calls_arrive_whole_and_streamed(scripted):
    whole = ChatCompletion.model_validate(scripted.chat(HELLO, tools=TOOLS, max_tokens=200).json())
    with scripted.sdk.chat.completions.stream(model=scripted.model, messages=HELLO, tools=TOOLS) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    assert [call.index for delta in deltas for call in delta.tool_calls or []] == [0, 1]
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Hm, both.",
            "Sure.",
            "tool_calls",
        )
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
        assert len({call.id for call in message.tool_calls}) == 2


def test_tool_choice_none_and_no_parallel_calls_are_honoured(scripted):
    def message(**fields):
        return scripted.chat(HELLO, tools=TOOLS, max_tokens=200, **fields).json()["choices"][0]["message"]

    assert "tool_calls" not in message(tool_choice="none")
    assert len(message(parallel_tool_calls=False)["tool_calls"]) == 1


def test_a_marker_typed_by_a_user_stays_text(scripted):
    def spellings(role):
        body = {"messages": [{"role": role, "content": "<think>"}], "return_token_strs": True}
        return scripted.http.post("/tokenize", json=body).json()["token_strs"]

    assert "<think>" in spellings("assistant")
    assert "<think>" not in spellings("user")


def test_tools_and_variables_reach_the_template_or_the_system_message(scripted, server):
    native = prompt_text(scripted, messages=HELLO, tools=TOOLS, chat_template_kwargs={"flavour": "MINT"})
    assert (
        native.startswith('TOOLS [{"type": "function", "function": {"name": "weather"') and "MINT" in native
    )
    assert prompt_text(server, messages=HELLO, tools=TOOLS).startswith(
        "<s><|turn|>system\nYou can use these tools"
    )


@pytest.mark.parametrize("seed", range(4))
def test_forced_calls_obey_their_schemas_on_a_random_model(server, seed):
    def calls(choice):
        reply = server.chat(
            HELLO, tools=TOOLS, tool_choice=choice, max_tokens=None, seed=seed, parallel_tool_calls=False
        )
        (answer,) = reply.json()["choices"]
        assert (answer["finish_reason"], answer["message"]["content"]) == ("tool_calls", None)
        return [call["function"] for call in answer["message"]["tool_calls"]]

    (named,) = calls({"type": "function", "function": {"name": "weather"}})
    jsonschema.validate(json.loads(named["arguments"]), PLACE)
    assert calls("required")[0]["name"] in ("weather", "time")


def test_structured_output_parses_in_every_endpoint(server):
    asked = {"model": server.model, "messages": HELLO, "response_format": Verdict}
    choices = server.sdk.chat.completions.parse(**asked, n=4).choices
    assert [type(choice.message.parsed) for choice in choices] == [Verdict] * 4
    assert isinstance(
        server.sdk.responses.parse(model=server.model, input="the", text_format=Verdict).output_parsed,
        Verdict,
    )
    form = {"type": "json_schema", "json_schema": {"name": "place", "schema": PLACE}}
    jsonschema.validate(
        json.loads(server.complete("the", response_format=form, max_tokens=99).json()["choices"][0]["text"]),
        PLACE,
    )


def test_json_object_gives_an_object(server):
    closers = server.http.post("/tokenize", json={"prompt": '"}0', "add_special_tokens": False}).json()[
        "tokens"
    ]
    fields = {
        "response_format": {"type": "json_object"},
        "logit_bias": dict.fromkeys(closers[:2], 8),
        "max_tokens": 900,
    }
    for choice in server.chat(HELLO, **fields, n=4, seed=0).json()["choices"]:
        assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_a_response_streams_the_items_that_the_whole_one_has(scripted):
    body = {"model": scripted.model, "input": "the river", "tools": FLAT_TOOLS}
    whole = Response.model_validate(scripted.http.post("/v1/responses", json=body).json())
    lines = scripted.http.post("/v1/responses", json=body | {"stream": True}).text.splitlines()
    events = [
        TypeAdapter(ResponseStreamEvent).validate_json(line[6:])
        for line in lines
        if line.startswith("data: ")
    ]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    assert [event.sequence_number for event in events] == list(range(len(events)))
    with scripted.sdk.responses.stream(**body) as stream:
        helped = stream.get_final_response()
    for response in (whole, events[-1].response, helped):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm, both.", "Sure.")
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.usage.output_tokens == len(scripted.service.tokenizer.encode(SCRIPT)) + 1


def test_a_responses_output_goes_back_in_as_the_same_chat(scripted):
    first = scripted.sdk.responses.create(model=scripted.model, input=HELLO, tools=FLAT_TOOLS)
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "ok"} for call in first.output[2:]
    ]
    second = scripted.sdk.responses.create(
        model=scripted.model, instructions="be", input=[*HELLO, *first.output, *results]
    )
    calls = [{"id": "a", "function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    chat = [
        {"role": "system", "content": "be"},
        *HELLO,
        {"role": "assistant", "content": "Sure.", "tool_calls": calls},
    ]
    chat += [{"role": "tool", "content": "ok"}] * 2
    assert second.usage.input_tokens == scripted.chat(chat).json()["usage"]["prompt_tokens"]


def test_responses_truncate_only_when_asked_and_refuse_state(server):
    def ask(**fields):
        return server.http.post(
            "/v1/responses", json={"input": words(2000), "max_output_tokens": 2} | fields
        ).json()

    assert (ask()["error"]["code"], ask()["error"]["param"]) == ("context_length_exceeded", "input")
    cut = ask(truncation="auto", ignore_eos=True)
    assert (cut["status"], cut["context"]["dropped_tokens"] > 0) == ("incomplete", True)
    for fields in (
        {"previous_response_id": "resp_1"},
        {"input": []},
        {"input": [{"type": "item_reference"}]},
        {"seed": "x"},
        {"bad_words": ["a"]},
    ):
        assert ask(**fields)["error"]["param"] == next(iter(fields))


def in_schema(server, schema):
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return server.complete("the", response_format=form, max_tokens=30)


def test_a_schema_may_spell_a_control_token(server):
    assert in_schema(server, {"const": "a <|end|>"}).json()["choices"][0]["text"] == '"a <|end|>"'


@pytest.mark.parametrize("keyword", ["items", "additionalProperties", "allOf"])
@pytest.mark.parametrize(("links", "nesting"), [(5000, 1), (240, 1), (190, 1), (16, 55), (18, 25)])
def test_a_long_chain_of_references_never_ends_the_server(server, keyword, links, nesting):
    definitions = {str(links): {"type": "null"}}
    for link in range(links):
        schema = {"$ref": f"#/$defs/{link + 1}"}
        for _ in range(nesting):
            schema = {keyword: [schema] if keyword == "allOf" else schema}
        definitions[str(link)] = schema
    status = in_schema(server, {"$ref": "#/$defs/0", "$defs": definitions}).status_code
    assert status == 400 or (status == 200 and links < 5000)


@pytest.mark.parametrize("schema", [{"$ref": "#"}, {"const": 10**22}])
def test_a_schema_that_cannot_be_followed_is_the_clients_error(server, schema):
    assert in_schema(server, schema).status_code == 400
