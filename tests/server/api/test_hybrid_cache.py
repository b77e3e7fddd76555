"""A model with recurrent layers hits the cache in the ways that people use it, and after a restart."""

import json
import random
from itertools import takewhile
from operator import eq

import pytest

from support.chats import TEMPLATES, write_template
from support.models import edit_config, token_ids, words, write_model
from support.serving import serving

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "read",
            "parameters": {"type": "object", "properties": {"path": {"type": "string"}}},
        },
    }
]

AFTER_THE_LAST_QUESTION = (  # Qwen3.5's template keeps the reasoning of only these turns
    'm.role == "assistant" and "user" not in messages[loop.index :] | map(attribute="role") | list'
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("hybrid"), family="qwen3_5_text")
    write_template(folder, TEMPLATES["tags"].replace('m.role == "assistant"', AFTER_THE_LAST_QUESTION))
    edit_config(folder, max_position_embeddings=2**15)
    return folder


def shared_tokens(tokens, earlier):
    return max((sum(takewhile(bool, map(eq, tokens, each))) for each in earlier), default=0)


class Conversations:
    """Each call says how many tokens were recomputed although an earlier prompt had them."""

    def __init__(self):
        self.server, self.prompts = None, []

    def chat(self, messages, **fields):
        tokens = self.server.http.post("/tokenize", json={"messages": messages} | fields).json()["tokens"]
        sdk, model = self.server.sdk, self.server.model
        response = sdk.chat.completions.create(model=model, messages=messages, max_tokens=8, **fields)
        assert response.usage.prompt_tokens == len(tokens)
        return self._recomputed(tokens, response.model_dump())

    def complete(self, tokens):
        response = self.server.complete(tokens, max_tokens=8).json()
        return self._recomputed(tokens, response)

    def _recomputed(self, tokens, response):
        shared = shared_tokens(tokens, self.prompts)
        self.prompts.append(tokens)
        return shared - response["usage"]["prompt_tokens_details"]["cached_tokens"]


def agent_turns():
    """The chat before each of 30 turns. Each new question makes the template drop the earlier reasoning."""
    rng, messages = random.Random(0), [{"role": "system", "content": words(300)}]
    for turn in range(30):
        if turn % 7 == 0:
            messages.append({"role": "user", "content": words(20, turn)})
        yield list(messages)
        call = {"name": "read", "arguments": json.dumps({"path": words(2, turn)})}
        messages += [
            {
                "role": "assistant",
                "reasoning_content": words(rng.randrange(200), turn),
                "tool_calls": [{"id": f"call{turn:05}", "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": f"call{turn:05}", "content": words(rng.randrange(400), -turn)},
        ]


def test_questions_on_a_document_and_a_tool_loop_recompute_at_most_256_tokens(model, tmp_path):
    client, turns, recomputed = Conversations(), list(agent_turns()), []

    def ask(document, question):
        text = f"{words(3000, document)}\n\n{question}"
        recomputed.append(client.chat([{"role": "user", "content": text}]))
        recomputed.append(client.complete([*token_ids(3000, document), *token_ids(len(question), question)]))

    with serving(model, "--cache-dir", str(tmp_path)) as client.server:
        ask(1, "What is under the stone?")
        ask(1, "Is the morning bright?")
        ask(2, "What is under the stone?")
        recomputed += [client.chat(messages, tools=TOOLS) for messages in turns[:20]]
        client.server.stop()
    with serving(model, "--cache-dir", str(tmp_path)) as client.server:
        ask(2, "Is the morning bright?")
        recomputed += [client.chat(messages, tools=TOOLS) for messages in turns[20:]]
        assert client.server.metric("longreach_cache_missed_tokens_total", cause="state") > 0
    before_last_question, with_it = client.prompts[-3:-1]
    assert shared_tokens(with_it, [before_last_question]) < len(before_last_question) - 1000
    assert max(recomputed) <= 256
