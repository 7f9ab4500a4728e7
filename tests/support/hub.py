"""A hub and its file server on two loopback ports, with faults to order.

Like the real one, it signs a link for the Range that the link was asked with, and refuses it for any other.
"""

import hashlib
import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

REPO = "acme/tiny"


class Hub:
    """Serves `folder` as REPO. `fault(handler, name, first, last)` may answer for a file itself, and return True."""

    def __init__(self, folder, latency=0.0):
        self.folder, self.latency = folder, latency
        self.commit = "1" * 40
        self.token = None
        """If set, the model is gated."""
        self.signature = 0
        """Links with another one have expired."""
        self.fault = lambda handler, name, first, last: False
        self.sent, self.resolved, self.refused, self.tokens_leaked = [], [], [], []
        self.url = self.files_url = None

    def etag(self, name):
        status = (self.folder / name).stat()
        digest = hashlib.sha256(f"{name} {status.st_mtime_ns} {status.st_size}".encode()).hexdigest()
        return f'"{digest}"'


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def answer(self, status, headers=(), body=b"", length=None):
        self.send_response(status)
        for name, value in {**dict(headers), "Content-Length": len(body) if length is None else length}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)
        return True

    def do_HEAD(self):
        self.do_GET()


class _Site(Handler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        time.sleep(hub.latency)
        if path == f"/api/models/{REPO}":
            path += "/revision/main"
        match = re.fullmatch(rf"/api/models/{REPO}/revision/(.+)|/{REPO}/resolve/([^/]+)/(.+)", path)
        if not match:
            return self.answer(401, {"X-Error-Code": "RepoNotFound"})
        if (match[1] or match[2]) not in ("main", hub.commit):
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        if match[1]:
            files = (file for file in hub.folder.rglob("*") if file.is_file())
            siblings = [{"rfilename": str(file.relative_to(hub.folder)), "size": file.stat().st_size} for file in files]
            return self.answer(200, body=json.dumps({"id": REPO, "sha": hub.commit, "siblings": siblings}).encode())
        if hub.token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            return self.answer(401, {"X-Error-Code": "GatedRepo"})
        if not (hub.folder / match[3]).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        hub.resolved.append(match[3])
        signed = f"signature=secret{hub.signature}&range={quote(self.headers.get('Range', 'any'))}"
        headers = {
            "Location": f"{hub.files_url}/{quote(match[3])}?{signed}",
            "X-Repo-Commit": hub.commit,
            "X-Linked-ETag": hub.etag(match[3]),
            "X-Linked-Size": (hub.folder / match[3]).stat().st_size,
        }
        return self.answer(302, headers)


class _Files(Handler):
    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        time.sleep(hub.latency)
        if "Authorization" in self.headers:
            hub.tokens_leaked.append(self.headers["Authorization"])
        name, signed = unquote(url.path[1:]), parse_qs(url.query)
        in_range = signed.get("range") in (["any"], [self.headers.get("Range")])
        if signed.get("signature") != [f"secret{hub.signature}"] or not in_range:
            hub.refused.append(name)
            return self.answer(403)
        size = (hub.folder / name).stat().st_size
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        first, last = (int(asked[1]), min(int(asked[2] or size), size - 1)) if asked else (0, size - 1)
        if hub.fault(self, name, first, last):
            return None
        if first >= size:
            return self.answer(416)
        hub.sent.append((name, first, last + 1 - first))
        headers = {"ETag": hub.etag(name)} | ({"Content-Range": f"bytes {first}-{last}/{size}"} if asked else {})
        self.answer(206 if asked else 200, headers, length=last + 1 - first)
        if self.command == "GET":
            with (hub.folder / name).open("rb") as file:
                self.connection.sendfile(file, first, last + 1 - first)
        return None


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def _running(handler, hub=None):
    with _Server(("127.0.0.1", 0), handler) as server:
        server.hub = hub
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def serving(folder, latency=0.0):
    hub = Hub(folder, latency)
    with _running(_Site, hub) as hub.url, _running(_Files, hub) as hub.files_url:
        yield hub


def answering(answer):
    """The URL of a server that leaves every request to `answer(handler)`."""
    return _running(type("Handler", (Handler,), {"do_GET": answer}))
