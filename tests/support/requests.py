"""One tool loop, as each API spells it."""

PLACE = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Oslo", "Köln"]}},
}
FUNCTIONS = [{"name": "weather", "parameters": PLACE}, {"name": "time", "parameters": {"properties": {}}}]
CHAT_TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]
MESSAGES_TOOLS = [
    {"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS
]

HELLO = [{"role": "user", "content": "the river"}]
CALLS = [("weather", '{"city": "Oslo", "days": 2}'), ("time", "{}")]


def hermes_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


THOUGHT = "<think>\nHm, both.\n</think>"
SCRIPT = f"{THOUGHT}\n\nSure.\n" + "\n".join(hermes_call(*call) for call in CALLS)


def tokens_until(server, text):
    """How many tokens of SCRIPT end just before this text."""
    return len(server.service.tokenizer.encode(SCRIPT[: SCRIPT.index(text)]))
