"""`longreach serve` as a process: start-up, signals and shutdown."""

import os
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.models import fresh_pass, token_ids, words
from support.serving import COMMAND, eventually, problems, serving

ENDLESS = {"prompt": "the", "max_tokens": 10**6, "ignore_eos": True}


pytestmark = pytest.mark.slow


def startup_error(*arguments):
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120, env=env
    )
    assert result.returncode == 1
    (line,) = problems(result.stderr)
    return line


def test_a_missing_model_ends_start_up_with_one_line():
    assert "Check the name" in startup_error("nobody/no-such-model", "--port", 0)
    assert "neither a folder nor a hub name" in startup_error("/no/such/folder", "--port", 0)


def test_a_missing_tokenizer_ends_start_up_before_the_weights_are_sought(tiny, tmp_path):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    assert "has no tokenizer.json" in startup_error(tmp_path, "--port", 0)


def test_a_taken_port_ends_start_up_with_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "--port" in startup_error(tiny, "--port", taken.getsockname()[1])


def test_too_little_memory_ends_start_up_with_one_line(tiny):
    assert "--kv-memory" in startup_error(tiny, "--port", 0, "--kv-memory", "1000TB")


def test_flags_come_from_the_environment_and_a_killed_server_leaves_no_engine(tiny):
    env = os.environ | {"LONGREACH_MAX_CONTEXT": "300", "LONGREACH_TRUNCATION": "disabled"}
    with serving(tiny, env=env) as server:
        assert "is 300 tokens" in server.complete(words(400)).json()["error"]["message"]
        assert server.complete(words(400), truncation="auto").status_code == 200
        engine = server.engine
    eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)


def test_a_dead_engine_fails_open_requests_and_the_server(tiny):
    with serving(tiny, "--max-context", "200000") as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
            server.engine.kill()
            assert b'"type":"server_error"' in reply.read()
        assert server.process.wait(30) == 1


def test_sigterm_lets_open_requests_finish(tiny):
    with serving(tiny, "--max-context", "1000") as server:
        with server.http.stream("POST", "/v1/completions", json=ENDLESS | {"stream": True}) as reply:
            server.process.send_signal(signal.SIGTERM)
            assert b'"finish_reason":"length"' in reply.read()
        server.process.wait(30)
        assert problems(server.process.stderr.read()) == []


def test_the_threading_that_we_ship_batches_requests_without_changing_them(tiny):
    """Every other test asks torch's idle threads to sleep, since test files run side by side."""
    env = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    prompts = [token_ids(size, seed=size) for size in (5, 70, 130, 250)]
    with serving(tiny, env=env) as server, ThreadPoolExecutor(len(prompts)) as pool:

        def choice(prompt, salt):
            fields = {"max_tokens": 4, "temperature": 0, "logprobs": 0, "return_token_ids": True}
            return server.complete(prompt, **fields, ignore_eos=True, cache_salt=salt).json()["choices"][0]

        together = list(pool.map(choice, prompts, ["together"] * len(prompts)))
        assert together == [choice(prompt, "alone") for prompt in prompts]
    for prompt, reply in zip(prompts, together, strict=True):
        expected = fresh_pass(tiny, prompt + reply["token_ids"][:-1], last=4)[range(4), reply["token_ids"]]
        assert reply["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=0.2)


def test_the_triton_kernels_serve_in_the_interpreter(tiny):
    flags, prompt = ("--kernels", "triton", "--dtype", "float32"), token_ids(20)
    with serving(tiny, *flags, env=os.environ | {"TRITON_INTERPRET": "1"}) as server:
        choice = server.complete(
            prompt, max_tokens=4, logprobs=0, ignore_eos=True, return_token_ids=True
        ).json()["choices"][0]
    expected = fresh_pass(tiny, prompt + choice["token_ids"])[19:23][range(4), choice["token_ids"]]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected.tolist(), abs=1e-3)
