"""The events that a reply is parsed into, and that every API translates to its own wire format."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """More of the open call's arguments, as JSON. The closing brace comes only with `CallEnd`."""

    text: str


@dataclass(frozen=True, slots=True)
class CallEnd:
    """The open call is complete. A reply that is cut in mid-call ends without this."""


type Event = Text | Reasoning | CallStart | ArgumentsDelta | CallEnd
