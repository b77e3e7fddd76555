"""Checking that a template loses nothing of a conversation.

The conversation's skeleton has the same structure, with a numbered label in place of each text. No filter
changes a label, so the rendered skeleton shows exactly what is missing or out of order.
"""

import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from itertools import pairwise

from longreach_server.chat.conversation import Conversation, Message, Tool, ToolCall, count_leading_system
from longreach_server.chat.templates.renderer import RenderError

_LABEL = re.compile(r"707([0-9]{6})707")


def _probe_tool(name: str) -> Tool:
    properties = {"key": {"type": "string", "description": "A key."}}
    return Tool(name, "A tool.", {"type": "object", "properties": properties, "required": ["key"]})


PROBE_TOOLS = [_probe_tool("probelisted")]


def find_fault(conversation: Conversation, render: Callable[[Conversation], str]) -> str | None:
    """What goes wrong when `render` is given a conversation of this structure, or None."""
    required: list[str] = []  # what each label stands for
    ordered: list[int] = []

    def label(what: str) -> str:
        required.append(what)
        return f"707{len(required) - 1:06}707"

    messages, leading = [], count_leading_system(conversation.messages)
    for index, message in enumerate(conversation.messages):
        where = f"message {index} ({message.role})"
        content = message.content and label(f"the text of {where}")
        # Templates may move the opening system text, and put results beside their calls.
        if content and index >= leading and message.role != "tool" and not message.calls:
            ordered.append(len(required) - 1)
        calls = tuple(
            ToolCall(call.id, f"f{label(f'a call in {where}')}", {"key": label(f"arguments in {where}")})
            for call in message.calls
        )
        reasoning = message.reasoning and "Hm."  # a template may drop this on purpose
        messages.append(replace(message, content=content, reasoning=reasoning, calls=calls))
    tools = [_probe_tool(f"f{label('the tools')}")] if conversation.tools else []

    try:
        rendered = render(replace(conversation, messages=messages, tools=tools))
    except RenderError as error:
        return str(error)
    positions = {int(match[1]): match.start() for match in _LABEL.finditer(rendered)}
    if missing := next((what for number, what in enumerate(required) if number not in positions), None):
        return f"it leaves out {missing}"
    moved = (later for earlier, later in pairwise(ordered) if positions[later] < positions[earlier])
    return next((f"it moves {required[number]}" for number in moved), None)


def structure_key(conversation: Conversation) -> Hashable:
    """Equal for conversations that start and end alike, and have the same runs of three messages.

    A template treats those alike. So an agent's loop is checked in its first few turns, and not again.
    """
    shapes = list(map(_shape, conversation.messages))
    runs = frozenset(zip(shapes, shapes[1:], shapes[2:], strict=False))
    options = (
        conversation.add_generation_prompt,
        conversation.continue_final_message,
        bool(conversation.tools),
    )
    return tuple(shapes[:3]), tuple(shapes[-3:]), runs, options, hash(repr(conversation.variables))


def _shape(message: Message) -> Hashable:
    texts = message.content, message.reasoning, message.call_id, message.name
    return message.role, min(len(message.calls), 2), *map(bool, texts)
