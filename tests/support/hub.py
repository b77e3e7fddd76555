"""A Hugging Face hub on a loopback port, which serves folders."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub


class Hub(ThreadingHTTPServer):
    """`root / "model"` is the repository owner/model. Its commit is a hash of its files."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.repository, self.cache = root / "model", root / "cache"
        self.fetched, self.closing = [], threading.Event()
        self.is_silent = lambda path: False  # it then accepts the request and never answers
        self.is_down = lambda path: False

    @property
    def env(self):
        cache = str(self.cache)
        return {"HF_ENDPOINT": self.url, "HF_HOME": cache, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}

    def fetched_weights(self):
        return sorted(name for name in self.fetched if name.endswith((".safetensors", ".bin")))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if hub.is_silent(path):
            hub.closing.wait(120)
            return
        _, repository, *rest = path.removeprefix("/api/models").strip("/").split("/")
        folder, name = hub.root / repository, "/".join(rest[2:])
        paths = sorted(filter(Path.is_file, folder.rglob("*")))
        files = {each.relative_to(folder).as_posix(): each.read_bytes() for each in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        if hub.is_down(path) or not files:
            self._send(403 if files else 404, b"", commit)
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name, "size": len(content)} for name, content in files.items()]
            self._send(
                200, json.dumps({"id": repository, "sha": commit, "siblings": siblings}).encode(), commit
            )
        else:
            hub.fetched += [name] if self.command == "GET" else []
            self._send(200, files[name], commit)

    do_HEAD = do_GET

    def _send(self, status, content, commit):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving_hub(root, monkeypatch):
    """This process uses it from now on. Another one needs `Hub.env`."""
    with Hub(root) as hub:
        constants = huggingface_hub.constants
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=hub.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
