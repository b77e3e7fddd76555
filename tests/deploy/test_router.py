"""Two real replicas behind the real router, on its shipped configuration."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx
import openai
import pytest

from support.deployment import needs, routing
from support.models import words, write_model
from support.serving import eventually, serving

pytestmark = [pytest.mark.slow, needs("haproxy")]

KEY = {"Authorization": "Bearer one"}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2**16)
    flags = "--threads", "1", "--kv-memory", "64MiB", "--api-key", "one", "--api-key", "two"
    with serving(model, *flags) as first, serving(model, *flags) as second:
        yield first, second


@pytest.fixture
def router(replicas):
    with routing([replica.url for replica in replicas]) as router:
        yield router


def hit_rate(client, model, seed):
    """Of six chats at once, each on a document of its own, in an order that changes."""

    def chat(number):
        messages, usages = [{"role": "system", "content": "Be brief."}], []
        for turn in range(4):
            text = words(12, turn) if turn else words(1500, 100 * seed + number)
            messages.append({"role": "user", "content": text})
            length = random.Random(number * 10 + turn).randrange(10, 60)
            body = {"model": model, "messages": messages, "max_tokens": length, "ignore_eos": True}
            reply = client.post("/v1/chat/completions", json=body, headers=KEY).raise_for_status().json()
            messages.append({"role": "assistant", "content": words(8, -turn)})
            usages.append(reply["usage"])
        return usages

    with ThreadPoolExecutor(6) as pool:
        usages = [usage for own in pool.map(chat, range(6)) for usage in own]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return cached / sum(usage["prompt_tokens"] for usage in usages)


def test_routed_chats_hit_as_on_one_replica_and_more_than_in_turns(replicas, router):
    model = replicas[0].model
    routed = hit_rate(router, model, 1)
    assert all(replica.metric("vllm:prefix_cache_hits_total") for replica in replicas)
    with routing([replica.url for replica in replicas], "roundrobin") as round_robin:
        in_turns = hit_rate(round_robin, model, 2)
    assert routed > max(hit_rate(replicas[0].http, model, 3) - 0.05, in_turns)


@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
def test_keys_and_salts_keep_their_caches_apart_in_every_api(replicas, router, api):
    text = f"{api} {words(300, 7)}"
    messages = [{"role": "user", "content": text}]

    def cached_tokens(key, salt):
        sdk = openai.OpenAI(base_url=f"{router.base_url}/v1", api_key=key)
        fields = {"model": sdk.models.list().data[0].id, "extra_body": {"cache_salt": f"{api} {salt}"}}
        if api == "messages":
            sdk = anthropic.Anthropic(base_url=str(router.base_url), api_key=key)
            with sdk.messages.stream(messages=messages, max_tokens=1, **fields) as stream:
                return stream.get_final_message().usage.cache_read_input_tokens
        if api == "responses":
            usage = sdk.responses.create(input=text, max_output_tokens=1, **fields).usage
            return usage.input_tokens_details.cached_tokens
        if api == "chat":
            usage = sdk.chat.completions.create(messages=messages, max_tokens=1, **fields).usage
        else:
            usage = sdk.completions.create(prompt=text, max_tokens=1, **fields).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(*tenant) for tenant in (("one", "a"), ("one", "b"), ("two", "a"))] == [0, 0, 0]
    assert cached_tokens("one", "a") >= 300


def test_tokens_are_counted_and_served_and_refusals_come_back(replicas, router):
    messages = [{"role": "user", "content": words(20)}]
    tokens = router.post("/tokenize", json={"messages": messages}, headers=KEY).json()["tokens"]
    sdk = anthropic.Anthropic(base_url=str(router.base_url), api_key="two")
    assert sdk.messages.count_tokens(model=replicas[0].model, messages=messages).input_tokens == len(tokens)
    reply = router.post("/v1/completions", json={"prompt": tokens, "max_tokens": 1}, headers=KEY)
    assert reply.json()["usage"]["prompt_tokens"] == len(tokens)
    assert router.get("/v1/models").status_code == 401
    for headers, status in [(KEY, 413), ({}, 401)] * 5:  # refused while the body is still being sent
        assert (
            router.post("/v1/completions", json={"prompt": "a" * 2**24}, headers=headers).status_code
            == status
        )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_aborts_its_request(replicas, router, stream):
    def total(metric, **labels):
        return sum(replica.metric(metric, **labels) for replica in replicas)

    aborted = total("vllm:request_success_total", finished_reason="abort")
    body = json.dumps({"prompt": "the", "max_tokens": 60000, "ignore_eos": True, "stream": stream})
    head = f"Host: router\r\nx-api-key: one\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    with socket.create_connection((router.base_url.host, router.base_url.port)) as client:
        client.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: total("vllm:num_requests_running") == 1)
    eventually(lambda: total("vllm:request_success_total", finished_reason="abort") == aborted + 1)


def test_killing_a_replica_loses_only_its_open_requests(replicas, router):
    """This one comes last."""
    model = replicas[0].model

    def stream(router, seed):
        body = {
            "model": model,
            "prompt": words(200, seed),
            "max_tokens": 3000,
            "ignore_eos": True,
            "stream": True,
        }
        try:
            events = router.post("/v1/completions", json=body, headers=KEY).text.split("data: ")
            return (
                events[-1].strip() == "[DONE]"
                and json.loads(events[-2])["choices"][0]["finish_reason"] == "length"
            )
        except httpx.TransportError:
            return False

    def open_requests():
        return [replica.metric("vllm:num_requests_running") for replica in replicas]

    with ThreadPoolExecutor(4) as pool:
        streams = [pool.submit(stream, router, seed) for seed in range(4)]
        eventually(lambda: sum(open_requests()) == 4)
        doomed, spared = open_requests()
        replicas[0].process.kill()
        for seed in range(8):  # some of these were last seen on the dead replica
            body = {"model": model, "prompt": words(200, seed), "max_tokens": 1}
            assert router.post("/v1/completions", json=body, headers=KEY).status_code == 200
        assert doomed > 0 and sum(each.result() for each in streams) >= spared > 0
