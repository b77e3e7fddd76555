"""The ways that models write tool calls, and reading them back."""

import json
import re
import secrets
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    opener: str  # the text with which calls begin
    leads: bool  # whether that counts only at the start of a reply


HERMES = CallFormat("<tool_call>", leads=False)
MISTRAL = CallFormat("[TOOL_CALLS]", leads=False)
BARE_JSON = CallFormat("{", leads=True)  # Llama 3's, and what the grammar for a forced call writes
MARKERS = ("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

_BETWEEN = re.compile(r"(?:[\s;]|</?tool_call>|\[TOOL_CALLS\])*")
_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]\s*")  # Mistral's later form


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


def format_of(template: str) -> CallFormat:
    """A template with no format of its own is given Hermes's, by `describe_tools`."""
    if MISTRAL.opener in template:
        return MISTRAL
    return BARE_JSON if "ipython" in template and HERMES.opener not in template else HERMES


def parse_calls(text: str, names: frozenset[str], form: CallFormat) -> tuple[list[ToolCall], str]:
    """The calls to known tools in `text`, which starts with the format's opener, and the rest of it."""
    calls: list[ToolCall] = []
    rest, at = "", 0
    while at < len(text):
        start = _BETWEEN.match(text, at).end()  # type: ignore[union-attr]  # it matches nothing too
        named = _NAME_FIRST.match(text, start)
        try:
            value, end = json.JSONDecoder().raw_decode(text, named.end() if named else start)
            entries = [{"name": named[1], "arguments": value}] if named else value
            calls += [
                _call(entry, names, form) for entry in (entries if isinstance(entries, list) else [entries])
            ]
        except (ValueError, RecursionError):
            following = -1 if form.leads else text.find(form.opener, start)
            end = len(text) if following < 0 else following
            rest += text[start if calls else at : end]
        at = end
    return calls, rest


def _call(entry: Any, names: frozenset[str], form: CallFormat) -> ToolCall:
    if not (isinstance(entry, dict) and isinstance(entry.get("name"), str) and entry["name"] in names):
        raise ValueError("not a call")
    if form.leads and entry.keys() - {"name", "type"} not in ({"arguments"}, {"parameters"}):
        raise ValueError("an answer that happens to name a tool")
    arguments = entry.get("arguments", entry.get("parameters", {}))
    if not isinstance(arguments, dict):
        raise ValueError("not a call")
    # Half a surrogate pair goes back to being an escape.
    encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace")
    return ToolCall(secrets.token_hex(5)[:9], entry["name"], encoded.decode())  # Mistral insists on nine


def describe_tools(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Put the tools in the system message, for a template that would ignore them."""
    listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    manual = (
        f"You can use these tools:\n{listing}\nTo use one, reply with\n"
        '<tool_call>{"name": "the tool\'s name", "arguments": {...}}</tool_call>'
    )
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{manual}"}, *messages[1:]]
    return [{"role": "system", "content": manual}, *messages]


def spell_out(message: dict[str, Any]) -> dict[str, Any]:
    """A call or a result as ordinary text, for a template that would drop it."""
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", []))
    return message | {
        "content": message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    }
