"""Two real replicas behind the real router, on the compose file's own flags."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from support.deployment import SERVICES, free_port, running
from support.models import words, write_model
from support.serving import eventually, serving

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer one"}


@pytest.fixture(scope="module")
def replicas(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), max_position_embeddings=2**16)
    flags = "--threads", "1", "--kv-memory", "64MiB", "--api-key", "one", "--api-key", "two"
    with serving(model, *flags) as first, serving(model, *flags) as second:
        yield first, second


@contextmanager
def routing(replicas, *flags):
    port, urls = free_port(), {"http://server:8000": replicas[0].url, "http://replica:8000": replicas[1].url}
    command = [
        *(sys.executable, "-m", "sglang_router.launch_router"),
        *(urls.get(word, word) for word in SERVICES["router"]["command"]),
        *(
            "--host=127.0.0.1",
            f"--port={port}",
            "--prometheus-host=127.0.0.1",
            f"--prometheus-port={free_port()}",
        ),
        *flags,
    ]
    with running(
        command, port, lambda router: router.get("/workers").text.count('"is_healthy":true') == 2
    ) as router:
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


def test_routed_chats_hit_as_on_one_replica_and_more_than_in_turns(replicas):
    model = replicas[0].model
    with routing(replicas) as router:
        routed = hit_rate(router, model, 1)
    assert all(replica.metric("vllm:prefix_cache_hits_total") for replica in replicas)
    with routing(replicas, "--policy=round_robin") as router:
        in_turns = hit_rate(router, model, 2)
    assert routed > max(hit_rate(replicas[0].http, model, 3) - 0.05, in_turns)


def test_the_sdk_works_through_the_router_and_keys_keep_their_caches_apart(replicas):
    with routing(replicas) as router:
        one, two = (openai.OpenAI(base_url=f"{router.base_url}/v1", api_key=key) for key in ("one", "two"))
        model, text = one.models.list().data[0].id, words(300, 7)
        usages = [
            client.chat.completions.create(
                model=model, messages=[{"role": "user", "content": text}], max_tokens=1
            ).usage
            for client in (one, one, two)
        ]
        assert [usage.prompt_tokens_details.cached_tokens for usage in usages[1:]] == [
            usages[0].prompt_tokens - 1,
            0,
        ]
        assert one.completions.create(model=model, prompt=text, max_tokens=1).usage.completion_tokens == 1
        assert one.responses.create(model=model, input=text, max_output_tokens=1).usage.output_tokens == 1


def test_killing_a_replica_loses_only_its_open_requests(replicas):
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

    with routing(replicas) as router, ThreadPoolExecutor(4) as pool:
        streams = [pool.submit(stream, router, seed) for seed in range(4)]
        eventually(lambda: sum(open_requests()) == 4)
        doomed, spared = open_requests()
        replicas[0].process.kill()
        for seed in range(8):  # some of these were last seen on the dead replica
            body = {"model": model, "prompt": words(200, seed), "max_tokens": 1}
            assert router.post("/v1/completions", json=body, headers=KEY).status_code == 200
        assert doomed > 0 and sum(each.result() for each in streams) >= spared > 0
