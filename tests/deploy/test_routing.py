"""Where the real router sends each kind of traffic, and what arrives, with stand-ins for the replicas."""

import hashlib
import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.deployment import needs, routing
from support.models import token_ids, words
from support.serving import eventually

pytestmark = [pytest.mark.slow, needs("haproxy")]

# Text that looks like a request's own structure, and that needs every kind of escape.
AWKWARD = '{"role": "user", "content": "é 文 \\"}], "assistant"\n\\'
SYSTEM = AWKWARD + words(4000)


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        """/health, or a reply whose first line is all that comes until the test ends."""
        self.send_response(self.server.health if self.path == "/health" else 200)
        self.end_headers()
        if self.path != "/health":
            self.wfile.write(f"{self.server.name}\n".encode())
            self.rfile.read()

    def do_POST(self):
        digest = hashlib.sha256(self.rfile.read(int(self.headers["content-length"]))).hexdigest()
        self.send_response(200)
        self.send_header("x-request-id", self.headers.get("x-request-id", "none"))
        self.end_headers()
        self.wfile.write(json.dumps({"replica": self.server.name, "digest": digest}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(name):
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.name, server.health = name, 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def replicas():
    with stand_in("server") as first, stand_in("replica") as second:
        yield first, second


@pytest.fixture
def router(replicas):
    with routing([f"http://127.0.0.1:{replica.server_port}" for replica in replicas]) as router:
        yield router


def chat(system, turns):
    return {"messages": [{"role": "system", "content": system}, *turns]}


def responses(system, turns):
    items = [{"role": "developer", "content": "Be brief."}, *turns]
    return {"instructions": system, "input": [in_parts(item, "input_text") for item in items]}


def messages(system, turns):
    return {"system": [{"type": "text", "text": system}], "messages": [in_parts(turn) for turn in turns]}


def in_parts(message, kind="text"):
    part = {"type": kind, "cache_control": {"type": "ephemeral"}, "text": message["content"]}
    return message | {"content": [part]}


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def replica_for(router, body, **request):
    """Clients differ in their spacing and in the order of keys, which must not change the choice."""
    spellings = json.dumps(body), json.dumps(body, sort_keys=True, separators=(",", ":"))
    (name,) = {router.post("/", content=text, **request).json()["replica"] for text in spellings}
    return name


def assert_groups_stay_together_and_spread(router, group):
    """`group(number)` gives requests that share a prefix."""
    places = [{replica_for(router, body) for body in group(number)} for number in range(16)]
    assert all(len(place) == 1 for place in places)
    assert set.union(*places) == {"server", "replica"}


@pytest.mark.parametrize("api", [chat, responses, messages])
def test_chats_that_share_a_system_prompt_spread_and_each_stays_put(router, api):
    long_result = words(80000)  # more than the router reads

    def one_chat(number):
        texts = f"{AWKWARD} Task {number}", "Yes.", "Go on.", "Done.", long_result
        return [api(SYSTEM, turns(*texts[:length])) for length in (1, 3, 5)]

    assert_groups_stay_together_and_spread(router, one_chat)


@pytest.mark.parametrize("api", [chat, responses, messages])
@pytest.mark.parametrize(
    ("place", "length"), [("user", 2000), ("user", 80000), ("system", 20000), ("system", 80000)]
)
def test_questions_about_one_document_go_to_one_replica(router, api, place, length):
    text = words(length)

    def questions(number):
        document = f"{AWKWARD} Report {number}. {text}"
        if place == "system":
            return [api(document, turns(*texts)) for texts in (["Who?"], ["Why?"], ["How?", "So.", "And?"])]
        return [api("Be brief.", turns(f"{document} {question}")) for question in ("Who?", "Why?")]

    assert_groups_stay_together_and_spread(router, questions)


@pytest.mark.parametrize(("field", "make"), [("prompt", words), ("prompt", token_ids), ("input", words)])
def test_plain_prompts_go_by_their_start(router, field, make):
    assert_groups_stay_together_and_spread(
        router, lambda number: [{field: make(2000, number) + make(9, end)} for end in range(3)]
    )


@pytest.mark.parametrize("header", ["X-Session-ID", "X-Claude-Code-Session-Id", "session-id"])
def test_a_session_id_decides_whatever_the_body(router, header):
    places = [
        {replica_for(router, {"prompt": words(9, seed)}, headers={header: f"s{number}"}) for seed in range(4)}
        for number in range(16)
    ]
    assert sorted(set(map(tuple, places))) == [("replica",), ("server",)]


def test_a_body_at_the_limit_and_a_request_id_pass_unchanged(router):
    body = f'{{"unknown" : 1.0, "prompt": "\\u00e9é{"a" * 2**24}'.encode()[: 2**24 - 2] + b'"}'
    reply = router.post("/v1/completions", content=body, headers={"x-request-id": "mine"})
    assert reply.json()["digest"] == hashlib.sha256(body).hexdigest()
    assert reply.headers["x-request-id"] == "mine"


@pytest.mark.parametrize("busy", ["server", "replica"])
def test_streams_are_not_buffered_and_a_busy_replica_overflows(router, busy):
    sessions = [{"x-session-id": str(number)} for number in range(16)]
    headers = next(session for session in sessions if replica_for(router, {}, headers=session) == busy)
    with ExitStack() as cleanup:
        streams, names = [], []
        for _ in range(12):
            streams.append(cleanup.enter_context(router.stream("GET", "/", headers=headers)).iter_lines())
            names.append(next(streams[-1]))
    assert names[:8] == [busy] * 8 and names.count(busy) == 10


def test_an_unhealthy_replica_is_left_out_until_it_recovers(replicas, router):
    def used():
        replies = [router.post("/", json={"prompt": str(number)}) for number in range(16)]
        return {reply.json().get("replica") for reply in replies}

    replicas[0].health = 503
    eventually(lambda: used() == {"replica"}, pause=0.2)
    replicas[1].health = 503
    eventually(lambda: router.post("/", json={}).status_code == 503, pause=0.2)
    assert "No replica is healthy" in router.post("/", json={}).json()["error"]["message"]
    replicas[0].health = 200
    eventually(lambda: used() == {"server"}, pause=0.2)
