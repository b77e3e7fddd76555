"""`longreach serve` as a user starts it, on a free loopback port."""

import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

COMMAND = [str(Path(sys.executable).with_name("longreach")), "serve"]


class Client:
    def __init__(self, model, url):
        self.model, self.url = model, url
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)

    def complete(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"model": self.model, "prompt": prompt} | fields)

    def chat(self, messages, **fields):
        body = {"model": self.model, "messages": messages, "max_tokens": 4}
        return self.http.post("/v1/chat/completions", json=body | fields)

    def prompt(self, **chat):
        """The text that a chat is rendered to."""
        tokens = self.http.post("/tokenize", json=chat).json()["tokens"]
        return self.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        wanted = labels | {"model_name": self.model}
        return next(sample.value for sample in samples if wanted.items() <= sample.labels.items())


class Server(Client):
    def __init__(self, process, model, url, startup_log):
        super().__init__(model, url)
        self.process, self.startup_log = process, startup_log

    def stop(self):
        """End the server with SIGTERM, and return what it logged after the ready line."""
        self.process.terminate()
        return self.process.stderr.read()

    @property
    def engine(self):
        return psutil.Process(self.process.pid).children()[0]


def problems(log):
    """The lines of a text log that are not at the info level."""
    return [line for line in log.splitlines() if not re.match(r"\S+Z INFO ", line)]


def eventually(condition, seconds=30, pause=0.005):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)


@contextmanager
def serving(model, *flags, env=None):
    command = [*COMMAND, str(model), "--port", "0", "--device", "cpu", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            log = ""
            while not (ready := re.search(r"at (http://\S+)/v1", log)):
                line = process.stderr.readline()
                assert line, f"the server ended: {log}"
                log += line
            yield Server(process, str(model), ready[1], log)
        finally:
            process.kill()
