"""Learning at start-up what a template can express, by rendering probe conversations."""

import json
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any

from longreach_server.chat.conversation import Conversation, Message, Tool, ToolCall, join_texts
from longreach_server.chat.formats import HERMES, THINK_TAGS, CallFormat, ReasoningFormat, json_calls
from longreach_server.chat.templates import format_probes
from longreach_server.chat.templates.adaptation import Adaptations, adapt
from longreach_server.chat.templates.renderer import Renderer, RenderError
from longreach_server.chat.templates.skeleton import PROBE_TOOLS, find_fault

_CALLS = tuple(ToolCall(f"probeid0{number}", f"probe{number}", {"key": "text"}) for number in (1, 2))
_MESSAGES = {  # a probe is a string of these
    "S": Message("system", "text"),
    "U": Message("user", "text"),
    "A": Message("assistant", "text"),
    "_": Message("assistant"),
    "c": Message("assistant", calls=_CALLS[:1]),
    "C": Message("assistant", "text", "thought", _CALLS),
    "1": Message("tool", "text", call_id=_CALLS[0].id),
    "2": Message("tool", "text", call_id=_CALLS[1].id),
}
_PLAIN_CHATS = ("SU", "SSU", "UU", "AU", "UAAU", "U_U", "USU", "UAS", "SUASU")
_TOOL_CHATS = ("SU", "SSUU", "SUc1", "c1", "Uc2", "Uc1c1AU", "Uc1U", "UcU", "Uc1S")
_PARALLEL_CHATS = ("UC12", "UC12C12AU", "SSUUC12SU")
_PROBES = [
    Conversation([_MESSAGES[letter] for letter in chat], tools)
    for chats, tools in ((_PLAIN_CHATS, []), (_TOOL_CHATS + _PARALLEL_CHATS, PROBE_TOOLS))
    for chat in chats
]
_ALL_ADAPTATIONS = Adaptations(
    **{field.name: True for field in fields(Adaptations) if field.type is bool}, text_with_calls="inserted"
)
# Each is tried in turn, and kept if no probe fails for it. The most intrusive adaptations go first.
_RELAXATIONS: tuple[dict[str, Any], ...] = (
    {"calls_as_text": False, "results_as_user": False},
    {"calls_as_text": False},
    {"results_as_user": False},
    {"system_as_user": False},
    {"single_calls": False},
    {"text_with_calls": "separate"},
    {"text_with_calls": "kept"},
    {"late_system_as_user": False},
    {"answer_before_user": False},
    {"alternate": False},
    {"merge_system": False},
    {"name_results": False},
)


@dataclass(frozen=True)
class Profile:
    """All that is known of one template."""

    renderer: Renderer
    adaptations: Adaptations
    reasoning: ReasoningFormat
    reasons: bool  # whether the template or the tokenizer shows that the model reasons
    inline_reasoning: bool  # the template has no field for reasoning, but shows it if it is in the content
    hidden_parameters: tuple[str, ...]  # names that the template mistakes for a schema's keywords
    own_text: str  # everything that the probes made the template write

    @property
    def call_format(self) -> CallFormat:
        return self.renderer.call_format

    @property
    def description(self) -> str:
        needed = [
            name.replace("_", " ") + ("" if value is True else f" {value}")
            for name, value in vars(self.adaptations).items()
            if value not in (False, "kept")
        ]
        tools = "in the system message" if self.renderer.dialect.tools == "text" else "by the template"
        reasoning = f"after {' '.join(self.reasoning.open.split())}" if self.reasons else "none"
        found = f"tools listed {tools}, calls as {self.call_format.description}, reasoning {reasoning}"
        return f"{found}; adaptations: {', '.join(needed) or 'none'}"

    def prepare(self, conversation: Conversation) -> Conversation:
        """Move reasoning and parameters that the template would not print to where it prints them."""
        messages = [self._with_reasoning_inline(message) for message in conversation.messages]
        tools = [self._with_hidden_parameters_described(tool) for tool in conversation.tools]
        return replace(conversation, messages=messages, tools=tools)

    def _with_reasoning_inline(self, message: Message) -> Message:
        if not (message.reasoning and self.inline_reasoning):
            return message
        return replace(
            message, content=self.reasoning.write(message.reasoning) + message.content, reasoning=""
        )

    def _with_hidden_parameters_described(self, tool: Tool) -> Tool:
        properties = (tool.parameters or {}).get("properties")
        if not isinstance(properties, dict) or properties.keys().isdisjoint(self.hidden_parameters):
            return tool
        hidden = {key: properties[key] for key in self.hidden_parameters if key in properties}
        note = f"It also takes these parameters: {json.dumps(hidden, ensure_ascii=False)}"
        return replace(tool, description=join_texts(tool.description or "", note))

    def render(self, conversation: Conversation, adapted: bool, tag: str = "probetag") -> str:
        """`tag` is a text that the conversation does not contain."""
        conversation = self.renderer.with_tools_explained(conversation)
        if not adapted:
            return self.renderer.render(conversation)
        result = adapt(conversation.messages, self.adaptations, self.call_format, tag)
        rendered = self.renderer.render(conversation.with_messages(result.messages))
        return result.finish(rendered, tag, self.call_format)

    def find_fault(self, conversation: Conversation, adapted: bool) -> str | None:
        return find_fault(conversation, lambda skeleton: self.render(skeleton, adapted))


