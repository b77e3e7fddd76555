"""Rewriting a conversation that a template cannot express into one that it can, with nothing lost."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal

from longreach_server.chat.conversation import Message, ToolCall, count_leading_system, merge_messages
from longreach_server.chat.formats import CallFormat

_FILLER = Message("assistant", "OK.")


@dataclass(frozen=True)
class Adaptations:
    """The rewrites that a template needs. Each changes only the messages that it is about."""

    calls_as_text: bool = False  # calls become text, in the model's format
    results_as_user: bool = False  # results become user messages
    late_system_as_user: bool = False  # it stays in place, so the cached prefix before it still hits
    merge_system: bool = False  # the system messages that open the chat become one
    system_as_user: bool = False
    alternate: bool = False  # neighbours of one role are merged, and a user speaks first
    answer_before_user: bool = False  # a short answer goes between a tool loop and the next user message
    name_results: bool = False  # a result gets the name of the tool that was called
    single_calls: bool = False  # each call gets a message of its own, followed by its result
    # The text beside calls may become a message of its own, or be put back after rendering.
    text_with_calls: Literal["kept", "separate", "inserted"] = "kept"


@dataclass(frozen=True)
class Adapted:
    messages: list[Message]
    inserted_texts: list[str]  # each goes before the call whose name starts with its tag

    def finish(self, rendered: str, tag: str, call_format: CallFormat) -> str:
        if not self.inserted_texts:
            return rendered
        pending = dict(enumerate(self.inserted_texts))

        def insert(match: re.Match[str]) -> str:
            return pending.pop(int(match[2]), "") + match[1] if match[1] else ""

        return re.sub(f"({re.escape(call_format.open)})?{tag}([0-9]+){tag}", insert, rendered)


def adapt(messages: list[Message], needs: Adaptations, call_format: CallFormat, tag: str) -> Adapted:
    """`tag` is a text that the conversation does not contain."""
    leading = count_leading_system(messages)
    system, turns = messages[:leading], list(_rewrite_each(messages[leading:], needs, call_format))
    if needs.merge_system:
        system = _merge_neighbours(system)
    if needs.system_as_user:
        system, turns = [], [*(replace(message, role="user") for message in system), *turns]
    if needs.alternate:
        turns = _merge_neighbours([turn for turn in turns if turn != Message("assistant")])
        if not turns or turns[0].role != "user":
            turns.insert(0, Message("user"))
    if needs.answer_before_user:
        turns = list(_with_answers_before_users(turns))
    if needs.single_calls:
        turns = list(_one_call_at_a_time(turns))

    adapted = Adapted(system, [])
    for turn in turns:
        if turn.calls and turn.content and needs.text_with_calls == "separate":
            adapted.messages.extend([Message("assistant", turn.content), replace(turn, content="")])
        elif turn.calls and turn.content and needs.text_with_calls == "inserted":
            first, *others = turn.calls
            tagged = replace(first, name=f"{tag}{len(adapted.inserted_texts)}{tag}{first.name}")
            adapted.inserted_texts.append(turn.content)
            adapted.messages.append(replace(turn, content="", calls=(tagged, *others)))
        else:
            adapted.messages.append(turn)
    return adapted


def _rewrite_each(messages: list[Message], needs: Adaptations, call_format: CallFormat) -> Iterator[Message]:
    open_calls: tuple[ToolCall, ...] = ()
    answered_count = 0
    for message in messages:
        if message.role != "tool":
            open_calls, answered_count = message.calls, 0
        elif open_calls:
            if message.call_id is None:  # results without ids come in the calls' order
                message = replace(message, call_id=open_calls[min(answered_count, len(open_calls) - 1)].id)
            answered_count += 1
        if message.role == "tool" and (needs.results_as_user or not open_calls):
            yield Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        elif message.role == "tool" and needs.name_results and not message.name:
            answered = next((call for call in open_calls if call.id == message.call_id), open_calls[0])
            yield replace(message, name=answered.name)
        elif message.role == "system" and needs.late_system_as_user:
            yield replace(message, role="user")
        elif message.calls and needs.calls_as_text:
            text = message.content.removesuffix("\n") + "\n" if message.content else ""
            yield replace(message, content=text + call_format.write(message.calls), calls=())
        else:
            yield message


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        merged += run if role == "tool" else [merge_messages(run)]
    return merged


def _with_answers_before_users(messages: list[Message]) -> Iterator[Message]:
    in_tool_loop = False
    for message in messages:
        if message.role == "user" and in_tool_loop:
            yield _FILLER
        in_tool_loop = message.role == "tool" or bool(message.calls)
        yield message


def _one_call_at_a_time(messages: list[Message]) -> Iterator[Message]:
    exchanges: list[tuple[Message, list[Message]]] = []  # a message, and the results that follow it
    for message in messages:
        if message.role == "tool" and exchanges:
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    for message, results in exchanges:
        if len(message.calls) < 2:
            yield from (message, *results)
            continue
        positions = {call.id: position for position, call in enumerate(message.calls)}
        answers: list[list[Message]] = [[] for _ in message.calls]
        for order, result in enumerate(results):  # by id, or else in order
            answers[positions.get(result.call_id or "", min(order, len(answers) - 1))].append(result)
        for position, call in enumerate(message.calls):
            yield replace(Message("assistant") if position else message, calls=(call,))
            yield from answers[position]
