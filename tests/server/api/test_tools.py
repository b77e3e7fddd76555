"""Tool calls and reasoning in Chat Completions, through the OpenAI SDK."""

import json

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from longreach_server.chat.conversation import Message, ToolCall
from support.chats import TEMPLATES, Chat
from support.requests import CALLS, CHAT_TOOLS, HELLO, PLACE, SCRIPT, THOUGHT, hermes_call, tokens_until


def ask(server, messages=HELLO, **fields):
    return server.chat(messages, **{"tools": CHAT_TOOLS, "max_tokens": None} | fields).json()


def message_of(server, **fields):
    return ask(server, **fields)["choices"][0]["message"]


def calls_of(message):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]


def test_reasoning_text_and_two_calls_arrive_whole_and_streamed(scripted):
    server, tools = (
        scripted(SCRIPT),
        [tool | {"function": tool["function"] | {"strict": True}} for tool in CHAT_TOOLS],
    )
    whole = ChatCompletion.model_validate(ask(server))
    with server.sdk.chat.completions.stream(model=server.model, messages=HELLO, tools=tools) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        streamed = stream.get_final_completion()
    parts = [call for delta in deltas for call in delta.tool_calls or []]
    assert [part.index for part in parts if part.id] == [0, 1]
    assert len([part for part in parts if part.index == 0]) > 10
    for choice in (whole.choices[0], streamed.choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Hm, both.", "Sure.")
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
        assert (len({call.id for call in message.tool_calls}), choice.finish_reason) == (2, "tool_calls")
    reasoning_tokens = whole.usage.completion_tokens_details.reasoning_tokens
    assert reasoning_tokens == len(server.service.tokenizer.encode(THOUGHT))


def test_tool_choice_none_and_no_parallel_calls_are_honoured(scripted):
    assert "tool_calls" not in message_of(scripted(SCRIPT), tool_choice="none")
    assert calls_of(message_of(scripted(SCRIPT), parallel_tool_calls=False)) == CALLS[:1]


def test_a_reply_that_ends_in_mid_call_ends_with_length(scripted):
    cut = ask(scripted(SCRIPT), max_tokens=tokens_until(scripted(SCRIPT), "days"))
    for reply in (cut, ask(scripted(SCRIPT[: SCRIPT.index("days")]))):
        (choice,) = reply["choices"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("length", "Sure.")
        assert "tool_calls" not in choice["message"]


def test_stop_strings_apply_to_the_answer_alone(scripted):
    message = message_of(scripted("<think>Question: why?</think>So. Question: who?"), stop=["Question:"])
    assert (message["reasoning"], message["content"]) == ("Question: why?", "So. ")
    message = message_of(scripted(SCRIPT), stop=["Oslo", ".!"])
    assert (message["content"], calls_of(message)) == ("Sure.", CALLS)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.slow
def test_a_call_in_the_models_own_form_is_returned_and_then_found_in_the_cache(scripted, template, choice):
    chat = Chat(scripted("", template).service.engine.info.folder)
    call = ToolCall("call00001", "weather", json.loads(CALLS[0][1]))
    server = scripted(chat.reply(Message("assistant", calls=(call,))), template)
    first = ask(server, tool_choice=choice, cache_salt=choice)
    message = first["choices"][0]["message"]
    assert (calls_of(message), message["content"]) == (CALLS[:1], None)

    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "rain"}
    if template == "listed":  # the model writes its id after the arguments, when the call has one already
        message["tool_calls"][0]["id"] = result["tool_call_id"] = call.id
    second = ask(server, [*HELLO, message, result], max_tokens=1, cache_salt=choice)
    expected = first["usage"]["total_tokens"] - 1
    if template == "fenced":  # it drops the <think> that its generation prompt opened
        expected = first["usage"]["prompt_tokens"] - 2
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= expected


def test_a_token_that_ends_a_turn_of_calls_stops_the_reply(scripted):
    reply = ask(scripted("<|tool_call>call:time{}<tool_call|><|tool_response>invented", "bare_keys"))
    assert (reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]) == (
        None,
        "tool_calls",
    )


