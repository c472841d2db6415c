"""A stand-in for Hugging Face's hub, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from tests.support.commands import run_cli
from tests.support.stores import store_variables


def etag_of(name, body):
    """As on the hub, large files go by their SHA-256."""
    return (hashlib.sha256 if name.endswith((".gguf", ".safetensors")) else hashlib.sha1)(body).hexdigest()


def commit_of(files):
    return hashlib.sha1(b"".join(files.values())).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", headers=None, cut=False):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)
            if cut and self.server.stall:
                self.server.stall.wait(60)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        match = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/revision/(.+)|/resolve/(\w+)/(.+))?", path)
        repo, revision, commit, name = match.groups() if match else (None,) * 4
        if repo not in hub.repos:
            return self.reply(401, headers={"X-Error-Code": "RepoNotFound"})
        if (files := hub.files_at(repo, revision or commit or "main")) is None:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if name is None:
            info = {"id": repo, "sha": commit_of(files), "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if repo in hub.gated and self.headers.get("Authorization") != "Bearer hf_test":
            return self.reply(401, headers={"X-Error-Code": "GatedRepo"})
        body, status = files[name], 200
        headers = {"X-Repo-Commit": commit_of(files), "ETag": etag_of(name, body)}
        if hub.ranges and (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))):
            body, status = body[int(wanted[1]) : int(wanted[2]) + 1], 206
        if self.command == "GET":
            hub.sent[name] = hub.sent.get(name, 0) + len(body)
        self.reply(status, body, headers, cut=name in hub.cut)

    do_HEAD = do_GET


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.repos, self.gated, self.cut, self.sent, self.ranges = {}, set(), set(), {}, True
        self.branches = {}  # the files of each (repository, revision) other than the main branch
        self.asked = []
        self.stall = None  # If this is an event, a download that is cut hangs until it is set.
        self.cache = home / "converted"
        self.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": home,
            "HF_HUB_CACHE": home / "hub",
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
            "EAGLE3_GGUF_CACHE": self.cache,
            **store_variables(home),
        }
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def files_at(self, repo, revision):
        branches = {name: files for (owner, name), files in self.branches.items() if owner == repo}
        branches["main"] = self.repos[repo]
        by_commit = (files for files in branches.values() if commit_of(files).startswith(revision))
        return branches.get(revision) or next(by_commit, None)

    def handle_error(self, *_):
        """Clients hang up once they have a header."""

    def publish(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in folder.iterdir()}

    def generate(self, *arguments, **env):
        return run_cli("generate", "Hi", "-n", 8, "--temp", 0, "--json", *arguments, env=self.env | env)

    def stop(self):
        self.shutdown()
        self.server_close()


def answer(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
