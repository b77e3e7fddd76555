"""The content blocks of Anthropic's messages."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from longreach_server.api.conversation_request import MAX_MESSAGES, Content, non_text_part, text_of
from longreach_server.api.schema import JsonObject, Schema, Text
from longreach_server.chat.conversation import join_texts

_SIGNATURE_PREFIX = "longreach:"


def signature_holding(thinking: str) -> str:
    """Thinking that a request asks to omit travels in the signature, so that the next prompt has it."""
    return _SIGNATURE_PREFIX + base64.b64encode(thinking.encode()).decode()


class CacheControl(Schema):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] = "5m"


class Cacheable(Schema):
    cache_control: CacheControl | None = None


class DocumentSource(Schema):
    type: Text
    data: Text = ""
    content: Content = ""


class PlainBlock(Cacheable):
    """Text, or what stands in its place: a document, a search result, an image or a reference to a tool."""

    type: Annotated[Text, Field(max_length=64)]
    text: Text | None = None
    tool_name: Text | None = None
    title: Text = ""
    context: Text = ""
    source: DocumentSource | Text = ""
    content: Content = ""  # a search result's

    def as_text(self, from_tool: bool = False) -> str:
        source = self.source
        if self.type == "search_result" and isinstance(source, str):
            return join_texts(self.title, source, text_of(self.content, from_tool))
        if isinstance(source, DocumentSource) and source.type in ("text", "content"):
            return join_texts(self.title, self.context, source.data, text_of(source.content, from_tool))
        text = self.tool_name if self.type == "tool_reference" else self.text
        return non_text_part(self.type, from_tool) if text is None else text


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_LIST_OR_TEXT = BeforeValidator(_as_blocks, json_schema_input_type=str | list[dict[str, Any]])
PlainBlocks = Annotated[list[PlainBlock], Field(fail_fast=True, max_length=MAX_MESSAGES), _LIST_OR_TEXT]


class ThinkingBlock(Cacheable):
    thinking: Text = ""
    signature: str = ""

    def as_text(self) -> str:
        if not self.thinking and self.signature.startswith(_SIGNATURE_PREFIX):
            with suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(_SIGNATURE_PREFIX)).decode()
        return self.thinking


class ToolUseBlock(Cacheable):
    id: Text
    name: Text
    input: JsonObject = {}


class ToolResultBlock(Cacheable):
    tool_use_id: Text
    content: PlainBlocks = []
    is_error: bool = False

    def as_text(self) -> str:
        text = "\n".join(block.as_text(from_tool=True) for block in self.content)
        return f"Error: {text}" if self.is_error else text


_BLOCK_TAGS = {
    "thinking": "as thinking",
    "redacted_thinking": "as thinking",
    "tool_use": "as tool_use",
    "tool_result": "as tool_result",
}
Block = Annotated[
    Annotated[PlainBlock, Tag("as plain")]
    | Annotated[ThinkingBlock, Tag("as thinking")]
    | Annotated[ToolUseBlock, Tag("as tool_use")]
    | Annotated[ToolResultBlock, Tag("as tool_result")],
    Discriminator(
        lambda block: _BLOCK_TAGS.get(str(isinstance(block, dict) and block.get("type")), "as plain")
    ),
]
Blocks = Annotated[list[Block], Field(fail_fast=True, max_length=MAX_MESSAGES), _LIST_OR_TEXT]
