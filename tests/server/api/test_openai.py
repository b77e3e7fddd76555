"""The official SDK against a running server."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from support.in_process import serving_in_process
from support.models import BOS, END_OF_TURN, LIMIT, WINDOW, fresh_pass, token_ids, words, write_model

HELLO = [{"role": "user", "content": "the river"}]
EXTRA = {"ignore_eos": True, "return_token_ids": True}


def events(response):
    *chunks, done = (line.removeprefix("data: ") for line in response.text.split("\n\n") if line)
    assert done == "[DONE]"
    return [json.loads(chunk) for chunk in chunks]


def test_a_streamed_completion_equals_the_whole_one(server):
    fields = {"model": server.model, "prompt": "the stone", "max_tokens": 40, "seed": 3, "logprobs": 2}
    server.complete(fields["prompt"], max_tokens=1)  # so that both hit the cache alike
    whole = server.sdk.completions.create(**fields, extra_body=EXTRA)
    Completion.model_validate(whole.to_dict())
    *chunks, last = server.sdk.completions.create(
        **fields, extra_body=EXTRA, stream=True, stream_options={"include_usage": True}
    )
    choice, parts = whole.choices[0], [chunk.choices[0] for chunk in chunks]
    assert "".join(part.text for part in parts) == choice.text
    assert [token for part in parts for token in part.token_ids] == choice.token_ids
    for column in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert [item for part in parts for item in getattr(part.logprobs, column)] == getattr(
            choice.logprobs, column
        )
    assert [part.finish_reason for part in parts] == [None] * 39 + ["length"]
    assert (last.choices, last.usage, chunks[0].context) == ([], whole.usage, whole.context)
    assert whole.context == {"limit": LIMIT, "dropped_tokens": 0, "dropped_messages": 0, "rope_scale": 1}


def test_a_streamed_chat_equals_the_whole_one(server):
    fields = {"max_completion_tokens": 30, "seed": 3, "logprobs": True, "top_logprobs": 3, "ignore_eos": True}
    server.chat(HELLO)  # so that both hit the cache alike
    whole = ChatCompletion.model_validate(server.chat(HELLO, **fields).json()).choices[0]
    chunks = [
        ChatCompletionChunk.model_validate(chunk)
        for chunk in events(server.chat(HELLO, **fields, stream=True))
    ]
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * 29
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.message.content
    entries = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert entries == whole.logprobs.content
    assert {len(entry.top_logprobs) for entry in entries} == {3}
    spelled = bytes(
        byte for entry in entries if not entry.token.startswith(("<s>", "<|")) for byte in entry.bytes
    )
    assert spelled.decode(errors="replace") == whole.message.content


def test_the_sdks_stream_helper_and_model_list_work(server):
    (model,) = server.sdk.models.list()
    assert server.sdk.models.retrieve(model.id).max_model_len == LIMIT
    with server.sdk.chat.completions.stream(
        model=model.id, messages=HELLO, max_tokens=5, temperature=0
    ) as stream:
        text = stream.until_done().current_completion_snapshot.choices[0].message.content
    assert text == server.chat(HELLO, max_tokens=5, temperature=0).json()["choices"][0]["message"]["content"]


def test_logprobs_past_the_window_are_the_models(server, tiny):
    prompt = token_ids(WINDOW + 50)
    reply = server.complete(prompt, max_tokens=1, logprobs=0, **EXTRA).json()
    choice = reply["choices"][0]
    expected = fresh_pass(tiny, prompt, scale=3)[-1, choice["token_ids"][0]].item()
    assert choice["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=0.1)]
    assert reply["context"]["rope_scale"] == 3


def test_a_seed_fixes_the_reply_and_each_filter_reaches_the_sampler(server):
    def tokens(**fields):
        return server.complete("the", **EXTRA, **fields).json()["choices"][0]["token_ids"]

    greedy = tokens(temperature=0)
    assert tokens(seed=-5) == tokens(seed=-5) != tokens(seed=5)
    assert tokens() != tokens()
    assert tokens(top_k=1) == tokens(top_p=1e-9) == tokens(min_p=1) == greedy != tokens()
    assert len(greedy) == 16


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(server, stream):
    fields = {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    text = server.complete("the", **fields).json()["choices"][0]["text"]
    stop = text[20:26]
    response = server.complete("the", **fields, stop=stop, stream=stream)
    choices = [body["choices"][0] for body in (events(response) if stream else [response.json()])]
    assert "".join(choice["text"] for choice in choices) == text[: text.index(stop)]
    assert choices[-1]["finish_reason"] == "stop"


def test_a_stop_id_ends_the_reply_and_adds_no_text(server):
    first = server.complete("the", seed=1, max_tokens=2, **EXTRA).json()["choices"][0]["token_ids"][0]
    choice = server.complete("the", seed=1, stop_token_ids=[first], **EXTRA).json()["choices"][0]
    assert (choice["token_ids"], choice["text"], choice["finish_reason"]) == ([first], "", "stop")


def test_a_chat_and_its_rendered_text_get_one_bos_and_ids_get_none(server):
    def prompt_of(prompt, **fields):
        return server.complete(prompt, **EXTRA, **fields).json()["choices"][0]["prompt_token_ids"]

    chat = server.chat(HELLO, **EXTRA).json()["prompt_token_ids"]
    rendered = "<|turn|>user\nthe river<|end|><|turn|>assistant\n"
    assert chat.count(BOS) == 1
    assert prompt_of("<s>" + rendered) == prompt_of([rendered]) == chat
    assert prompt_of(rendered, add_special_tokens=False) == prompt_of(chat[1:]) == chat[1:]


def test_developer_messages_text_parts_nulls_and_unknown_fields_are_accepted(server):
    def prompt_of(role, content, **fields):
        return server.chat([{"role": role, "content": content}], **EXTRA, **fields).json()["prompt_token_ids"]

    parts = [{"type": "text", "text": "the"}, {"type": "text", "text": "river"}]
    assert prompt_of("developer", parts, stop=None, n=1, user="u", novel=1) == prompt_of(
        "system", "the\nriver"
    )


def test_a_repeat_hits_the_cache_within_its_salt_and_the_metrics_agree(server):
    names = ["prefix_cache_hits", "prefix_cache_queries", "prompt_tokens", "generation_tokens"]
    before = [server.metric(f"vllm:{name}_total") for name in names]
    prompt = token_ids(200, seed=11)
    usages = [
        server.complete(prompt, cache_salt=salt, **EXTRA).json()["usage"] for salt in ("a", "a", "b", None)
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 199, 0, 0]
    grown = [server.metric(f"vllm:{name}_total") - old for name, old in zip(names, before, strict=True)]
    assert grown == [199, 800, 800, 64]
    assert server.metric("vllm:kv_cache_usage_perc") == 0
    assert server.metric("vllm:cache_config_info", block_size="64") == 1


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_chat_reports_what_it_lost(server, stream):
    chat = [
        {"role": role, "content": words(50, turn)} for turn in range(20) for role in ("assistant", "user")
    ]
    dropped, truncated = (
        server.metric(f"longreach_{name}_total") for name in ("dropped_tokens", "truncated_requests")
    )
    response = server.chat(chat, stream=stream)
    context = (events(response)[0] if stream else response.json())["context"]
    assert int(response.headers["X-Dropped-Tokens"]) == context["dropped_tokens"] > LIMIT
    assert context["dropped_messages"] > 20
    assert server.metric("longreach_dropped_tokens_total") == dropped + context["dropped_tokens"]
    assert server.metric("longreach_truncated_requests_total") == truncated + 1


@pytest.mark.slow
def test_a_chat_that_has_outgrown_the_limit_still_hits_the_cache(server):
    chat = [{"role": "system", "content": words(10)}]
    chat += [
        {"role": role, "content": words(30, turn)} for turn in range(20) for role in ("user", "assistant")
    ]
    usages, cuts = [], set()
    for turn in range(31):
        chat.append({"role": "user", "content": words(4, turn)})
        reply = server.chat(chat, max_tokens=8).json()
        chat.append({"role": "assistant", "content": words(4, -turn)})
        usages.append(reply["usage"])
        cuts.add(reply["context"]["dropped_messages"])
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages[1:])
    assert 0 not in cuts and len(cuts) <= 4
    assert cached / sum(usage["prompt_tokens"] for usage in usages[1:]) >= 0.8


@pytest.mark.slow
def test_a_huge_max_tokens_is_only_a_ceiling(server):
    reply = server.complete(words(LIMIT // 2), max_tokens=65535, ignore_eos=True).json()
    assert reply["context"]["dropped_tokens"] == 0
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (LIMIT, "length")


def test_ids_and_untruncated_text_run_if_one_token_fits_and_are_refused_otherwise(server):
    assert server.complete(token_ids(LIMIT - 1)).json()["usage"]["total_tokens"] == LIMIT
    for prompt, fields in ((token_ids(LIMIT), {}), (words(LIMIT), {"truncation": "disabled"})):
        with pytest.raises(openai.BadRequestError, match="This model's maximum context length is") as caught:
            server.sdk.completions.create(model=server.model, prompt=prompt, stream=True, extra_body=fields)
        assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize("stream", [False, True])
def test_a_batch_with_n_numbers_its_choices_and_counts_each_prompt_once(server, stream):
    prompts, fields = [token_ids(200, seed=20 + stream), token_ids(9)], {"max_tokens": 5, "seed": 2, **EXTRA}
    hits = server.metric("vllm:prefix_cache_hits_total")
    response = server.complete(prompts, n=3, stream=stream, stream_options={"include_usage": True}, **fields)
    hits = server.metric("vllm:prefix_cache_hits_total") - hits
    bodies, tokens = events(response) if stream else [response.json()], [[] for _ in range(6)]
    for choice in (choice for body in bodies for choice in body["choices"]):
        tokens[choice["index"]] += choice["token_ids"]
    assert len(set(map(tuple, tokens))) == 6
    assert tokens[3] == server.complete(prompts[1], **fields).json()["choices"][0]["token_ids"]
    assert (bodies[-1]["usage"]["prompt_tokens"], bodies[-1]["usage"]["completion_tokens"]) == (209, 30)
    assert bodies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"] == hits < 10


@pytest.mark.parametrize("more", [0, 1])
def test_echo_scores_each_token_of_a_cached_prompt_near_the_limit(server, tiny, more):
    prompt = token_ids(LIMIT - 1, seed=30)
    server.complete(prompt)
    reply = server.complete(
        prompt, echo=True, logprobs=1, max_tokens=more, logit_bias={END_OF_TURN: 100}
    ).json()
    first, *scores = reply["choices"][0]["logprobs"]["token_logprobs"]
    assert (first, len(scores), reply["usage"]["completion_tokens"]) == (None, len(prompt) - 1 + more, more)
    expected = fresh_pass(tiny, prompt, scale=7)[range(len(prompt) - 1), prompt[1:]]
    assert scores[: len(prompt) - 1] == pytest.approx(expected.tolist(), abs=0.25)


def test_echo_returns_the_prompts_text_with_offsets_and_is_never_cut(server):
    choice = server.complete("the café", echo=True, logprobs=0, max_tokens=0).json()["choices"][0]
    assert choice["text"] == "the café"
    assert (choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) == (
        ["<s>", "the", " café"],
        [0, 0, 3],
    )
    assert server.complete(words(2 * LIMIT), echo=True, logprobs=0).status_code == 400


def test_penalties_biases_and_min_tokens_reach_the_engine(server):
    def tokens(**fields):
        reply = server.complete([5], temperature=0, return_token_ids=True, max_tokens=30, **fields)
        return reply.json()["choices"][0]["token_ids"]

    assert tokens(logit_bias={"9": 20}) == [9] * 30 != tokens(logit_bias={"9": 20}, frequency_penalty=2)
    assert len(tokens(logit_bias={END_OF_TURN: 100}, min_tokens=4)) == 5


def test_truncate_prompt_tokens_keeps_the_end_and_says_so(server):
    reply = server.complete(token_ids(50), truncate_prompt_tokens=8, **EXTRA).json()
    assert (reply["choices"][0]["prompt_token_ids"], reply["context"]["dropped_tokens"]) == (
        token_ids(50)[-8:],
        42,
    )


def test_running_usage_is_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events(server.chat(HELLO, stream=True, stream_options=options, ignore_eos=True))
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 4, 4]


def test_the_tokenizer_routes_agree_with_generation(server):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    assert (
        post("/tokenize", messages=HELLO)["tokens"] == server.chat(HELLO, **EXTRA).json()["prompt_token_ids"]
    )
    assert post("/detokenize", tokens=post("/tokenize", prompt="é 日本")["tokens"])["prompt"] == "<s>é 日本"
    assert post("/detokenize", tokens=[-1])["error"]["param"] == "tokens"
    assert post("/tokenize", prompt=5)["error"]["param"] == "prompt"
    assert server.http.get("/tokenizer_info").json()["eos_token"] == "<|end|>"
    for fields, ending in (
        ({"continue_final_message": True}, "river"),
        ({"add_generation_prompt": False}, "<|end|>"),
    ):
        assert post("/detokenize", tokens=post("/tokenize", messages=HELLO, **fields)["tokens"])[
            "prompt"
        ].endswith(ending)


def test_the_tokenizers_own_end_token_ends_a_reply(tmp_path):
    with serving_in_process(write_model(tmp_path, eos_token_id=None)) as server:
        reply = server.complete("the", logit_bias={END_OF_TURN: 100}, return_token_ids=True)
    choice = reply.json()["choices"][0]
    assert (choice["finish_reason"], choice["token_ids"][-1]) == ("stop", END_OF_TURN)
