"""The shipped deployment's files, and running its other programs on loopback."""

import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
import yaml

from support.serving import eventually

ROOT = Path(__file__).parents[2]
SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def running(command, port, ready):
    """Yield a client for the program, once `ready(client)` holds."""
    with subprocess.Popen(command) as process:
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)

        def answers():
            assert process.poll() is None, f"{command[0]} ended"
            try:
                return ready(client)
            except httpx.ConnectError:
                return False

        try:
            eventually(answers, 60, pause=0.1)
            yield client
        finally:
            process.kill()


@contextmanager
def routing(urls, balance="hash var(txn.key)"):
    """HAProxy on the shipped configuration, with loopback's addresses, in front of two replicas."""
    port, (server, replica) = free_port(), (url.removeprefix("http://") for url in urls)
    config = (ROOT / "deploy/haproxy/haproxy.cfg").read_text()
    for shipped, local in {
        "bind :8080": f"bind 127.0.0.1:{port}",
        "server:8000": server,
        "replica:8000": replica,
        "balance hash var(txn.key)": f"balance {balance}",
    }.items():
        assert shipped in config
        config = config.replace(shipped, local)
    with tempfile.NamedTemporaryFile("w") as file:
        print(config, file=file, flush=True)
        command = ["haproxy", "-db", "-f", file.name]
        with running(command, port, lambda router: router.get("/health").is_success) as router:
            yield router