def learn_profile(renderer: Renderer, added_tokens: Container[str]) -> Profile:
    renderer = _learn_tools_dialect(_learn_required_fields(renderer))
    renderer, own_calls = _learn_calls_dialect(renderer)
    own_text = _own_text(renderer)

    def is_used(marker: str) -> bool:
        return marker in own_text or marker in added_tokens

    call_format = own_calls or _hinted_call_format(renderer, own_text, added_tokens)
    # The model knows a format that its own files show, unless they show calls that cannot be parsed.
    is_known = is_used(call_format.leading_openings[0]) or renderer.dialect.tools == "field"
    shows_calls = _CALLS[0].name in format_probes.assistant_turn(renderer, _MESSAGES["c"])
    explain_calls = not own_calls and (shows_calls or not is_known)
    renderer = replace(renderer, call_format=call_format).with_dialect(explain_calls=explain_calls)

    own_reasoning = format_probes.learn_reasoning_format(renderer, own_calls)
    found_reasoning = own_reasoning or format_probes.known_reasoning_format(is_used)
    reasoning = found_reasoning or THINK_TAGS  # some models use these though nothing in their files says so
    is_inline = not own_reasoning and format_probes.shows_inline_reasoning(renderer, reasoning)
    profile = Profile(
        renderer,
        _ALL_ADAPTATIONS,
        reasoning,
        bool(found_reasoning),
        is_inline,
        _hidden_parameters(renderer),
        own_text,
    )
    required = set() if own_calls else {"calls_as_text"}
    if not own_calls and renderer.dialect.tools == "text":
        required.add("results_as_user")  # the template may print any role, but the model never saw a tool's
    return _with_fewest_adaptations(profile, required)


def _learn_required_fields(renderer: Renderer) -> Renderer:
    chat = Conversation([_MESSAGES[letter] for letter in "UAU"])
    names = "content_parts", "empty_tools", "empty_reasoning"
    for values in product((False, True), repeat=len(names)):
        candidate = renderer.with_dialect(**dict(zip(names, values, strict=True)))
        if not find_fault(chat, candidate.render):
            return candidate
    return renderer


def _learn_tools_dialect(renderer: Renderer) -> Renderer:
    chat = Conversation([_MESSAGES["U"]], PROBE_TOOLS)
    for place in ("variable", "field"):
        if not find_fault(chat, renderer.with_dialect(tools=place).render):
            return renderer.with_dialect(tools=place)
    return renderer.with_dialect(tools="text")


def _learn_calls_dialect(renderer: Renderer) -> tuple[Renderer, CallFormat | None]:
    for as_text, null_content in product((False, True), repeat=2):
        candidate = renderer.with_dialect(arguments_as_text=as_text, null_content=null_content)
        if call_format := format_probes.learn_call_format(candidate):
            long_id = Message("assistant", calls=(replace(_CALLS[0], id="call_0123456789abcdef"),))
            refuses_long_ids = not format_probes.assistant_turn(candidate, long_id)
            return candidate.with_dialect(short_ids=refuses_long_ids), call_format
    return renderer, None


def _hinted_call_format(renderer: Renderer, own_text: str, added_tokens: Container[str]) -> CallFormat:
    """For a template that does not render calls. Granite 3 and Phi-4-mini list theirs after <|tool_call|>."""
    marker, close = "<|tool_call|>", "<|/tool_call|>"
    lists_calls = marker in own_text or marker in added_tokens or renderer.dialect.tools == "field"
    if not lists_calls or HERMES.triggers[0] in own_text:
        return HERMES
    has_close = close in added_tokens or renderer.dialect.tools == "field"
    return json_calls(marker, close if has_close else "", listed=True)


def _hidden_parameters(renderer: Renderer) -> tuple[str, ...]:
    def is_shown(name: str) -> bool:
        schema = {"type": "object", "properties": {name: {"type": "string", "description": "probetext"}}}
        with suppress(RenderError):
            return "probetext" in renderer.render(
                Conversation([_MESSAGES["U"]], [Tool("f", "A tool.", schema)])
            )
        return False

    keywords = "description", "type", "properties", "required", "nullable", "name", "enum"
    return tuple(name for name in keywords if not is_shown(name)) if is_shown("key") else ()


def _own_text(renderer: Renderer) -> str:
    chats = [Conversation([_MESSAGES["U"]], tools) for tools in ([], PROBE_TOOLS)]
    texts = []
    for chat, thinking in product([*chats, *_PROBES], (False, True)):
        with suppress(RenderError):
            texts.append(renderer.render(replace(chat, variables={"enable_thinking": thinking})))
    return "".join(texts)


def _with_fewest_adaptations(profile: Profile, required: set[str]) -> Profile:
    def passed(candidate: Profile) -> set[int]:
        return {index for index, probe in enumerate(_PROBES) if not candidate.find_fault(probe, adapted=True)}

    passing = passed(profile)
    for changes in _RELAXATIONS:
        adaptations = replace(profile.adaptations, **changes)
        if adaptations == profile.adaptations or required.intersection(changes):
            continue
        candidate = replace(profile, adaptations=adaptations)
        if (now_passing := passed(candidate)) >= passing:
            profile, passing = candidate, now_passing
    return profile
