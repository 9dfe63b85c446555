"""A small read-only HTTP server, on threads of its own so that the node's event loop is left alone."""

import logging
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from ipaddress import ip_address
from socketserver import ThreadingTCPServer
from threading import Thread
from typing import Any, NamedTuple
from urllib.parse import urlsplit

log = logging.getLogger(__name__)

# Past either limit the oldest connection is cut, so that slow clients cannot keep a health check out.
MAX_CONNECTIONS = 32
CONNECTION_SECONDS = 30.0
_POLL_SECONDS = 0.2


class Reply(NamedTuple):
    body: str
    content_type: str = "text/plain; charset=utf-8"
    status: HTTPStatus = HTTPStatus.OK
    # What a browser may load and run for it.
    policy: str = "default-src 'none'"


Routes = Mapping[str, Callable[[], Reply]]


class Server(ThreadingTCPServer):
    """Not `HTTPServer`, which asks DNS for this machine's name as it binds."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int, routes: Routes) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.routes = routes
        self._deadlines: dict[socket.socket, float] = {}
        super().__init__((host, port), _Handler)
        self._host = host
        self._bound = ip_address(self.socket.getsockname()[0])

    @property
    def on_loopback(self) -> bool:
        return self._bound.is_loopback

    @property
    def url(self) -> str:
        host = "localhost" if self._bound.is_unspecified else self._host
        return f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/"

    @contextmanager
    def running(self) -> Iterator[None]:
        with self:
            Thread(target=self.serve_forever, args=(_POLL_SECONDS,), name="dashboard", daemon=True).start()
            try:
                yield
            finally:
                self.shutdown()

    def answers_to(self, host_header: str) -> bool:
        """Any web site can point a name of its own at loopback, and so have a browser read this page."""
        if not self.on_loopback:
            return True
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            return name in ("localhost", self._host.lower()) or ip_address(name).is_loopback
        except ValueError:
            return False

    def process_request(self, request: Any, client_address: Any) -> None:
        self._deadlines[request] = time.monotonic() + CONNECTION_SECONDS
        super().process_request(request, client_address)

    def service_actions(self) -> None:
        """Runs after every accepted connection, and every poll."""
        self._deadlines = {each: at for each, at in self._deadlines.items() if each.fileno() >= 0}
        for connection, deadline in list(self._deadlines.items()):
            if len(self._deadlines) > MAX_CONNECTIONS or deadline < time.monotonic():
                del self._deadlines[connection]
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), ConnectionError):
            log.warning("the dashboard could not answer a request: %r", error)


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        route = self.server.routes.get(self.path.partition("?")[0])
        if not self.server.answers_to(self.headers.get("Host", "localhost")):
            self.send_error(HTTPStatus.FORBIDDEN, "on loopback, ask for localhost or 127.0.0.1")
        elif route is None:
            self.send_error(HTTPStatus.NOT_FOUND, f"there is only {', '.join(self.server.routes)}")
        else:
            self._send(route())

    do_HEAD = do_GET

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        # The base class takes a method that has no `do_` for one that is not written yet.
        if code == HTTPStatus.NOT_IMPLEMENTED:
            code, message = HTTPStatus.METHOD_NOT_ALLOWED, "the dashboard is read-only"
        self._send(Reply(f"{message or HTTPStatus(code).phrase}\n", status=HTTPStatus(code)))

    def log_message(self, format: str, *args: Any) -> None:
        """An open page asks every few seconds, which would drown the node's log."""

    def _send(self, reply: Reply) -> None:
        body = reply.body.encode()
        self.send_response_only(reply.status)
        for name, value in {
            "Date": self.date_time_string(),
            "Allow": "GET, HEAD",
            "Content-Type": reply.content_type,
            "Content-Length": str(len(body)),
            "Content-Security-Policy": f"{reply.policy}; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "X-Content-Type-Options": "nosniff",
            "Cache-Control": "no-store",
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
