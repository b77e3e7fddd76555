"""`longreach ask`, against a mock server that finds one fact, and against a real one."""

import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from longreach_cli.asking.chunking import split_into_chunks
from longreach_cli.asking.documents import Documents
from longreach_cli.commands import app
from support.deployment import free_port
from support.models import words, write_model
from support.serving import serving

WINDOW = 512
FACT, QUESTION = "The key is under the\nzinc bucket.", "Where is the key?"
UNICODE_LINE_BREAKS = "\u2028\x85"  # `str.splitlines` splits at these, but an event stream must not


class MockHandler(BaseHTTPRequestHandler):
    """Answers if the prompt holds the fact. A token is a word."""

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "mock", "max_model_len": 2 * WINDOW, "window": WINDOW}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        prompt = body["messages"][0]["content"]
        if self.path == "/tokenize":
            return self.reply(json.dumps({"count": len(prompt.split())}))
        if self.server.refusals:
            return self.reply(self.server.refusals.pop(), 429)
        assert (body["temperature"], body["repetition_penalty"]) == (0, 1)
        self.server.prompts.append((prompt, body["max_tokens"]))
        found = re.search(r"under the\s(zinc \w+)", prompt)
        text = f"It is under the {found[1]}.{UNICODE_LINE_BREAKS}" if found else "It does not tell."
        if not body.get("stream"):
            return self.reply(json.dumps({"choices": [{"message": {"content": text}}], "usage": {"a": 1}}))
        events = (
            json.dumps({"choices": [{"delta": {"content": each}}]}, ensure_ascii=False) for each in text
        )
        stream = "".join(f": alive\n\ndata: {event}\n\n" for event in [*events, "[DONE]"])
        return self.reply(stream, content_type="text/event-stream")

    def reply(self, text, status=200, content_type="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.prompts, server.refusals, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def prose(lines, seed=0):
    """Each line has a word of its own, and every fifth ends a paragraph."""
    endings = ["", "", "", "", "\n"]
    return [f"{words(7, seed + line)} w{seed + line}.{endings[line % 5]}" for line in range(lines)]


def ask(url, *arguments, **options):
    return CliRunner().invoke(app, ["ask", *map(str, arguments), "--url", url], **options)


def test_a_long_text_is_mapped_and_reduced_and_the_fact_is_cited_by_file_and_line(mock_server, tmp_path):
    second = prose(400, seed=1000)
    second[301] = FACT
    texts = {"a.txt": "\n".join(prose(900)), "empty.txt": "", "b.txt": "\n".join(second)}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    report = json.loads(ask(mock_server.url, *(tmp_path / name for name in texts), QUESTION, "--json").stdout)

    line, best = texts["b.txt"].split("\n").index("The key is under the") + 1, report["sources"][0]
    assert report["answer"] == best["answer"] == "It is under the zinc bucket."
    assert (best["file"], best["lines"], best["quote"]) == (str(tmp_path / "b.txt"), [line, line + 1], FACT)
    chunks = [prompt for prompt, _ in mock_server.prompts if prompt.startswith("File: ")]
    assert set(" ".join(texts.values()).split()) <= set(" ".join(chunks).split())
    assert len(report["sources"]) == len(chunks) < len(mock_server.prompts) - 2
    assert all(
        prompt.endswith(QUESTION) and len(prompt.split()) + max_tokens <= WINDOW
        for prompt, max_tokens in mock_server.prompts
    )


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_standard_input_that_fits_goes_in_one_prompt(mock_server, saved):
    text = "\n".join([*prose(40), FACT])
    result = ask(mock_server.url, QUESTION, input=saved(text).encode())
    assert result.stdout == f"It is under the zinc bucket.{UNICODE_LINE_BREAKS}\n"
    assert result.stderr == "standard input, lines 49-50: The key is under the zinc bucket.\n"
    ((prompt, _),) = mock_server.prompts
    assert prompt.startswith(f"File: standard input\n\n{text}\n\n")


def test_a_text_that_only_just_fits_goes_in_one_prompt_which_is_retried_after_429(mock_server):
    mock_server.refusals += ["full"] * 3
    assert ask(mock_server.url, QUESTION, input=f"{words(372)} {FACT}").stdout.startswith("It is under")
    assert (len(mock_server.prompts), mock_server.refusals) == (1, [])


@pytest.mark.parametrize(
    ("content", "arguments", "cause"),
    [
        (b"\x89PNG\0\0", [QUESTION], "not UTF-8 text"),
        ("caf\xe9".encode("latin-1"), [QUESTION], "not UTF-8 text"),
        (b" \n", [QUESTION], "no text in"),
        (b"a", ["missing.txt", QUESTION], "Cannot read missing.txt: No such file"),
        (b"a", [], "last argument must be the question"),
        (b"a", [" "], "question is empty"),
        (b"a", ["why " * 99], "there is room for 64"),
        (b"a", [QUESTION, "--chunk-tokens", "999"], "at most 768"),
    ],
)
def test_bad_input_gives_a_one_line_error(mock_server, tmp_path, content, arguments, cause):
    (tmp_path / "a.txt").write_bytes(content)
    result = ask(mock_server.url, tmp_path / "a.txt", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and cause in line


def test_the_answer_is_utf_8_in_any_locale(mock_server):
    result = CliRunner("ascii").invoke(app, ["ask", QUESTION, "--url", mock_server.url], input=FACT)
    assert result.stdout_bytes.decode() == f"It is under the zinc bucket.{UNICODE_LINE_BREAKS}\n"


def test_an_unreachable_server_gives_a_one_line_error():
    (line,) = ask(f"http://127.0.0.1:{free_port()}", QUESTION, input="a").stderr.splitlines()
    assert "Start a server" in line


@pytest.mark.parametrize("seed", range(30))
def test_chunks_fit_overlap_and_leave_nothing_out(seed):
    rng = random.Random(seed)
    pieces = ["word ", "End. ", "\n", "\n\n", "x" * 700, " " * 900, "語" * 50, "。"]
    text = "".join(rng.choices(pieces, [rng.random() ** 4 for _ in pieces], k=rng.choice([1, 50, 900])))

    def count(span):
        return 9 + sum(3 if ord(each) > 127 else 0.25 for each in text[slice(*span)] if each != " ")

    spans, reached = list(split_into_chunks(text, 200, count)), 0
    for start, stop in spans:
        assert count((start, stop)) <= 200
        assert (start < reached or not start) and start < stop
        reached = stop
    assert reached == len(text)


def test_chunks_end_at_paragraphs_and_excerpts_count_lines_by_file():
    documents = Documents({"a": "\n".join(prose(300)), "b": "\n\none\ntwo\n"})
    spans = list(
        split_into_chunks(documents.text, 400, lambda span: len(documents.text[slice(*span)].split()))
    )
    assert all(documents.text[:stop].endswith("\n\n") for _, stop in spans[:-1])
    assert [(each.file, each.lines[1]) for each in documents.excerpts(spans[-1])] == [("a", 359), ("b", 4)]


@pytest.mark.slow
def test_a_second_question_hits_a_real_servers_prefix_cache(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(prose(250)))
    with serving(write_model(tmp_path / "model", max_position_embeddings=2048)) as server:
        counts = []
        for question in ("the river?", "stone under the bright morning?"):
            sources = json.loads(ask(server.url, tmp_path / "a.txt", question, "--json").stdout)["sources"]
            counts.append(server.metric("vllm:prefix_cache_hits_total"))
        assert len(sources) > 2
        assert counts[1] - counts[0] > 768 * (len(sources) - 1)
