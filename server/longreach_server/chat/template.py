"""A chat as token ids, by the checkpoint's template."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from longreach_engine import RequestError, StartupError
from longreach_server.chat import tool_calls as tool_text
from longreach_server.chat.output_parser import END_THINK, THINK
from longreach_server.text.tokenizer import Tokenizer

Message: TypeAlias = dict[str, Any]  # has "role", and "content" as one string


@dataclass(frozen=True)
class Rendering:
    """Everything besides the messages that decides a chat's tokens."""

    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    namespace: tuple[str, ...] = ()  # whose cache of tokenized text to use


PLAIN = Rendering()


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        file, saved = folder / "chat_template.jinja", tokenizer.settings.get("chat_template")
        try:
            if file.exists():
                saved = file.read_text("utf-8-sig")
            named = (
                {each["name"]: each["template"] for each in saved}
                if isinstance(saved, list)
                else {"default": saved}
            )
            self.source: str = named.get("default") or ""
            self._tool_source: str = named.get("tool_use") or self.source
            for source in (self.source, self._tool_source):
                render_jinja_template([], chat_template=source)  # compiles it
        except (OSError, UnicodeError, TemplateError, TypeError, KeyError) as error:
            raise StartupError(f"The chat template in {folder} cannot be used: {error}") from None
        self.call_format = tool_text.format_of(self._tool_source)
        self._edits = "replace" in self.source + self._tool_source  # it may delete part of a message
        self.reasons = THINK in self.source or END_THINK in self.source

    def encode(self, messages: list[Message], rendering: Rendering = PLAIN) -> list[int]:
        """Only the template can write a control token; one that a message spells stays text."""
        source = self._tool_source if rendering.tools else self.source
        if not source:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        # The model's own earlier turns may use markers such as <think>, which templates look for.
        messages = [self._escape(message, markers=message["role"] != "assistant") for message in messages]
        tools = self._escape(rendering.tools)
        if "tool_calls" not in source:
            messages = [tool_text.spell_out(message) for message in messages]
        if tools and "tools" not in source:
            messages = tool_text.describe_tools(messages, tools)
        try:
            rendered: Any = render_jinja_template(
                [messages],
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=rendering.add_generation_prompt,
                continue_final_message=rendering.continue_final_message,
                **self._escape(rendering.variables) | self._tokenizer.named_tokens,
            )
        except Exception as error:  # a template is a program, and can fail in any way on odd input
            raise RequestError(
                f"The model's chat template refused the messages: {error}", "messages"
            ) from None
        return self._tokenizer.encode(rendered[0][0], rendering.add_special_tokens, rendering.namespace)

    def opens_reasoning(self, prompt: list[int]) -> bool:
        ending = b"".join(map(self._tokenizer.token_bytes, prompt[-16:]))
        return self.reasons and ending.rstrip().endswith(THINK.encode())

    def _escape(self, value: Any, markers: bool = True) -> Any:
        match value:
            case str() if markers and self._edits:
                return self._tokenizer.escape_against_edits(value)
            case str():
                return self._tokenizer.escape(value, markers)
            case list():
                return [self._escape(item, markers) for item in value]
            case dict():
                return {
                    self._escape(key, markers): self._escape(item, markers) for key, item in value.items()
                }
        return value
