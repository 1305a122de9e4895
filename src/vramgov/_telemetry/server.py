"""Serves a run's page and metrics to this machine alone."""

import json
import os
import re
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

from .._core import Error, InvalidInput
from . import page
from .metrics import RunCollector

# A page elsewhere can point a name of its own at 127.0.0.1. Any port will do, for a tunnel.
_OUR_NAMES = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


class Server(ThreadingHTTPServer):
    def __init__(self, run_dir: str | os.PathLike[str], port: int) -> None:
        self.run_dir = run_dir
        self.registry = CollectorRegistry(auto_describe=False)
        self.registry.register(RunCollector(run_dir))
        self.reading = Lock()  # one whole journal in memory at a time
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except (OSError, OverflowError) as error:
            cause = getattr(error, "strerror", "it must be from 0 to 65535")
            raise InvalidInput(
                f"Cannot serve on port {port}: {cause}. Choose another with --port."
            ) from None
        self.url = f"http://127.0.0.1:{self.server_port}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def do_GET(self) -> None:
        try:
            if not _OUR_NAMES.fullmatch(self.headers.get("Host", "localhost").strip()):
                self.send_error(HTTPStatus.FORBIDDEN, explain="Call this server localhost")
            elif answer := self._answer(self.path.partition("?")[0]):
                self._send(*answer)
            else:
                self.send_error(HTTPStatus.NOT_FOUND)
        except Error as error:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))

    def _answer(self, path: str) -> tuple[str, bytes] | None:
        if path == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            return kind, encode(self.server.registry)
        if path not in ("/", "/data.json"):
            return None
        with self.server.reading:
            data = page.gather(self.server.run_dir)
        if path == "/":
            return "text/html; charset=utf-8", page.render(data, live=True).encode()
        return "application/json", json.dumps(data, separators=(",", ":")).encode()

    def _send(self, kind: str, body: bytes) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        with suppress(ConnectionError):  # the page was closed
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass
