"""A checkpoint's chat template: it turns a conversation into token ids."""

import threading
from array import array
from collections.abc import Hashable
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from longreach_engine import RequestError, StartupError
from longreach_engine.memory_path import AnyPath
from longreach_engine.system.jsonfile import read_json
from longreach_server.chat.conversation import Conversation, count_leading_system
from longreach_server.chat.formats import THINK_TAGS
from longreach_server.chat.templates.masking import Mask, ReservedTokens
from longreach_server.chat.templates.probes import Profile, learn_profile
from longreach_server.chat.templates.renderer import Renderer, RenderError
from longreach_server.chat.templates.skeleton import structure_key
from longreach_server.text.tokenizer import Tokenizer


def read_template_sources(folder: AnyPath, override: str | None) -> dict[str, str]:
    """A checkpoint's templates by name, or the one in the file `override`."""
    file = Path(override) if override else folder / "chat_template.jinja"
    saved = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    try:
        if override or file.exists():
            saved = file.read_text("utf-8-sig")
        if isinstance(saved, list):
            return {each["name"]: each["template"] for each in saved}
    except (OSError, UnicodeError, TypeError, KeyError) as error:
        raise StartupError(f"The chat template in {override or folder} cannot be read: {error}") from None
    if override and not str(saved).strip():
        raise StartupError(f"The chat template in {override} is empty.")
    return {"default": saved} if saved else {}


class ChatTemplate:
    def __init__(self, sources: dict[str, str], tokenizer: Tokenizer, today: date | None = None) -> None:
        self._tokenizer = tokenizer
        self.source = sources.get("default")
        self._plain = self._learn(self.source, today) if self.source is not None else None
        self._with_tools = self._learn(sources["tool_use"], today) if "tool_use" in sources else self._plain

        profiles = [profile for profile in (self._plain, self._with_tools) if profile]
        own_text = "".join(
            "".join([each.own_text, each.reasoning.write(""), *each.call_format.texts]) for each in profiles
        )
        own_text += "<tool_response></tool_response>"  # what results become in a template that has none
        markers = [marker for marker in tokenizer.markers if marker in own_text]
        reasoning = profiles[0].reasoning if profiles else THINK_TAGS
        self._reserved = ReservedTokens(tokenizer, markers, reasoning, "".join(sources.values()))
        self._own_characters = "".join(set(own_text + "".join(sources.values())))
        self._needs_adapting: LRUCache[Hashable, bool] = LRUCache(256)
        self._lock = threading.Lock()

    def _learn(self, source: str, today: date | None) -> Profile:
        try:
            compiled = _compile_jinja_template(source)  # in transformers' sandbox, with its filters
        except (TemplateError, TypeError) as error:
            raise StartupError(f"The chat template cannot be used: {error}") from None
        return learn_profile(
            Renderer(compiled, self._tokenizer.named_tokens, today), self._tokenizer.added_ids
        )

    @property
    def description(self) -> str:
        return self._with_tools.description if self._with_tools else "none"

    def profile(self, conversation: Conversation) -> Profile:
        if profile := self._with_tools if conversation.tools else self._plain:
            return profile
        advice = "This model has no chat template. Use /v1/completions, or serve with --chat-template."
        raise RequestError(advice, "messages")

    def encode(self, conversation: Conversation, namespace: tuple[str, ...] = ()) -> list[int]:
        return self.encode_array(conversation, namespace).tolist()

    def encode_array(self, conversation: Conversation, namespace: tuple[str, ...]) -> "array[int]":
        """Only the template can write a control token. One that a client spells stays text."""
        profile = self.profile(conversation)
        mask = Mask(self._reserved, conversation, self._own_characters)
        try:
            rendered = self._render(profile, profile.prepare(mask.apply(conversation)), mask.tag)
        except RenderError as error:
            problem = mask.unmask(str(error)).replace(self._tokenizer.splitter, "")
            raise RequestError(
                f"The model's chat template refused the messages: {problem}", "messages"
            ) from None
        return self._tokenizer.encode_array(rendered, conversation.add_special_tokens, namespace, mask.unmask)

    def _render(self, profile: Profile, conversation: Conversation, tag: str) -> str:
        adapted = self._must_adapt(profile, conversation)
        try:
            return profile.render(conversation, adapted, tag)
        except RenderError:
            if not conversation.tools:
                raise
        # The structure was checked, so a tool is at fault. Some templates need every optional field of one.
        no_parameters: dict[str, Any] = {"type": "object", "properties": {}}
        filled = [
            replace(
                tool, description=tool.description or "", parameters=no_parameters | (tool.parameters or {})
            )
            for tool in conversation.tools
        ]
        try:
            return profile.render(replace(conversation, tools=filled), adapted, tag)
        except RenderError:
            listing_tools = replace(profile, renderer=profile.renderer.with_dialect(tools="text"))
            return listing_tools.render(
                conversation, self._find_whether_to_adapt(listing_tools, conversation), tag
            )

    def _must_adapt(self, profile: Profile, conversation: Conversation) -> bool:
        key = structure_key(conversation)
        with self._lock:
            must_adapt = self._needs_adapting.get(key)
        if must_adapt is None:
            must_adapt = self._find_whether_to_adapt(profile, conversation)
            with self._lock:
                self._needs_adapting[key] = must_adapt
        return must_adapt

    @staticmethod
    def _find_whether_to_adapt(profile: Profile, conversation: Conversation) -> bool:
        """A conversation that the template can express is left as it is, so its tokens are transformers'."""
        turns = conversation.messages[count_leading_system(conversation.messages) :]
        # A template may take a late system message in some places only. The next turn must render it alike.
        is_unstable = profile.adaptations.late_system_as_user and any(turn.role == "system" for turn in turns)
        if not is_unstable and not profile.find_fault(conversation, adapted=False):
            return False
        if fault := profile.find_fault(conversation, adapted=True):
            raise RenderError(fault)
        return True
