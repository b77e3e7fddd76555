"""Learning how a model writes calls and reasoning, from how its template renders examples of them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from longreach_server.chat.conversation import Conversation, Message, Tool, ToolCall
from longreach_server.chat.events import ArgumentsDelta, CallEnd
from longreach_server.chat.formats import (
    CALL_ID,
    CALL_INDEX,
    CALL_NAME,
    THINK_TAGS,
    CallFormat,
    JsonEnvelope,
    ObjectArguments,
    ReasoningFormat,
    TagArguments,
    is_marker,
    pieces,
)
from longreach_server.chat.parsing.output_parser import OutputParser, ParserConfig
from longreach_server.chat.templates.renderer import Renderer, RenderError
from longreach_server.chat.templates.skeleton import PROBE_TOOLS

_QUESTION, _ANSWER, _THOUGHT = "probequestion", "probeanswer", "probethought"
_ARGUMENTS = {"probea": True, "probeb": 7351, "probec": "valuec", "probed": "valued"}
_FIRST, _SECOND = ToolCall("probeid01", "probeone", _ARGUMENTS), ToolCall("probeid02", "probetwo", _ARGUMENTS)
_CHECKED_CALLS = (
    ToolCall("checkid01", "check_one", {"count": 2.5, "items": [1, {"a": "b"}], "text": " a < b\n c"}),
    ToolCall("checkid02", "check_two", {}),
)
_CALL = re.compile(
    "(?P<head>.*?)probea.*?(?P<true>true|True).*?probeb(?P<before_other>.*?)7351(?P<after_other>.*?)"
    "probec.*?valuec(?P<after_string>.*?)probed(?P<before_string>.*?)valued(?P<tail>.*)",
    re.DOTALL,
)
_ENVELOPE_OPEN = re.compile(r'(.*?)(?:\[\s*)?\{.*"(\w+)"\s*:\s*"', re.DOTALL)
_ENVELOPE_MIDDLE = re.compile(r'"\s*,.*"(\w+)"\s*:\s*', re.DOTALL)
# For templates that never render a message's reasoning.
_KNOWN_REASONING = (
    THINK_TAGS,
    ReasoningFormat("[THINK]", "[/THINK]"),
    ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
)


def assistant_turn(renderer: Renderer, message: Message) -> str:
    """All that follows the user's text, in a chat that ends with this message. Empty if that is refused."""
    tools = PROBE_TOOLS if message.calls else []
    chat = Conversation([Message("user", _QUESTION), message], tools, add_generation_prompt=False)
    try:
        return renderer.render(chat).rpartition(_QUESTION)[2]
    except RenderError:
        return ""


