"""The Responses API's kinds of tool. The model sees each as a plain function."""

import json
import re
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from longreach_server.api.conversation_request import MAX_TOOLS, ToolName, parse_arguments
from longreach_server.api.openai.chat_request import Function
from longreach_server.api.schema import Schema, Text
from longreach_server.chat.conversation import Tool, join_texts

_INPUT_SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT_START = '{"input": "'
# Whole characters of a JSON string. A high surrogate waits for its low one.
_STRING_RUN = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*')


class FunctionTool(Function):
    type: Literal["function"]


class InputFormat(Schema):
    type: Text
    syntax: Text = ""
    definition: Text = ""


class CustomTool(Schema):
    """It takes free text, which the model passes as the one argument `input`."""

    type: Literal["custom"]
    name: ToolName
    description: Text = ""
    format: InputFormat = InputFormat(type="text")

    def neutral(self) -> Tool:
        grammar = self.format.definition and f"The input follows this {self.format.syntax} grammar:"
        return Tool(self.name, join_texts(self.description, grammar, self.format.definition), _INPUT_SCHEMA)


class NamespaceTool(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: Annotated[
        list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ]


class HostedTool(Schema):
    """One that OpenAI's servers run, such as web_search. It is left out of the prompt."""

    type: Text


def _tool_tag(tool: Any) -> str:
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return f"as {kind}" if kind in ("function", "custom", "namespace") else "as hosted"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("as function")]
    | Annotated[CustomTool, Tag("as custom")]
    | Annotated[NamespaceTool, Tag("as namespace")]
    | Annotated[HostedTool, Tag("as hosted")],
    Discriminator(_tool_tag),
]


@dataclass(frozen=True)
class FlatTool:
    tool: Tool  # as the model sees it
    name: str  # as the client knows it
    namespace: str | None
    is_custom: bool


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def flatten(tools: list[AnyTool]) -> list[FlatTool]:
    flat = []
    for each in tools:
        if isinstance(each, FunctionTool | CustomTool):
            flat.append(FlatTool(each.neutral(), each.name, None, isinstance(each, CustomTool)))
        elif isinstance(each, NamespaceTool):
            for position, member in enumerate(each.tools):
                tool = replace(member.neutral(), name=flat_name(each.name, member.name))
                if position == 0 and each.description:
                    tool = replace(tool, description=join_texts(each.description, tool.description or ""))
                flat.append(FlatTool(tool, member.name, each.name, isinstance(member, CustomTool)))
    return flat


class CustomInput:
    """Recovers a custom tool's input from its call's arguments, while they stream."""

    def __init__(self) -> None:
        self._pending, self._state = "", "before"

    def feed(self, arguments: str) -> str:
        if self._state == "after":
            return ""
        self._pending += arguments
        if self._state == "before":
            if not self._pending.startswith(_INPUT_START):
                self._state = "before" if _INPUT_START.startswith(self._pending) else "after"
                return ""
            self._pending, self._state = self._pending.removeprefix(_INPUT_START), "inside"
        run = _STRING_RUN.match(self._pending)
        assert run
        self._pending = self._pending[run.end() :]
        if self._pending.startswith('"') or len(self._pending) > len(r"\ud83d\ude42"):
            self._state = "after"
        text: str = json.loads(f'"{run[0]}"')
        return text.encode(errors="replace").decode()

    @staticmethod
    def whole(arguments: str) -> str:
        """If the model named its one argument otherwise, that is still the input."""
        values = list(parse_arguments(arguments).values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else arguments