def test_strict_holds_when_the_model_is_free_not_to_call(scripted):
    strict = [{"type": "function", "function": {"name": "weather", "parameters": PLACE, "strict": True}}]
    server = scripted("Sure.\n" + hermes_call("weather", '{"city": "Rome", "days": 0}'))
    assert json.loads(calls_of(message_of(server))[0][1]) == {"city": "Rome", "days": 0}
    jsonschema.validate(json.loads(calls_of(message_of(server, tools=strict, seed=0))[0][1]), PLACE)
    assert message_of(scripted("No need."), tools=strict)["content"] == "No need."


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_forced_calls_obey_their_schemas_on_a_random_model(server, seed):
    def calls(choice):
        tools = [CHAT_TOOLS[0], {"type": "function", "function": {"name": "time"}}]
        (answer,) = ask(server, tools=tools, tool_choice=choice, seed=seed, parallel_tool_calls=False)[
            "choices"
        ]
        assert (answer["finish_reason"], answer["message"]["content"]) == ("tool_calls", None)
        return calls_of(answer["message"])

    [(_, arguments)] = calls({"type": "function", "function": {"name": "weather"}})
    jsonschema.validate(json.loads(arguments), PLACE)
    assert calls("required")[0][0] in ("weather", "time")


def test_a_thinking_budget_closes_the_reasoning_and_the_answer_goes_on(scripted):
    reply = ask(
        scripted("<think>" + " of" * 6 + "\n" + " of" * 30), thinking_token_budget=6, max_tokens=20, tools=[]
    )
    message = reply["choices"][0]["message"]
    assert message["reasoning"] == " of" * 6
    assert message["content"].startswith(" of")
    assert reply["usage"]["completion_tokens_details"]["reasoning_tokens"] == len(
        ["<think>", *[" of"] * 6, "\n", "</think>"]
    )


def test_a_marker_typed_by_a_user_stays_text(scripted):
    def spellings(role):
        body = {"messages": [{"role": role, "content": "<think>"}], "return_token_strs": True}
        return scripted("").http.post("/tokenize", json=body).json()["token_strs"]

    assert "<think>" in spellings("assistant")
    assert "<think>" not in spellings("user")


def test_tools_and_variables_reach_the_template_or_the_system_message(scripted, server):
    native = scripted("").prompt(messages=HELLO, tools=CHAT_TOOLS, chat_template_kwargs={"flavour": "MINT"})
    assert native.startswith('<|turn|>tools\n[{"type": "function", "function": {"name": "weather"')
    assert "MINT" in native
    assert server.prompt(messages=HELLO, tools=CHAT_TOOLS).startswith(
        "<s><|turn|>system\nYou can use these tools"
    )


@pytest.mark.parametrize(
    "arguments", ['{"path": "a', "[1]", '{"a": "\\ud800"}', "[" * 600 + "]" * 600], ids=len
)
def test_a_past_call_with_faulty_arguments_is_shown_so_that_the_model_can_retry(scripted, arguments):
    call = {"id": "a", "function": {"name": "weather", "arguments": arguments}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    assert json.dumps(arguments) in scripted("").prompt(messages=messages)


def test_an_image_from_a_tool_becomes_a_note_and_one_from_the_user_is_refused(server):
    content = [{"type": "text", "text": "see"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    assert "see\n[An image was left out" in server.prompt(
        messages=[*HELLO, {"role": "tool", "content": content}]
    )
    assert "text only" in ask(server, [{"role": "user", "content": content}])["error"]["message"]


def test_a_past_refusal_is_shown_and_the_older_form_of_a_call_is_refused(server):
    assert "NEVER" in server.prompt(messages=[*HELLO, {"role": "assistant", "refusal": "NEVER"}])
    older = {"role": "assistant", "function_call": {"name": "time", "arguments": "{}"}}
    assert "function_call" in ask(server, [*HELLO, older])["error"]["message"]


@pytest.mark.parametrize("template", ["lists_tools", "hermes", "tags", "named"])
def test_a_forced_call_after_reasoning_is_found_in_the_cache(scripted, template):
    chat = Chat(scripted("", template).service.engine.info.folder)
    call = ToolCall("call00001", "weather", json.loads(CALLS[0][1]))
    server = scripted(chat.reply(Message("assistant", "", "Hm.", (call,))), template)
    first = ask(server, tool_choice="required", cache_salt="reasoned")
    message = first["choices"][0]["message"]
    assert (message["reasoning"], calls_of(message)) == ("Hm.", CALLS[:1])
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "rain"}
    second = ask(server, [*HELLO, message, result], max_tokens=1, cache_salt="reasoned")
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - 1
