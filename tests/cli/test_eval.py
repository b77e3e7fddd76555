"""`longreach eval`, against a real server, and a mock of another maker's that solves the tasks."""

import json
import math
import random
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from longreach_cli.commands import app
from longreach_cli.evaluation.haystack import Fact, insert_facts
from longreach_cli.evaluation.tasks import ruler_retrieval_task
from support.deployment import free_port
from support.models import LIMIT, fresh_pass, words

MOCK_WINDOW = 2000  # words; the mock ignores any before these


def solve(prompt):
    text, _, question = prompt.rpartition("\n\n")
    text = " ".join(text.split()[-MOCK_WINDOW:])
    if asked := re.search(r"(?:code for|numbers of) the (\w+)\?", question):
        return re.findall(rf"the {asked[1]} is (\d+)", text)
    if asked := re.search(r"hold (\d+)", question):
        known = [asked[1]]
        for name, source in re.findall(r"Let (\w+) = (\w+)", text):
            if source in known:
                known.append(name)
        return known[1:]
    return [word for word, _ in Counter(text.split()).most_common(4)]


class MockHandler(BaseHTTPRequestHandler):
    """It has no /tokenize, no stated limit and no logprobs, and a token is a word."""

    def do_GET(self):
        self.reply(200, {"data": [{"id": "mock"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/tokenize":
            return self.reply(404, {})
        prompt = body.get("prompt") or body["messages"][0]["content"]
        text = ", ".join(solve(prompt))
        choice = {"message": {"content": text}} if "chat" in self.path else {"text": text}
        return self.reply(
            200, {"choices": [choice], "usage": {"prompt_tokens": min(len(prompt.split()), 9000)}}
        )

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def mock_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def invoke(name, url, *flags):
    return CliRunner().invoke(app, ["eval", name, "--url", url, *map(str, flags)])


def report(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_needle_shows_which_depths_are_lost(mock_url, tmp_path, api):
    flags = "--lengths", "1k,4000", "--api", api, "--plot", tmp_path / "map.png"
    rows = report("needle", mock_url, *flags)["results"]
    assert [list(row["scores"].values()) for row in rows] == [[1] * 8, [0] * 4 + [1] * 4]
    assert [(row["length"], row["questions"], row["score"]) for row in rows] == [
        (1024, 24, 1),
        (4000, 24, 0.5),
    ]
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_ruler_reports_the_longest_length_that_keeps_its_score(mock_url):
    result = report("ruler", mock_url, "--lengths", "1k,2000,8k")
    assert result["results"][1]["scores"] == dict.fromkeys(
        ["multi-key", "multi-value", "variable-tracking", "frequent-words"], 1
    )
    assert result["effective_length"] == 2000
    assert report("ruler", mock_url, "--lengths", "8k")["effective_length"] is None


def test_listing_every_code_earns_nothing():
    single, *_, multiple, _, _ = ruler_retrieval_task(random.Random(0)).questions
    scores = [single.score(reply.format(*single.answers)) for reply in (" {}.", "11111 or {}", "{}0")]
    assert scores == [1, 0, 0]
    assert multiple.score("{0}, {0}, {1}, 1, 2, {2}, {3}".format(*multiple.answers)) == 0.5


def test_facts_go_between_sentences_and_the_text_stays_whole():
    facts = [Fact(0.5, "B."), Fact(0.1, "A."), Fact(0.9, "C.")]
    assert insert_facts("One two. Three four. Five", facts) == "One two. A. Three four. B. Five C."


@pytest.mark.slow
def test_questions_fill_the_length_and_share_their_haystack_in_the_prefix_cache(server):
    answers = report("needle", server.url, "--lengths", LIMIT, "--codes", 4, "--passages", 1)["answers"]
    assert all(0.94 * LIMIT < answer["prompt_tokens"] <= LIMIT - 8 for answer in answers)
    assert [answer["cached_tokens"] > 0.8 * LIMIT for answer in answers] == [False, True, True, True]


@pytest.mark.slow
def test_perplexity_equals_transformers_however_the_file_was_saved(server, tiny, tmp_path):
    text = "\n".join(words(20, line) for line in range(11))
    tokens = Tokenizer.from_file(str(tiny / "tokenizer.json")).encode(text).ids
    (tmp_path / "clean").write_text(text)
    (tmp_path / "windows").write_text(text, "utf-8-sig", newline="\r\n")
    flags = "--lengths", len(tokens) + 5, "--plot", tmp_path / "loss.svg", "--text"
    clean, windows = (
        report("perplexity", server.url, *flags, tmp_path / name) for name in ("clean", "windows")
    )
    loss = -fresh_pass(tiny, tokens)[range(len(tokens) - 1), tokens[1:]].mean()
    assert clean == windows
    assert math.log(clean["results"][0]["perplexity"]) == pytest.approx(loss.item(), abs=0.02)
    assert "Position" in (tmp_path / "loss.svg").read_text()


@pytest.mark.slow
def test_each_failure_is_one_line_that_names_the_cause(server, mock_url, tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "short").write_text("Too short.")
    cases = {
        "No answer from": ("needle", f"http://127.0.0.1:{free_port()}"),
        "the limit is 1,024": ("needle", server.url, "--lengths", "2k"),
        "the least is 64": ("perplexity", server.url, "--lengths", "8"),
        "give numbers": ("needle", server.url, "--lengths", "long"),
        "too short to hold": ("ruler", server.url, "--lengths", "99"),
        "does not exist here": ("needle", server.url, "--model", "other", "--lengths", "1k"),
        "not UTF-8": ("needle", server.url, "--text", tmp_path / "binary"),
        "No such file": ("needle", server.url, "--text", tmp_path / "absent"),
        "Use a longer one": ("perplexity", server.url, "--text", tmp_path / "short"),
        "a folder that exists": ("needle", server.url, "--plot", tmp_path / "absent" / "map.png"),
        "--lengths": ("needle", mock_url),
        "no more than 9,000": ("needle", mock_url, "--lengths", "16k"),
        "no logprobs": ("perplexity", mock_url, "--lengths", "500"),
    }
    for cause, arguments in cases.items():
        result = invoke(*arguments)
        assert (result.exit_code, result.stdout) == (1, "") and cause in result.stderr.splitlines()[-1]
