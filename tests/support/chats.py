"""Chat templates with the traits of real ones, and a tokenizer and a reply to go with each."""

import re
from pathlib import Path

from longreach_server.api.conversation_request import parse_arguments
from longreach_server.chat.conversation import Conversation, Message, Tool, ToolCall
from longreach_server.chat.events import ArgumentsDelta, CallEnd, CallStart, Reasoning, Text
from longreach_server.chat.parsing.output_parser import OutputParser
from longreach_server.chat.reply_plan import ReplyOptions, ReplyPlanner
from longreach_server.chat.templates.template import ChatTemplate, read_template_sources
from longreach_server.text.tokenizer import Tokenizer
from support.models import END_OF_TURN, add_tokens, write_tokenizer

TEMPLATES = {path.stem: path.read_text() for path in sorted(Path(__file__).with_name("templates").iterdir())}
_CONTROL = re.compile(r"<[|｜][^<>\s']+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>")  # noqa: RUF001
_MARKER = re.compile(r"</?(?:think|tool_call|tool_response)>")

EDIT = Tool(
    "edit",
    "Edit a file.",
    {
        "type": "object",
        "properties": {
            "code": {"type": "string"},
            "dry": {"type": "boolean"},
            "label": {"type": "string"},
            "line": {"type": "integer", "minimum": 1},
            "spans": {"type": "array", "items": {"$ref": "#/$defs/span"}},
        },
        "required": ["code"],
        "additionalProperties": False,
        "$defs": {"span": {"type": "object", "properties": {"to": {"type": ["number", "string"]}}}},
    },
)
CLOCK = Tool("clock", "Tell the time.", {"type": "object", "properties": {}})
TOOLS = [EDIT, CLOCK]
ARGUMENTS = {
    "code": "    if a < b[0]:\n\t\treturn \"é\\n\" + '}'\n",
    "dry": True,
    "label": "12",
    "line": 12,
    "spans": [{"to": 1.5}, {"to": "end"}],
}
CALLS = (ToolCall("call00001", "edit", ARGUMENTS), ToolCall("call00002", "clock", {}))
QUESTION = Message("user", "the river")


def write_template(folder, source, markers_are_tokens=True):
    """Put a template in a checkpoint's folder, and add the tokens that it writes to the tokenizer."""
    (folder / "chat_template.jinja").write_text(source)
    markers = sorted(set(_MARKER.findall(source))) if markers_are_tokens else []
    add_tokens(folder, markers, sorted(set(_CONTROL.findall(source))))
    return folder


class Chat:
    """A template with its tokenizer, and no model."""

    def __init__(self, folder, end_token=END_OF_TURN):
        self.folder, self.tokenizer = folder, Tokenizer(folder)
        self.template = ChatTemplate(read_template_sources(folder, None), self.tokenizer)
        self._planner = ReplyPlanner(self.tokenizer, frozenset([end_token]))

    @classmethod
    def with_template(cls, folder, source, markers_are_tokens=True):
        return cls(write_template(write_tokenizer(folder), source, markers_are_tokens))

    def encode(self, messages, tools=(), **options):
        return self.template.encode(Conversation(list(messages), list(tools), **options))

    def decode(self, tokens):
        return b"".join(map(self.tokenizer.token_bytes, tokens)).decode(errors="replace")

    def prompt(self, messages, tools=(), **options):
        return self.decode(self.encode(messages, tools, **options))

    def plan(self, tools=TOOLS, variables=None, **options):
        conversation = Conversation([QUESTION], list(tools), variables or {})
        profile, prompt = self.template.profile(conversation), self.template.encode(conversation)
        return self._planner.plan(profile, conversation, ReplyOptions(**options), prompt, ())

    def reply(self, message):
        """The text of an assistant's message, as the template writes it after its generation prompt."""
        prompt = self.prompt([QUESTION], TOOLS)
        whole = self.prompt([QUESTION, message], TOOLS, add_generation_prompt=False)
        if not whole.startswith(prompt):  # the prompt opens reasoning, which past turns do not show
            whole = whole.replace(prompt.removesuffix("<think>\n"), prompt + "\n</think>\n")
        assert whole.startswith(prompt)
        return re.sub(r"<\|(end|call|return|tool_response)\|?>$", "", whole.removeprefix(prompt))


def parse(config, pieces, cut=False):
    """A reply's reasoning, its text, and its calls. The arguments of one that is incomplete stay text."""
    parser = OutputParser(config)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish("", cut)
    calls = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append((event.name, ""))
        elif isinstance(event, ArgumentsDelta):
            calls[-1] = calls[-1][0], calls[-1][1] + event.text
        elif isinstance(event, CallEnd):
            calls[-1] = calls[-1][0], parse_arguments(calls[-1][1])
    texts = ("".join(event.text for event in events if isinstance(event, kind)) for kind in (Reasoning, Text))
    return (*texts, calls)


def random_split(text, rng):
    edges = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30)))
    return [text[start:end] for start, end in zip([0, *edges], [*edges, len(text)], strict=True)]
