"""The cache, as a client and an operator meet it."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.in_process import serving_in_process
from support.models import token_ids, words
from support.serving import eventually, serving


def reply(server, prompt):
    body = server.complete(prompt, max_tokens=3, temperature=0, logprobs=2, ignore_eos=True).json()
    return body["usage"]["prompt_tokens_details"]["cached_tokens"], body["choices"][0]["logprobs"]


@pytest.mark.slow
def test_kills_during_writes_change_no_answer_and_a_gentle_stop_saves_everything(tiny, tmp_path):
    flags, rng = ("--max-context", "20000", "--cache-dir", tmp_path), random.Random(0)
    prompts, folder = [token_ids(19_000, seed) for seed in range(3)], tmp_path / "v1"
    for prompt in prompts[:2]:
        with ThreadPoolExecutor(1) as pool, serving(tiny, *flags) as server:
            goal = len(list(folder.iterdir())) + rng.randrange(20, 100)
            pool.submit(reply, server, prompt)
            eventually(lambda goal=goal: len(list(folder.iterdir())) > goal, pause=0.001)
            time.sleep(rng.random() / 200)
            server.engine.kill()
    with serving(tiny, *flags) as server:
        resumed = [reply(server, prompt) for prompt in prompts]
        assert [cached > 0 for cached, _ in resumed] == [True, True, False]
        assert (
            server.metric("longreach_cache_hit_tokens_total", level="disk") == resumed[0][0] + resumed[1][0]
        )
        fresh = [
            server.complete(
                prompt, max_tokens=3, temperature=0, logprobs=2, ignore_eos=True, cache_salt="new"
            )
            for prompt in prompts[:2]
        ]
        assert [each.json()["choices"][0]["logprobs"] for each in fresh] == [
            logprobs for _, logprobs in resumed[:2]
        ]
        assert server.metric("longreach_cache_bytes", level="disk") > 2**20
        server.process.send_signal(signal.SIGTERM)
        server.process.wait(30)
    assert len(list(folder.iterdir())) == 5 * (19_002 // 64)


@pytest.mark.parametrize("stream", [False, True])
def test_prewarm_fills_the_cache_and_generates_nothing(server, stream):
    text, options = words(150, 40 + stream), {"prompt_cache_options": {"prewarm": True}}
    warmed = server.sdk.responses.create(model=server.model, input=text, stream=stream, extra_body=options)
    warmed = list(warmed)[-1].response if stream else warmed
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    usage = server.chat([{"role": "user", "content": text}]).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


def test_a_ttl_holds_a_prompt_through_a_flood_and_the_reply_says_how_much(tiny):
    with serving_in_process(tiny, kv_memory=1 << 20) as server:
        document, options = token_ids(200), {"ttl": "30m"}
        usage = server.complete(document, max_tokens=0, prompt_cache_options=options).json()["usage"]
        assert (usage["completion_tokens"], usage["prompt_tokens_details"]["kept_tokens"]) == (0, 192)
        for seed in range(2, 30):
            reply(server, token_ids(200, seed // 2))
        assert (reply(server, document)[0], server.metric("longreach_kept_pages")) == (192, 3)
        for ttl in ("soon", "25h", "0s", 60):
            refusal = server.complete(document, prompt_cache_options={"ttl": ttl})
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "prompt_cache_options")
