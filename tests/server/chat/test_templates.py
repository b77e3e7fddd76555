"""What reaches the prompt, on templates with the traits of real ones."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from transformers import PreTrainedTokenizerFast

from longreach_engine import RequestError, StartupError
from longreach_engine.model.checkpoint.download import download_config_files
from longreach_server.chat.conversation import Message, Tool, ToolCall
from longreach_server.chat.templates import renderer
from longreach_server.chat.templates.template import read_template_sources
from support.chats import CALLS, CLOCK, QUESTION, TEMPLATES, TOOLS, Chat
from support.models import write_tokenizer


def labelled(roles):
    """S, U and A are messages. c is a call, C is text with two calls, and T answers the next open call."""
    messages, open_ids = [], []
    for index, letter in enumerate(roles):
        if letter in "cC":
            open_ids = [f"call_0123456789abcdef{index}{call}" for call in range(1 + (letter == "C"))]
            calls = [ToolCall(id_, "edit", {"code": f"#{index}c{id_[-1]}#"}) for id_ in open_ids]
            messages.append(Message("assistant", f"#{index}#" if letter == "C" else "", calls=tuple(calls)))
        elif letter == "T":
            messages.append(Message("tool", f"#{index}#", call_id=open_ids.pop(0) if open_ids else "lost"))
        else:
            messages.append(Message({"S": "system", "U": "user", "A": "assistant"}[letter], f"#{index}#"))
    return messages


def assert_nothing_lost(chat, roles):
    messages = labelled(roles)
    prompt = chat.prompt(messages, TOOLS)
    assert sorted(re.findall(r"#\w+#", prompt)) == sorted(re.findall(r"#\w+#", repr(messages))), roles
    assert "Edit a file." in prompt and "Tell the time." in prompt
    spoken = range(len(roles) - len(roles.lstrip("S")), len(roles))
    places = [prompt.index(f"#{index}#") for index in spoken if roles[index] in "SUA"]
    assert places == sorted(places), roles


@pytest.mark.parametrize("roles", ["SSUUCTTSU", "SSUASU", "UU", "UCTT", "SUcT", "UCTTAUCTTU"])
def test_a_tool_loop_loses_nothing_and_instructions_stay_in_place(chat, roles):
    assert_nothing_lost(chat, roles)


def test_random_chats_lose_nothing(chat):
    rng = random.Random(0)
    for _ in range(60):
        turns = rng.choices(["S", "U", "U", "A", "cT", "CTT", "c", "CT", "T"], k=rng.randint(1, 7))
        assert_nothing_lost(chat, "".join(turns) + rng.choice(["U", "cT"]))


def test_a_tool_loop_only_ever_appends_to_its_prompt(chat):
    roles = "SSUUCTTScTSU"
    prompts = [chat.prompt(labelled(roles[:end]), TOOLS) for end in (7, 10, 12)]
    for earlier, later in pairwise(prompts):
        assert later.startswith(earlier[: earlier.rindex("#") + 1])


def as_transformers_takes(message):
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.calls
    ]
    fields = {"reasoning_content": message.reasoning, "tool_calls": calls, "tool_call_id": message.call_id}
    return {"role": message.role, "content": message.content} | {k: v for k, v in fields.items() if v}


def transformers_tokens(folder, messages, tools=()):
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in tools]
    return PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        [as_transformers_takes(message) for message in messages],
        tools=[{"type": "function", "function": function} for function in functions] or None,
        add_generation_prompt=True,
    )["input_ids"]


def test_a_plain_chat_has_the_tokens_that_transformers_gives(chat):
    text = " é {{ 7 * 7 }} <b>[0] 㐀 \\u3401\n"
    messages = [Message("system", text), QUESTION, Message("assistant", text), Message("user", text)]
    assert chat.encode(messages) == transformers_tokens(chat.folder, messages)


@pytest.mark.parametrize("name", ["hermes", "tags", "bare_json", "listed", "named", "bare_keys", "harmony"])
def test_a_tool_loop_that_the_template_can_express_has_them_too(chats, name):
    messages = [
        QUESTION,
        Message("assistant", calls=CALLS[:1]),
        Message("tool", "a < b", call_id=CALLS[0].id),
    ]
    assert chats(name).encode(messages, TOOLS) == transformers_tokens(chats(name).folder, messages, TOOLS)


@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_both_kinds_of_tokenizer_agree_with_transformers(tmp_path, style):
    messages = [Message("system", "be the river"), Message("user", " é {{ 7 * 7 }} <\n")]
    assert Chat(write_tokenizer(tmp_path, style)).encode(messages) == transformers_tokens(tmp_path, messages)


def test_neighbours_of_one_role_are_merged_for_a_template_that_needs_it(chats):
    prompt = chats("alternating").prompt(labelled("UUCTT"))
    assert prompt.startswith("<|turn|>user\n#0#\n\n#1#<|end|>")
    assert "#3#\n</tool_response>\n\n<tool_response>\n#4#" in prompt


def test_a_template_that_knows_nothing_of_tools_gets_results_from_the_user(tmp_path):
    assert "<|turn|>user\n<tool_response>\n#2#" in Chat(write_tokenizer(tmp_path)).prompt(
        labelled("UcT"), TOOLS
    )


def test_parallel_calls_are_replayed_one_by_one_with_their_own_results(chats):
    user, calls, first, second = labelled("UCTT")
    prompt = chats("bare_json").prompt([user, calls, second, first], TOOLS)
    assert re.findall(r"#\w+#", prompt) == ["#0#", "#1#", "#1c0#", "#2#", "#1c1#", "#3#"]


def test_a_long_id_is_mapped_alike_in_the_call_and_its_result(chats):
    prompt = chats("listed").prompt(labelled("SUCTT"), TOOLS)
    assert re.findall(r'"id": "(\w{9})"', prompt) == re.findall(r"\[RESULT\](\w{9})", prompt) != []
    assert "#2#[TOOL_CALLS][" in prompt  # where the model wrote it


def test_reasoning_is_shown_unless_the_template_drops_it_on_purpose(chats):
    messages = [QUESTION, Message("assistant", "", "MUSING", CALLS[:1]), Message("tool", "ok", call_id="a")]
    dropping = [name for name in TEMPLATES if "MUSING" not in chats(name).prompt(messages, TOOLS)]
    assert dropping == ["fenced"]
    assert "MUSING" not in chats("hermes").prompt([*messages, QUESTION], TOOLS)


def test_tools_reach_a_template_that_needs_their_optional_fields(chat):
    assert "clock" in chat.prompt([QUESTION], [Tool("clock")])


def test_tools_on_which_a_template_fails_are_listed_in_the_system_message(tmp_path):
    chat = Chat.with_template(
        tmp_path, "{{ tools[0].function.parameters.required[0] + '' if tools }}" + TEMPLATES["hermes"]
    )
    assert "<|turn|>system\nYou can use these tools:" in chat.prompt([QUESTION], [CLOCK])


@pytest.mark.parametrize(
    "requirement",
    [
        "{{ '' * tools | length }}",
        "{% for m in messages if m.role == 'assistant' %}{{ m.thinking + '' }}{% endfor %}",
    ],
)
def test_a_template_may_require_fields_that_a_chat_lacks(tmp_path, requirement):
    assert "#1#" in Chat.with_template(tmp_path, requirement + TEMPLATES["hermes"]).prompt(labelled("UAU"))


def test_a_template_may_take_content_only_as_parts(tmp_path):
    source = "{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"
    assert_nothing_lost(Chat.with_template(tmp_path, source), "SSUUCTTSU")


def test_calls_in_a_shape_that_no_parser_reads_are_replaced_by_json_in_markers(tmp_path):
    source = TEMPLATES["tags"].replace('"\\n</parameter>\\n"', '"</" ~ key ~ ">"')
    chat = Chat.with_template(tmp_path, source)
    assert chat.plan().parser_config.calls.description == "JSON after <tool_call>"
    assert "To use a tool, reply with" in chat.prompt([QUESTION], TOOLS)
    assert_nothing_lost(chat, "SSUUCTTSU")


def test_a_parameter_that_the_template_hides_goes_in_its_tools_description(tmp_path):
    listing = "{% for t in tools or [] %}{{ t.function.name ~ t.function.description }}"
    listing += "{% for k, v in t.function.parameters.properties.items() if k != 'type' %}{{ v }}{% endfor %}"
    chat = Chat.with_template(tmp_path, listing + "{% endfor %}" + TEMPLATES["alternating"])
    properties = {"type": {"description": "HIDDEN"}, "other": {"description": "SHOWN"}}
    prompt = chat.prompt([QUESTION], [Tool("f", "A tool.", {"properties": properties})])
    assert (prompt.count("HIDDEN"), prompt.count("SHOWN")) == (1, 1)


def test_a_late_system_message_is_rendered_alike_on_the_next_turn(tmp_path):
    source = TEMPLATES["alternating"].replace(
        'm.role != loop.cycle("user", "assistant")', '(m.role == "user") != loop.cycle(true, false)'
    )
    first, second = (
        Chat.with_template(tmp_path, source).prompt(labelled(roles), TOOLS) for roles in ("SUS", "SUScT")
    )
    assert second.startswith(first)


def test_results_without_ids_answer_their_calls_in_order(chat):
    user, calls, *results = labelled("UCTT")
    assert "#3#" in chat.prompt([user, calls, *(replace(result, call_id=None) for result in results)], TOOLS)


def test_a_template_that_runs_too_long_is_stopped(chats, monkeypatch):
    chat = chats("hermes")
    monkeypatch.setattr(renderer, "MAX_RENDER_SECONDS", -1)
    with pytest.raises(RequestError, match="ran for over"):
        chat.encode([QUESTION])


def test_a_final_message_is_continued(chat):
    messages = [QUESTION, Message("assistant", "It is")]
    assert chat.prompt(messages, continue_final_message=True, add_generation_prompt=False).endswith("It is")


def test_what_no_adaptation_can_save_is_refused_with_the_reason(tmp_path):
    chat = Chat.with_template(tmp_path, "{{ messages[-1].content }}")
    assert chat.prompt([QUESTION]) == "the river"
    with pytest.raises(RequestError, match=r"leaves out the text of message 0 \(user\)"):
        chat.prompt(labelled("UAU"))


def test_a_template_file_wins_and_its_refusal_is_passed_on(tmp_path):
    (write_tokenizer(tmp_path) / "chat_template.jinja").write_text(
        "{{ raise_exception('no way') }}", "utf-8-sig"
    )
    with pytest.raises(RequestError, match="no way"):
        Chat(tmp_path).encode([QUESTION])


def test_a_checkpoint_may_have_a_second_template_for_tools(tmp_path):
    named = [
        {"name": "default", "template": TEMPLATES["alternating"]},
        {"name": "tool_use", "template": TEMPLATES["pythonic"]},
    ]
    (write_tokenizer(tmp_path) / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    chat, messages = Chat(tmp_path), [QUESTION, replace(QUESTION, role="assistant", calls=CALLS[1:])]
    assert ("[clock()]" in chat.prompt(messages, TOOLS), "[clock()]" in chat.prompt(messages)) == (
        True,
        False,
    )


def test_a_model_with_no_template_points_to_completions(tmp_path):
    (write_tokenizer(tmp_path) / "tokenizer_config.json").unlink()
    with pytest.raises(RequestError, match="/v1/completions"):
        Chat(tmp_path).encode([QUESTION])


def test_a_broken_template_is_refused_at_start_up(tmp_path):
    with pytest.raises(StartupError, match="chat template"):
        Chat.with_template(tmp_path, "{% if")


def test_an_empty_template_file_is_refused_at_start_up(chats, tmp_path):
    (tmp_path / "own.jinja").write_text("\n")
    with pytest.raises(StartupError, match="is empty"):
        read_template_sources(tmp_path, str(tmp_path / "own.jinja"))


def test_the_format_of_calls_is_learned_from_the_template(chats):
    assert {name: chats(name).plan().parser_config.calls.description for name in TEMPLATES} == {
        "alternating": "JSON after <tool_call>",
        "bare_json": "bare JSON",
        "bare_keys": "a name and bare keys after <|tool_call>",
        "fenced": "a name and JSON after <|invoke|>",
        "harmony": "Harmony",
        "hermes": "JSON after <tool_call>",
        "listed": "JSON after [TOOL_CALLS]",
        "lists_tools": "JSON after <tool_call>",
        "named": "a name and JSON after [TOOL_CALLS]",
        "pythonic": "a name and bare keys after <|invoke|>",
        "tags": "key and value tags after <tool_call>",
        "tools_field": "JSON after <|tool_call|>",
    }


@pytest.mark.slow
def test_smollm3s_own_template_and_tokenizer():
    chat = Chat(download_config_files("HuggingFaceTB/SmolLM3-3B"))
    assert_nothing_lost(chat, "SSUUCTTSU")
    messages, tools = [Message("user", "<code>x[0]</code>")], [Tool("count", "Use n < 5", {"type": "object"})]
    assert chat.encode(messages, tools) == transformers_tokens(chat.folder, messages, tools)
