"""Servers on loopback: S3 (moto), Cloud Storage (an emulator) and HTTP, with faults to inject."""

import http.client
import random
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

from tests.support.jobs import wait_for


class _Server(ThreadingHTTPServer):
    """Answers with `respond(method, path, headers, body)`, unless a fault is drawn."""

    daemon_threads = True

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.url = respond, f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], []
        self.fault_rate, self._draw = 0.0, random.Random(0)
        self.latency_seconds = 0.0
        self.refusals = {}
        """The answers to requests that match a pattern, as in {"GET /a.mp4": (500, {}, b"")}."""

    def draw_fault(self):
        if self._draw.random() < self.fault_rate:
            self.faults.append(self._draw.choice(["500", "no answer", "half an answer"]))
            return self.faults[-1]
        return None

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # clients get killed here
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            size = int(self.headers.get("Content-Length", 0))
            if len(body := self.rfile.read(size)) < size:
                raise ConnectionResetError
            return body
        chunks = []
        while line := self.rfile.readline().strip():
            if not (size := int(line, 16)):
                self.rfile.readline()
                return b"".join(chunks)
            chunks.append(self.rfile.read(size + 2)[:-2])
        raise ConnectionResetError

    def _answer(self):
        body, fault = self._body(), self.server.draw_fault()
        self.server.requests.append((self.command, self.path, self.headers.get("Range")))
        time.sleep(self.server.latency_seconds)
        line = f"{self.command} {unquote(self.path)}"
        refusals = [each for text, each in self.server.refusals.items() if re.search(text, line)]
        if fault == "500" or refusals:
            status, headers, answer = refusals[0] if refusals else (500, {}, b"")
        else:  # the request takes effect, even if its answer is lost
            status, headers, answer = self.server.respond(
                self.command, self.path, self.headers, body
            )
        self.close_connection = fault is not None
        if fault != "no answer":
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(answer)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(answer[: len(answer) // 2] if fault else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _answer

    def log_message(self, *_):
        pass


@contextmanager
def _serving(respond):
    with _Server(respond) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def http_server(folder, ranges=True, max_range_bytes=None):
    def respond(method, path, headers, body):
        name = unquote(path.lstrip("/").partition("?")[0])
        if name.isdecimal() or not (folder / name).is_file():
            return int(name) if name.isdecimal() else 404, {}, b""
        data = (folder / name).read_bytes()
        if not (asked := ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", headers.get("Range", ""))):
            return 200, {}, data
        start = int(asked[1])
        if not (part := data[start : int(asked[2]) + 1][:max_range_bytes]):
            return 416, {}, b""
        return 206, {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(data)}"}, part

    return _serving(respond)


@contextmanager
def endless_server():
    """Answers every request with data that states no length and never ends."""

    class Endless(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            while True:
                self.wfile.write(b"a.mp4\n" * 10_000)

    with _serving(None) as server:
        server.RequestHandlerClass = Endless
        yield server


def _is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


def s3_server():
    return _behind_a_proxy("moto.server", "-H", "127.0.0.1", "-p", "{port}")


def gcs_server(bucket):
    options = ("--in-memory", "--default-bucket", bucket)
    return _behind_a_proxy(
        "gcp_storage_emulator", "start", "--host", "127.0.0.1", "--port", "{port}", *options
    )


@contextmanager
def _behind_a_proxy(module, *arguments):
    """Run a server's module behind a proxy that can inject faults. `direct_url` goes round it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def forward(method, path, headers, body):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
        hop = ("transfer-encoding", "expect", "connection", "content-length")
        connection.request(
            method, path, body, {k: v for k, v in headers.items() if k.lower() not in hop}
        )
        with connection.getresponse() as response:
            kept = {k: v for k, v in response.getheaders() if k.lower() not in hop[:3]}
            return response.status, kept, response.read()

    command = [sys.executable, "-m", module, *(each.format(port=port) for each in arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as direct:
        try:
            wait_for(lambda: _is_listening(port), module)
            with _serving(forward) as server:
                server.direct_url = f"http://127.0.0.1:{port}"
                yield server
        finally:
            direct.kill()
