"""`longreach ask`, on a real server and on a stand-in that can read."""

import json
import random
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from typer.testing import CliRunner

from longreach_cli.asking.chunks import split
from longreach_cli.asking.documents import Shelf
from longreach_cli.commands import app
from support.deployment import free_port
from support.models import words, write_model
from support.serving import serving

WINDOW = 512
FACT, QUESTION = "The key is under the\nzinc bucket.", "Where is the key?"


class Reader(BaseHTTPRequestHandler):
    """A token is a word."""

    def do_GET(self):
        self.reply(json.dumps({"data": [{"id": "reader", "max_model_len": 2 * WINDOW, "window": WINDOW}]}))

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
        text = f"It is under the {found[1]}.\u2028" if found else "It does not tell."
        if not body.get("stream"):
            return self.reply(json.dumps({"choices": [{"message": {"content": text}}], "usage": {"a": 1}}))
        events = (
            json.dumps({"choices": [{"delta": {"content": each}}]}, ensure_ascii=False) for each in text
        )
        return self.reply("".join(f": alive\n\ndata: {event}\n\n" for event in [*events, "[DONE]"]))

    def reply(self, text, status=200):
        self.send_response(status)
        self.send_header("Retry-After", "0")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def reader():
    with ThreadingHTTPServer(("127.0.0.1", 0), Reader) as server:
        server.prompts, server.refusals, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        server.socket.listen(128)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def prose(lines, seed=0):
    return [f"{words(7, seed + line)} w{seed + line}.{chr(10) * (line % 5 == 4)}" for line in range(lines)]


def ask(url, *arguments, **options):
    return CliRunner().invoke(app, ["ask", *map(str, arguments), "--url", url], **options)


def test_a_long_text_is_read_whole_in_rounds_and_the_fact_gets_its_file_and_lines(reader, tmp_path):
    second = prose(400, seed=1000)
    second[301] = FACT
    texts = {"a.txt": "\n".join(prose(900)), "empty.txt": "", "b.txt": "\n".join(second)}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    report = json.loads(ask(reader.url, *(tmp_path / name for name in texts), QUESTION, "--json").stdout)

    line, best = texts["b.txt"].split("\n").index("The key is under the") + 1, report["sources"][0]
    assert report["answer"] == best["answer"] == "It is under the zinc bucket."
    assert (best["file"], best["lines"], best["quote"]) == (str(tmp_path / "b.txt"), [line, line + 1], FACT)
    chunks = [prompt for prompt, _ in reader.prompts if prompt.startswith("File: ")]
    assert set(" ".join(texts.values()).split()) <= set(" ".join(chunks).split())
    assert len(report["sources"]) == len(chunks) < len(reader.prompts) - 2
    assert all(
        prompt.endswith(QUESTION) and len(prompt.split()) + most <= WINDOW for prompt, most in reader.prompts
    )


@pytest.mark.parametrize("saved", [lambda text: text, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_text_that_fits_goes_in_whole_also_from_standard_input(reader, saved):
    text = "\n".join([*prose(40), FACT])
    result = ask(reader.url, QUESTION, input=saved(text).encode())
    assert result.stdout == "It is under the zinc bucket.\u2028\n"
    assert result.stderr == "standard input, lines 49-50: The key is under the zinc bucket.\n"
    ((prompt, _),) = reader.prompts
    assert prompt.startswith(f"File: standard input\n\n{text}\n\n")


def test_a_text_that_only_just_fits_goes_in_whole_to_a_server_that_was_full(reader):
    reader.refusals += ["full"] * 3
    assert ask(reader.url, QUESTION, input=f"{words(372)} {FACT}").stdout.startswith("It is under")
    assert (len(reader.prompts), reader.refusals) == (1, [])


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
def test_bad_input_gets_one_line(reader, tmp_path, content, arguments, cause):
    (tmp_path / "a.txt").write_bytes(content)
    result = ask(reader.url, tmp_path / "a.txt", *arguments)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and cause in line


def test_the_answer_is_utf_8_in_any_locale(reader):
    result = CliRunner("ascii").invoke(app, ["ask", QUESTION, "--url", reader.url], input=FACT)
    assert result.stdout_bytes.decode() == "It is under the zinc bucket.\u2028\n"


def test_no_server_gets_one_line():
    (line,) = ask(f"http://127.0.0.1:{free_port()}", QUESTION, input="a").stderr.splitlines()
    assert "Start a server" in line


@pytest.mark.parametrize("seed", range(30))
def test_chunks_fit_overlap_and_leave_nothing_out(seed):
    rng = random.Random(seed)
    pieces = ["word ", "End. ", "\n", "\n\n", "x" * 700, " " * 900, "語" * 50, "。"]
    text = "".join(rng.choices(pieces, [rng.random() ** 4 for _ in pieces], k=rng.choice([1, 50, 900])))

    def count(span):
        return 9 + sum(3 if ord(each) > 127 else 0.25 for each in text[slice(*span)] if each != " ")

    spans, reached = list(split(text, 200, count)), 0
    for start, stop in spans:
        assert count((start, stop)) <= 200
        assert (start < reached or not start) and start < stop
        reached = stop
    assert reached == len(text)


def test_chunks_end_at_paragraphs_and_excerpts_count_lines_by_file():
    shelf = Shelf({"a": "\n".join(prose(300)), "b": "\n\none\ntwo\n"})
    spans = list(split(shelf.text, 400, lambda span: len(shelf.text[slice(*span)].split())))
    assert all(shelf.text[:stop].endswith("\n\n") for _, stop in spans[:-1])
    assert [(each.file, each.lines[1]) for each in shelf.excerpts(spans[-1])] == [("a", 359), ("b", 4)]


def test_a_second_question_hits_a_real_servers_cache(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(prose(250)))
    with serving(write_model(tmp_path / "model", max_position_embeddings=2048)) as server:
        counts = []
        for question in ("the river?", "stone under the bright morning?"):
            sources = json.loads(ask(server.url, tmp_path / "a.txt", question, "--json").stdout)["sources"]
            counts.append(server.metric("vllm:prefix_cache_hits_total"))
        assert len(sources) > 2
        assert counts[1] - counts[0] > 768 * (len(sources) - 1)
