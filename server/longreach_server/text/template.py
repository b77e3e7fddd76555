"""A chat as token ids, by the checkpoint's template."""

from pathlib import Path
from typing import Any, TypeAlias

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from longreach_engine import RequestError, StartupError
from longreach_server.text.tokenizer import Tokenizer

Message: TypeAlias = dict[str, Any]  # has "role", and "content" as one string


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        file, source = folder / "chat_template.jinja", tokenizer.settings.get("chat_template")
        if file.exists():
            try:
                source = file.read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise StartupError(f"Cannot read {file} as UTF-8 text: {error}.") from None
        elif isinstance(source, list):
            source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
        self._source: str | None = source
        try:
            render_jinja_template([], chat_template=source or "")  # compiles it
        except (TemplateError, TypeError) as error:
            raise StartupError(f"The chat template in {folder} is not valid: {error}") from None

    def encode(self, messages: list[Message]) -> list[int]:
        """Only the template can write a control token; one that a message spells stays text."""
        if not self._source:
            raise RequestError("This model has no chat template. Use /v1/completions.", "messages")
        variables: dict[str, Any] = self._tokenizer.named_tokens
        try:
            rendered: Any = render_jinja_template(
                [self._as_text(messages)],
                chat_template=self._source,
                add_generation_prompt=True,
                **variables,
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(
                f"The model's chat template refused the messages: {error}", "messages"
            ) from None
        return self._tokenizer.encode(rendered[0][0])

    def _as_text(self, value: Any) -> Any:
        match value:
            case str():
                return self._tokenizer.as_text(value)
            case list():
                return [self._as_text(item) for item in value]
            case dict():
                return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return value
