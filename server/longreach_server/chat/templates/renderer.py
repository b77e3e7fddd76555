"""Running a Jinja chat template on a conversation, in the form in which that template wants its input."""

import hashlib
import json
import re
import time
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal

import jinja2

from longreach_engine import RequestError
from longreach_server.chat.conversation import Conversation, Message, Tool, ToolCall, join_texts
from longreach_server.chat.formats import HERMES, CallFormat
from longreach_server.text.cancellation import stop_if_cancelled

MAX_RENDER_SECONDS = 20
_CONTINUE_HERE = "continueFinalMessageHere "
_WRITTEN_BY_MODEL = re.compile("[0-9a-f]{9}-([a-zA-Z0-9]{9})")  # a call's id: ours, and then the model's
_EXAMPLE_CALL = ToolCall("example01", "tool_name", {"parameter_name": "value"})


class RenderError(Exception):
    """The template raised an error."""


@dataclass(frozen=True)
class Dialect:
    """How a template wants its input. The defaults are transformers' conventions."""

    # Where tools go: in the `tools` variable, in that field of the system message, or in its text.
    tools: Literal["variable", "field", "text"] = "variable"
    explain_calls: bool = False  # the model must be told how to write a call
    content_parts: bool = False  # content is a list of parts, as for a multimodal model
    empty_tools: bool = False  # no tools are an empty list, and not None
    empty_reasoning: bool = False  # every assistant message needs the field
    arguments_as_text: bool = False
    null_content: bool = False  # for a message that has only calls
    short_ids: bool = False  # nine letters and digits


@dataclass(frozen=True)
class Renderer:
    template: jinja2.Template
    variables: dict[str, Any]  # the same for every conversation, such as bos_token
    today: date | None = None  # what the template is told, if not the real date
    dialect: Dialect = Dialect()
    call_format: CallFormat = HERMES

    def with_dialect(self, **changes: Any) -> "Renderer":
        return replace(self, dialect=replace(self.dialect, **changes))

    def render(self, conversation: Conversation) -> str:
        messages = [self._message(message) for message in conversation.messages]
        tools = [_tool(tool) for tool in conversation.tools]
        if tools and self.dialect.tools == "field":
            functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
            opening = (
                messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            )
            messages.insert(0, opening | {"tools": functions})
        if conversation.continue_final_message:
            messages[-1]["content"] = (messages[-1]["content"] or "") + _CONTINUE_HERE
        if self.dialect.content_parts:
            messages = [
                each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in messages
            ]
        variables = conversation.variables | self.variables
        variables |= {"strftime_now": self.today.strftime} if self.today else {}
        no_tools: list[object] | None = [] if self.dialect.empty_tools else None
        variables |= {
            "messages": messages,
            "tools": tools if tools and self.dialect.tools == "variable" else no_tools,
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        text = _run(self.template, {"documents": None} | variables)
        return _up_to_continuation(text) if conversation.continue_final_message else text

    def with_tools_explained(self, conversation: Conversation) -> Conversation:
        """Add to the system message whatever the template would not tell the model about its tools."""
        if not conversation.tools or not (self.dialect.tools == "text" or self.dialect.explain_calls):
            return conversation
        manual = f"To use a tool, reply with\n{self.call_format.write([_EXAMPLE_CALL]).strip()}"
        if self.dialect.tools == "text":
            listing = (json.dumps(_tool(tool)["function"], ensure_ascii=False) for tool in conversation.tools)
            manual = "\n".join(["You can use these tools:", *listing, manual])
        first, *rest = conversation.messages
        if first.role != "system":
            first, rest = Message("system"), conversation.messages
        return conversation.with_messages([replace(first, content=join_texts(first.content, manual)), *rest])

    def _message(self, message: Message) -> dict[str, Any]:
        fields: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning or (self.dialect.empty_reasoning and message.role == "assistant"):
            fields["reasoning_content"] = fields["thinking"] = message.reasoning  # templates read either
        if message.calls:
            fields["tool_calls"] = [self._call(call) for call in message.calls]
            if self.dialect.null_content:
                fields["content"] = fields["content"] or None
        if message.call_id is not None:
            fields["tool_call_id"] = self._id(message.call_id)
        if message.name is not None:
            fields["name"] = message.name
        return fields

    def _call(self, call: ToolCall) -> dict[str, Any]:
        as_text = self.dialect.arguments_as_text
        arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
        return {
            "id": self._id(call.id),
            "type": "function",
            "function": {"name": call.name, "arguments": arguments},
        }

    def _id(self, call_id: str) -> str:
        if written := _WRITTEN_BY_MODEL.fullmatch(call_id):
            return written[1]
        if self.dialect.short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", call_id):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id


def _run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    """Some templates take time that is quadratic in the number of messages, so it is bounded."""
    parts, deadline = [], time.monotonic() + MAX_RENDER_SECONDS
    try:
        for part in template.generate(variables):
            stop_if_cancelled()
            parts.append(part)
            if time.monotonic() > deadline:
                break
        else:
            return "".join(parts)
    except Exception as error:  # a template is a program, and can fail in any way on odd input
        raise RenderError(str(error)) from None
    problem = f"The chat template ran for over {MAX_RENDER_SECONDS} s on these messages. Send fewer."
    raise RequestError(problem, "messages")


def _tool(tool: Tool) -> dict[str, Any]:
    fields = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in fields.items() if value is not None},
    }


def _up_to_continuation(text: str) -> str:
    before, found, after = text.rpartition(_CONTINUE_HERE.strip())
    if not found:
        raise RenderError("it does not show the final message, so that cannot be continued")
    was_trimmed = not after.startswith(" ")
    return before.rstrip() if was_trimmed else before
