"""Truncating a chat to the prompt budget: its oldest turns go first, then the middles of long messages."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, chain, pairwise

from longreach_engine import ContextOverflowError
from longreach_server.chat.conversation import Conversation, Message, count_leading_system
from longreach_server.chat.templates.template import ChatTemplate
from longreach_server.text.truncation import Prompt, Truncator, prompt_budget

_TOKENS_PER_MESSAGE = 4  # an estimate of what a template adds, which only spaces the grid


@dataclass(frozen=True)
class ChatTruncator:
    truncator: Truncator
    template: ChatTemplate

    def fit(self, conversation: Conversation, budget: int | None, namespace: tuple[str, ...] = ()) -> Prompt:
        """Render and tokenize a chat, and truncate it if it is over the budget. None is no budget."""

        def encode(messages: list[Message]) -> Sequence[int]:
            return self.template.encode_array(conversation.with_messages(messages), namespace)

        messages = conversation.messages
        tokens = encode(messages)
        if budget is None or len(tokens) <= budget:
            return Prompt(tokens)
        length, groups = len(tokens), _droppable_groups(messages)
        del tokens  # there may be millions

        def without(cut: int) -> list[Message]:
            dropped = set(chain.from_iterable(groups[:cut]))
            return [message for index, message in enumerate(messages) if index not in dropped]

        @cache
        def length_without(cut: int) -> int:
            return len(encode(without(cut))) if cut else length

        def encode_with(texts: list[str]) -> Sequence[int]:
            return encode([replace(old, content=new) for old, new in zip(kept, texts, strict=True)])

        kept, shortest = without(len(groups)), length_without(len(groups))
        if shortest <= budget:
            cuts = self._grid_cuts(conversation, groups, namespace)
            kept = without(_first_that_fits(cuts, lambda cut: length_without(cut) <= budget))
        elif not self.truncator.may_stay_whole(shortest, budget):
            texts = [message.content for message in kept]
            if shortened := self.truncator.cut_middles(texts, encode_with, shortest, budget, True, namespace):
                return Prompt(shortened, length - len(shortened), len(messages) - len(kept))
            if shortest >= self.truncator.limit:
                raise ContextOverflowError(length, self.truncator.limit, "messages")
        tokens = encode(kept)
        return Prompt(tokens, length - len(tokens), len(messages) - len(kept))

    def _grid_cuts(
        self, conversation: Conversation, groups: list[list[int]], namespace: tuple[str, ...]
    ) -> list[int]:
        """The numbers of groups that may be dropped: up to each one that straddles a grid line, or all.

        The lines are counted from the chat's start. So later turns and `max_tokens` move none of them, and
        the next turn is usually cut at the same place, and hits the prefix cache.
        """
        tokenizer, limit = self.truncator.tokenizer, self.truncator.limit
        messages = conversation.messages
        # A late system message does not count here, or each new one would move the lines.
        system = [message.content for message in messages[: count_leading_system(messages)]]
        tools = [f"{tool.name} {tool.description} {tool.parameters}" for tool in conversation.tools]
        never_dropped = sum(tokenizer.count(system + tools, namespace))
        grid = max(1, limit // 64, (prompt_budget(limit, None) - never_dropped) // 4)
        texts = ["".join(_text_of(messages[index]) for index in group) for group in groups]
        counts = zip(tokenizer.count(texts, namespace), groups, strict=True)
        edges = accumulate((count + _TOKENS_PER_MESSAGE * len(group) for count, group in counts), initial=0)
        cuts = {len(groups)}
        for cut, (start, end) in enumerate(pairwise(edges)):
            if start // grid != end // grid:
                cuts.add(cut)
            if end - start > grid // 2:  # dropping a large group must not drop the small ones after it too
                cuts.add(cut + 1)
        return sorted(cuts)


def _first_that_fits(cuts: list[int], fits: Callable[[int], bool]) -> int:
    """The last cut fits. The search widens from there, so that it renders little more than is kept."""
    width = 2
    while width <= len(cuts) and fits(cuts[-width]):
        width *= 2
    return cuts[bisect_left(cuts, True, max(0, len(cuts) - width + 1), len(cuts) - width // 2, key=fits)]


def _text_of(message: Message) -> str:
    return message.content + "".join(f"{call.name}{call.arguments}" for call in message.calls)


def _droppable_groups(messages: list[Message]) -> list[list[int]]:
    """The indexes of the messages that may be dropped, oldest first, in groups that are dropped together.

    A group is an earlier turn, or an earlier tool call of the newest turn with its results.
    """
    roles = [message.role for message in messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
    groups: list[list[int]] = []
    for index, role in enumerate(roles):
        if role == "system" or index == last_user:
            continue
        first_role = "user" if index < last_user else "assistant"
        if not groups or role == first_role or groups[-1][-1] < last_user < index:
            groups.append([])
        groups[-1].append(index)
    ends_in_tool_call = groups and groups[-1][0] > last_user
    return groups[:-1] if ends_in_tool_call else groups
