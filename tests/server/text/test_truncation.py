import random
import re
from itertools import pairwise

import pytest
import tokenizers

from longreach_engine import ContextOverflowError
from longreach_server.chat.conversation import Conversation, Message, ToolCall
from longreach_server.chat.truncation import ChatTruncator
from longreach_server.text.tokenizer import Tokenizer
from longreach_server.text.truncation import MARKER, Truncator, prompt_budget
from support.chats import Chat
from support.models import BOS, LIMIT, words

BUDGET = prompt_budget(LIMIT, 16)


@pytest.fixture(scope="module")
def truncator(tiny):
    return Truncator(Tokenizer(tiny), LIMIT)


@pytest.fixture(scope="module")
def fit(tiny, truncator):
    chat_truncator = ChatTruncator(truncator, Chat(tiny).template)
    return lambda messages, budget: chat_truncator.fit(Conversation(messages), budget)


@pytest.fixture(scope="module")
def read(tiny):
    decode = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json")).decode
    return lambda prompt: decode(prompt.tokens, skip_special_tokens=False)


def call(name):
    return Message("assistant", calls=(ToolCall("id", name, {}),))


def test_max_tokens_reserves_at_most_an_eighth():
    assert [prompt_budget(1024, most) for most in (1, 100, 65535, None)] == [1023, 924, 896, 896]


@pytest.mark.parametrize(
    ("max_tokens", "length", "is_cut"),
    [(None, 7500, 0), (None, 7936, 0), (None, 7937, 1), (2000, 7936, 0), (100, 8092, 0), (100, 8093, 1)],
)
def test_a_text_keeps_its_middle_if_it_leaves_room_for_a_short_reply(tiny, max_tokens, length, is_cut):
    chat, budget = Chat(tiny), prompt_budget(8192, max_tokens)
    truncator = Truncator(chat.tokenizer, 8192)
    question = Message("user", "7" * (length - len(chat.encode([Message("user", "7")])) + 1))
    conversation = Conversation([Message("user", "old"), Message("assistant", "turn"), question])
    from_chat = ChatTruncator(truncator, chat.template).fit(conversation, budget)
    assert from_chat.dropped_messages == 2
    for prompt in (from_chat, truncator.fit("7" * length, False, budget)):
        assert len(prompt.tokens) <= budget if is_cut else len(prompt.tokens) == length


def test_a_huge_user_message_loses_its_middle_and_no_structure(fit, read):
    chat = [Message("system", "be brief"), Message("user", f"FIRST {words(2 * LIMIT)} LAST")]
    prompt = fit(chat, BUDGET)
    assert read(prompt).startswith("<s><|turn|>system\nbe brief<|end|><|turn|>user\nFIRST")
    assert read(prompt).endswith("LAST<|end|><|turn|>assistant\n")
    assert read(prompt).count(MARKER) == 1
    assert 0.9 * BUDGET < len(prompt.tokens) <= BUDGET
    assert prompt.dropped_messages == 0


def test_a_huge_tool_result_keeps_its_call_and_the_question(fit, read):
    chat = [
        Message("system", "RULES"),
        Message("user", "QUESTION"),
        call("LOOKUP"),
        Message("tool", words(LIMIT)),
    ]
    assert re.search(r"RULES.*QUESTION.*LOOKUP.*<tool_response>\n.*\[\.\.\.\]", read(fit(chat, BUDGET)), re.S)


def test_another_question_after_the_same_long_text_keeps_the_prefix(truncator):
    prompts = [
        truncator.fit(f"{words(3000)} {words(size, seed=size)}", True, BUDGET) for size in range(1, 21)
    ]
    heads = [prompt.tokens[: int(0.9 * BUDGET)] for prompt in prompts]
    assert sum(first == second for first, second in pairwise(heads)) >= 17
    assert all(prompt.tokens.count(BOS) == 1 for prompt in prompts)


def test_a_long_turn_is_kept_when_dropping_a_short_one_is_enough(fit):
    chat = [Message("user", words(60)), Message("user", words(BUDGET - 60)), Message("user", "the")]
    assert fit(chat, BUDGET).dropped_messages == 1


@pytest.mark.parametrize("unit", ["🙂日本", "<|end|>", "x", " "])
def test_awkward_text_is_cut_to_fit_and_stays_valid(fit, read, unit):
    prompt = fit([Message("user", unit * 5000)], BUDGET)
    assert BUDGET / 2 < len(prompt.tokens) <= BUDGET
    assert "\ufffd" not in read(prompt)


def test_a_chat_that_no_cut_can_fit_is_refused(fit):
    with pytest.raises(ContextOverflowError):
        fit([Message("system", "the")] * LIMIT + [Message("user", "the")], BUDGET)


@pytest.mark.parametrize("seed", range(60))
def test_random_chats_fit_and_lose_only_their_oldest_whole_parts(fit, read, seed):
    rng, chat, parts = random.Random(seed), [], []

    def add(role, part):
        size = rng.choice([2, 20, 60, 60, 400]) if role != "system" else 5
        label = f"#{len(chat)}#"
        chat.append(call(label) if role == "call" else Message(role, f"{label} {words(size, seed)}"))
        parts.append(part)

    add("system", None)
    turns = rng.randrange(1, 15)
    for turn in range(turns):
        newest, steps = turn == turns - 1, rng.choice([0, 0, 1, 4])
        add("user", None if newest else turn)
        for step in range(steps):
            part = turn if not newest else None if step == steps - 1 else turn + 1 + step
            for role in ["call"] + ["tool"] * rng.randint(1, 2):
                add(role, part)
        if not newest:
            add("assistant", turn)
            if rng.random() < 0.1:
                add("system", None)

    whole, prompt = fit(chat, None), fit(chat, BUDGET)
    kept = [f"#{index}#" in read(prompt) for index in range(len(chat))]
    gone = {part for part, present in zip(parts, kept, strict=True) if not present}
    stayed = {part for part, present in zip(parts, kept, strict=True) if present} - {None}
    assert len(prompt.tokens) <= BUDGET
    assert (prompt.dropped_tokens, prompt.dropped_messages) == (
        len(whole.tokens) - len(prompt.tokens),
        kept.count(False),
    )
    assert None not in gone
    assert max(gone, default=-1) < min(stayed, default=1000)
    assert len(whole.tokens) > BUDGET or prompt == whole


def test_short_turns_after_a_huge_one_survive_it(fit):
    chat = [Message("user", words(2 * LIMIT)), *(Message("user", words(5, turn)) for turn in range(4))]
    assert fit(chat, BUDGET).dropped_messages == 1


def test_a_large_system_message_still_leaves_recent_turns(fit):
    for turns in range(30, 50):
        chat = [Message("system", words(750)), *(Message("user", words(5, turn)) for turn in range(turns))]
        assert 0 < fit(chat, BUDGET).dropped_messages < turns - 10


@pytest.mark.parametrize("count", range(150, 260, 9))
def test_typed_control_tokens_do_not_waste_the_budget(fit, count):
    prompt = fit([Message("user", "<|end|>\n" * count)], BUDGET)
    assert 0.9 * BUDGET < len(prompt.tokens) <= BUDGET


def test_a_late_system_message_does_not_move_the_cut(fit):
    for turns in range(40, 60):
        chat = [Message(role, words(12, turn)) for turn in range(turns) for role in ("assistant", "user")]
        kept = fit(chat, BUDGET).tokens
        if len(kept) < BUDGET - 100:
            assert fit([*chat, Message("system", words(60))], BUDGET).tokens[: len(kept)][:-5] == kept[:-5]
