"""The conversation that every chat API translates its request to."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None  # a JSON schema
    strict: bool = False  # whether that schema is enforced even when the model is free not to call


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""  # an assistant's
    calls: tuple[ToolCall, ...] = ()  # an assistant's
    call_id: str | None = None  # of the call that a tool's result answers
    name: str | None = None

    def map_text(self, change: Callable[[Any], Any]) -> "Message":
        """A copy with `change` applied to every string, and to each call's arguments."""
        calls = (ToolCall(change(call.id), change(call.name), change(call.arguments)) for call in self.calls)
        texts = change(self.content), change(self.reasoning)
        return Message(self.role, *texts, tuple(calls), change(self.call_id), change(self.name))


@dataclass(frozen=True)
class Conversation:
    """Everything that decides a chat's prompt."""

    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False

    def with_messages(self, messages: list[Message]) -> "Conversation":
        return replace(self, messages=messages)


def count_leading_system(messages: list[Message]) -> int:
    """How many system messages open the chat. Any other system message is a late one."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def merge_messages(parts: list[Message]) -> Message:
    """One message with all the text and calls of several of the same role."""
    if len(parts) == 1:
        return parts[0]
    content = join_texts(*(part.content for part in parts))
    reasoning = join_texts(*(part.reasoning for part in parts))
    return Message(parts[0].role, content, reasoning, tuple(call for part in parts for call in part.calls))


def join_texts(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