def _common_prefix(first: str, second: str) -> str:
    """In whole pieces, so that it never ends inside a marker."""
    pairs = zip(pieces(first), pieces(second), strict=False)
    return "".join(piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _common_suffix(first: str, second: str) -> str:
    pairs = zip(reversed(pieces(first)), reversed(pieces(second)), strict=False)
    return "".join(reversed([piece for piece, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]))


def _calls_text(renderer: Renderer, calls: tuple[ToolCall, ...]) -> str:
    """A turn of calls, from where it first differs from an answer."""
    before_answer = assistant_turn(renderer, Message("assistant", _ANSWER)).partition(_ANSWER)[0]
    turn = assistant_turn(renderer, Message("assistant", calls=calls))
    turn = turn.removeprefix(_common_prefix(turn, before_answer))
    for reasoning in _KNOWN_REASONING:
        opener, closer = re.escape(reasoning.open.strip()), re.escape(reasoning.close.strip())
        turn = re.sub(rf"^\s*{opener}\s*{closer}\s*", "", turn)
    return turn


def learn_call_format(renderer: Renderer) -> CallFormat | None:
    """None if the template does not render calls, or renders them in a way that no parser reads back."""
    end_of_turn = assistant_turn(renderer, Message("assistant", _ANSWER)).partition(_ANSWER)[2]
    turn = _calls_text(renderer, (_FIRST, _SECOND))
    if _SECOND.name not in turn:
        turn = _calls_text(renderer, (_FIRST,))
    opening, _, rest = turn.partition(_FIRST.name)
    calls = [_CALL.match(_with_placeholders(text)) for text in rest.split(_SECOND.name, 1)]
    if not (calls[0] and calls[-1]):
        return None
    unsorted = replace(_FIRST, arguments={"probed": "", "probec": ""})
    reordered = assistant_turn(renderer, Message("assistant", calls=(unsorted,)))
    notation = _learn_notation(calls[0], sorted_keys=reordered.find("probec") < reordered.find("probed"))
    if not notation:
        return None
    arguments, middle, arguments_end = notation
    close, terminator = _split_ending(calls[-1]["tail"].removeprefix(arguments_end), end_of_turn)
    between = calls[0]["tail"].removeprefix(arguments_end) if len(calls) > 1 else None
    opening = _with_placeholders(opening)
    form = CallFormat(
        opening, middle, arguments, close, between, _envelope(opening, middle, close), terminator
    )
    return form if _parses_back(renderer, form) else None


def _with_placeholders(text: str) -> str:
    text = re.sub("probeid0[12]", CALL_ID, re.sub(f"{_FIRST.name}|{_SECOND.name}", CALL_NAME, text))
    return "".join(CALL_INDEX if piece in ("0", "1", "2") else piece for piece in pieces(text))


def _learn_notation(
    call: re.Match[str], sorted_keys: bool
) -> tuple[ObjectArguments | TagArguments, str, str] | None:
    """The arguments' notation, the text between the name and them, and the text that ends them."""
    head, before_other, after_other = call["head"], call["before_other"], call["after_other"]
    if re.fullmatch(r'"\s*:\s*', before_other) and (start := re.search(r'\{\s*"$', head)):
        comma = ", " if "\n" in after_other else after_other[:-1]
        end = call["tail"][: call["tail"].find("}") + 1]
        return ObjectArguments(colon=before_other[1:], comma=comma), head[: start.start()], end
    if re.fullmatch(r"\s*[:=]\s*", before_other) and after_other.strip() == "," and head[-1:] in ("{", "("):
        brackets = ("{", "}") if head[-1] == "{" else ("(", ")")
        quote = call["before_string"].removeprefix(before_other)
        notation = ObjectArguments(brackets, quote, False, before_other, after_other, sorted_keys)
        return notation, head[:-1], quote + brackets[1]
    value_close = _common_prefix(call["after_string"], call["tail"])
    after_value = call["after_string"].removeprefix(value_close)
    key_open = _common_suffix(after_value, head)
    if not (value_close.strip() and key_open.strip() and call["before_string"].strip()):
        return None
    booleans = ("False", "True") if call["true"] == "True" else ("false", "true")
    separator = after_value.removesuffix(key_open)
    tags = TagArguments(key_open, call["before_string"], before_other, value_close, separator, booleans)
    return tags, head.removesuffix(key_open), value_close


def _split_ending(ending: str, end_of_turn: str) -> tuple[str, str]:
    """Split what follows the last call's arguments into the calls' close, and any terminator of their own."""
    shared = _common_suffix(ending.rstrip(), end_of_turn.rstrip())
    close = ending.rstrip().removesuffix(shared)
    last = "".join(pieces(close)[-1:])
    if end_of_turn.strip() and not shared.strip() and is_marker(last) and "/" not in last:
        return close.removesuffix(last), last
    return close, ""


def _envelope(opening: str, middle: str, close: str) -> JsonEnvelope | None:
    start, key = _ENVELOPE_OPEN.fullmatch(opening), _ENVELOPE_MIDDLE.fullmatch(middle)
    if not (start and key):
        return None
    close_marker = close.rpartition("}")[2].lstrip().removeprefix("]")
    return JsonEnvelope(start[1].strip(), close_marker.strip(), start[2], key[1])


def _parses_back(renderer: Renderer, form: CallFormat) -> bool:
    """Check the format on calls unlike those that it was learned from."""
    calls = _CHECKED_CALLS[: 1 if form.between is None else 2]
    tools = {call.name: Tool(call.name, None, {"properties": {"items": {"type": "array"}}}) for call in calls}
    config = ParserConfig(calls=form, tools=tools, continues=False)
    events = OutputParser(config).finish(_calls_text(renderer, calls), cut=False)
    arguments = "".join(event.text for event in events if isinstance(event, ArgumentsDelta))
    expected = "".join(json.dumps(call.arguments) for call in calls)
    return arguments == expected and events.count(CallEnd()) == len(calls)


def learn_reasoning_format(renderer: Renderer, calls: CallFormat | None) -> ReasoningFormat | None:
    """None if the template does not render a message's reasoning."""
    examples = [(Message("assistant", _ANSWER, _THOUGHT), _ANSWER)]
    if calls:  # some templates show reasoning only before a call, and some open the answer with a marker
        call_start = calls.open.split(CALL_ID)[0].split(CALL_INDEX)[0]
        examples.insert(0, (Message("assistant", "", _THOUGHT, (_FIRST,)), call_start))
    for message, following in examples:
        before, found, after = assistant_turn(renderer, message).partition(_THOUGHT)
        opening = before.removeprefix(_turn_start(renderer, before))
        close = after.partition(following or _FIRST.name)[0]
        if found and opening.strip() and close.strip():
            return ReasoningFormat(opening, close)
    return None


def _turn_start(renderer: Renderer, before_reasoning: str) -> str:
    """What precedes an assistant's own text: the generation prompt, less any reasoning that it opens."""
    prompt = _generation_prompt(renderer)
    shared = _common_prefix(before_reasoning, prompt)
    if before_reasoning.removeprefix(shared).strip():
        return shared
    parts = pieces(before_reasoning)
    last_marker = max((index for index, piece in enumerate(parts) if is_marker(piece)), default=len(parts))
    return "".join(parts[:last_marker])


def _generation_prompt(renderer: Renderer) -> str:
    with suppress(RenderError):
        return renderer.render(Conversation([Message("user", _QUESTION)])).rpartition(_QUESTION)[2]
    return ""


def known_reasoning_format(is_used: Callable[[str], bool]) -> ReasoningFormat | None:
    return next((form for form in _KNOWN_REASONING if is_used(form.open.strip())), None)


def shows_inline_reasoning(renderer: Renderer, form: ReasoningFormat) -> bool:
    return _THOUGHT in assistant_turn(renderer, Message("assistant", form.write(_THOUGHT) + _ANSWER))
