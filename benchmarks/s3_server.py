"""A folder served as an S3 bucket on loopback, with S3's latency and its cap on each connection.

moto holds every object in memory and is slower than what is to be measured. This checks no signature.
"""

import multiprocessing
import os
import shutil
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

MiB = 1 << 20
LATENCY = 0.030
RATE = 80 * MiB
SINK = "sink"
"""A bucket that keeps only the size of what it is sent, since a real server would not write to the client's disk."""


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def parse_request(self):
        if parsed := super().parse_request():
            url = urlsplit(self.path)
            self.file = self.server.root / unquote(url.path).lstrip("/")
            self.is_kept = not self.file.is_relative_to(self.server.root / SINK)
            self.query = dict(parse_qsl(url.query, keep_blank_values=True))
            self.parts = self.server.root / "uploads" / self.query.get("uploadId", "")
            time.sleep(LATENCY)
        return parsed

    def do_GET(self):
        if "list-type" in self.query:
            return self.answer(xml("ListBucketResult", IsTruncated="false", body="".join(self.listing())))
        if "uploads" in self.query:
            return self.answer(xml("ListMultipartUploadsResult"))
        if not self.file.is_file():
            return self.answer(xml("Error", Code="NoSuchKey"), 404)
        size, wanted = self.file.stat().st_size, self.headers.get("Range")
        first, _, last = (wanted or "0-").removeprefix("bytes=").partition("-")
        first, end = int(first), min(int(last or size) + 1, size)
        headers = {"Content-Range": f"bytes {first}-{end - 1}/{size}"} if wanted else {}
        headers |= {"ETag": etag(self.file), "Last-Modified": self.date_time_string(self.file.stat().st_mtime)}
        self.answer("", 206 if wanted else 200, {**headers, "Content-Length": end - first})
        with self.file.open("rb") as file:
            for start, count in paced(first, end) if self.command == "GET" else ():
                self.connection.sendfile(file, start, count)
        return None

    do_HEAD = do_GET

    def do_PUT(self):
        path = self.parts / self.query["partNumber"] if "uploadId" in self.query else self.file
        path.parent.mkdir(parents=True, exist_ok=True)
        size, buffer = int(self.headers["Content-Length"]), memoryview(bytearray(MiB))
        with path.open("wb") as file:
            for _, count in paced(0, size):
                received = self.rfile.readinto(buffer[:count])
                if self.is_kept:
                    file.write(buffer[:received])
            file.truncate(size)
        self.answer("", headers={"ETag": etag(path)})

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if "uploads" in self.query:
            return self.answer(xml("InitiateMultipartUploadResult", UploadId=uuid.uuid4().hex))
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with self.file.open("wb") as file:
            for part in sorted(self.parts.iterdir(), key=lambda part: int(part.name)):
                if self.is_kept:
                    file.write(part.read_bytes())
                else:
                    file.seek(part.stat().st_size, os.SEEK_CUR)
                part.unlink()
            file.truncate()
        shutil.rmtree(self.parts)
        return self.answer(xml("CompleteMultipartUploadResult", ETag=etag(self.file)))

    def do_DELETE(self):
        self.file.unlink(missing_ok=True)
        self.answer("", 204)

    def listing(self):
        for path in sorted(self.file.rglob("*")):
            if (key := str(path.relative_to(self.file))).startswith(self.query.get("prefix", "")) and path.is_file():
                written = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(path.stat().st_mtime))
                yield xml("Contents", Key=key, Size=path.stat().st_size, ETag=etag(path), LastModified=written)

    def answer(self, body, status=200, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body.encode()), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body.encode())


def paced(start, end):
    """The offset and size of each MiB, no sooner than RATE allows."""
    began = time.monotonic()
    for offset in range(start, end, MiB):
        count = min(MiB, end - offset)
        time.sleep(max(0, began + (offset + count - start) / RATE - time.monotonic()))
        yield offset, count


def xml(tag, body="", **fields):
    inner = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in fields.items())
    return f"<{tag}>{inner}{body}</{tag}>"


def etag(path):
    """In the form of a multipart upload's, so that no client takes it for an MD5."""
    return f'"{path.stat().st_mtime_ns:032x}-1"'


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


@contextmanager
def serving(root: Path):
    """Each folder in `root` is a bucket. Points this process's environment at the server, which is another process."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.root = root
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.server_port}",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
    )
    try:
        yield
    finally:
        process.terminate()
