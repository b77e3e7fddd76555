"""Structured output: a constraint on the whole of a reply's answer."""

from dataclasses import dataclass

from longreach_server.chat.grammars.lark import Lark
from longreach_server.chat.schemas import Schema


@dataclass(frozen=True)
class AnswerFormat:
    """One of a JSON schema, a regular expression and a list of choices."""

    field: str  # of the request, for errors
    schema: Schema | None = None
    regex: str | None = None
    choices: list[str] | None = None

    def grammar(self, lark: Lark) -> str:
        if self.schema is not None:
            return lark.json(self.schema)
        if self.regex is not None:
            return lark.regex(self.regex)
        return lark.one_of(map(lark.client_text, self.choices or []))
