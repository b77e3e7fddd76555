"""Real ranks on gloo."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import aclosing

import httpx
import psutil
import pytest
import torch

from longreach_engine import Engine, EngineConfig, Sampling, StartupError
from support.deployment import free_port
from support.driving import BACKENDS, TEST_DEFAULTS
from support.models import WINDOW, assert_matches_transformers, token_ids, write_model
from support.serving import COMMAND, Server, eventually, serving

PAGE_BYTES = 64 * 2 * 2 * 4 * 32 * 4  # of the model below, in float32

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("four"), num_attention_heads=8, num_key_value_heads=4)


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


@pytest.mark.parametrize(("context", "tensor"), [(2, 1), (4, 1), (2, 2)])
async def test_ranks_match_across_tiers_hits_preemption_abort_and_the_disk(model, tmp_path, context, tensor):
    config = EngineConfig(
        str(model),
        device="cpu",
        dtype="float32",
        kv_memory=16 * PAGE_BYTES // context // tensor,  # 1,024 tokens in all
        max_context=1024,
        step_time=TEST_DEFAULTS["step_time"],
        cache_dir=str(tmp_path),
        context_parallel=context,
        tensor_parallel=tensor,
    )

    async def checked(prompt, tokens=4):
        outputs = [
            each async for each in engine.generate(prompt, Sampling(tokens, ignore_eos=True, logprobs=3))
        ]
        assert_matches_transformers(model, prompt, outputs)
        return outputs[0].cached_tokens

    reports, before = [], set(psutil.Process().children(recursive=True))
    async with Engine(config) as engine:
        ranks = set(psutil.Process().children(recursive=True)) - before
        assert (len(ranks), engine.info.kv_tokens) == (context * tensor, 1024)
        engine.observers.append(reports.append)
        document = token_ids(2 * WINDOW + 90)
        assert await checked(document) == 0
        assert await checked(document[:-7] + token_ids(20, seed=1)) == len(document) - 7

        async with aclosing(engine.generate([5], Sampling(ignore_eos=True))) as abandoned:
            await anext(abandoned)
        await asyncio.gather(*(checked(token_ids(WINDOW - 5, seed), 12) for seed in range(2, 6)))
        assert sum(report.tier_changes for report in reports) == 4
        await asyncio.gather(checked(token_ids(765, seed=8), 8), checked(token_ids(200, seed=9), 40))
        assert sum(report.preemptions for report in reports) > 0
        assert engine.stats.pages_in_use == 0

        await checked(token_ids(1000, seed=7))
        assert await checked(document) >= 2 * WINDOW
        assert any(each.hits.get("disk") for report in reports for each in report.admissions)
    eventually(lambda: gone(ranks))


def test_ranks_listen_on_loopback_and_one_that_is_killed_ends_them_all(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with serving(tiny, "--tensor-parallel", "2", "--max-context", "99999", "--rope", "none") as server:
        ranks = psutil.Process(server.process.pid).children(recursive=True)
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        assert list(tmp_path.glob("tmp*/ranks")), "NCCL's monitor goes on polling the rendezvous file"
        body = {
            "model": server.model,
            "prompt": "the",
            "max_tokens": 10**5,
            "ignore_eos": True,
            "stream": True,
        }
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = reply.iter_lines()
            next(lines)
            server.engine.children()[0].kill()
            assert any("error" in json.loads(line[6:]) for line in lines if line.startswith("data: {"))
        assert server.process.wait(120) == 1
        assert "A rank has died" in server.process.stderr.read()
        eventually(lambda: gone(ranks))
    assert not list(tmp_path.glob("tmp*"))


def test_stopping_before_the_rendezvous_leaves_nothing_behind(tiny, tmp_path):
    command = [*COMMAND, str(tiny), "--port", "0", "--context-parallel", "2"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        server = psutil.Process(process.pid)
        eventually(lambda: len(server.children(recursive=True)) == 2, 120)
        ranks = server.children(recursive=True)
        eventually(lambda: "follower" in " ".join(ranks[1].cmdline()) and ranks[1].cpu_times().user > 0.1)
        process.terminate()
    eventually(lambda: gone(ranks))
    assert not list(tmp_path.glob("tmp*"))


@pytest.mark.parametrize("parallelism", ["context_parallel", "tensor_parallel"])
def test_the_triton_kernels_run_on_two_ranks(tiny, parallelism):
    if torch.cuda.device_count() == 1:
        pytest.skip("with a GPU the interpreter is off, and each rank needs its own")
    settings, prompt = BACKENDS["triton"][0] | {"dtype": "float32", "max_context": 256}, token_ids(63)

    async def reply():
        async with Engine(EngineConfig(str(tiny), **{parallelism: 2}, **settings)) as engine:
            return [each async for each in engine.generate(prompt, Sampling(3, ignore_eos=True, logprobs=3))]

    assert_matches_transformers(tiny, prompt, asyncio.run(reply()))


async def test_a_refusal_on_the_ranks_reaches_the_caller(tiny):
    with pytest.raises(StartupError, match="16384 tokens need"):
        await Engine(
            EngineConfig(str(tiny), kv_memory=2**20, max_context=16384, context_parallel=2)
        ).__aenter__()


def test_torchrun_starts_the_ranks(tiny):
    port, env = free_port(), os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--no-python"]
    rendezvous = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    flags = ["--port", str(port), "--context-parallel", "2", "--device", "cpu"]
    with subprocess.Popen([*launcher, *rendezvous, *COMMAND, str(tiny), *flags], env=env) as process:
        try:
            server = Server(process, str(tiny), f"http://127.0.0.1:{port}", startup_log="")

            def healthy():
                assert process.poll() is None
                try:
                    return server.http.get("/health").is_success
                except httpx.ConnectError:
                    return False

            eventually(healthy, 120, pause=0.2)
            ranks = psutil.Process(process.pid).children(recursive=True)
            assert server.complete(token_ids(200), max_tokens=3).json()["usage"]["completion_tokens"] > 0
        finally:
            process.terminate()
    eventually(lambda: gone(ranks))
