"""The page's server. It listens on loopback, only reads, and serves one store and its own files."""

import re
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pkgutil import get_data
from socketserver import ThreadingTCPServer
from urllib.parse import parse_qsl

from mmreplay.errors import ArgumentError, Error, NotHeldError
from mmreplay.viewer import strict_json
from mmreplay.viewer.reports import Answer, Query, Reports

_STATIC = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "player", "draw")},
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
# Any port, because a tunnel may change it. Another name means that DNS was pointed here.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)


class Server(ThreadingTCPServer):
    """Not an HTTPServer, which asks DNS for its own name and may wait seconds when offline."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 32  # a browser opens six connections at once

    def __init__(self, reports: Reports, port: int) -> None:
        self.reports = reports
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):  # the page has moved on
            super().handle()

    def do_GET(self) -> None:
        route, _, query = self.path.partition("?")
        reports = self.server.reports
        questions = {
            "/api/summary": reports.summary,
            "/api/episodes": reports.episodes,
            "/api/episode": reports.episode,
            "/api/step": reports.step,
        }
        if not _OWN_HOST.fullmatch(self.headers.get("Host", "")):
            self._send_json(HTTPStatus.FORBIDDEN, {"error": "the Host header is not this machine"})
        elif route in _STATIC:
            name, kind = _STATIC[route]
            self._send(HTTPStatus.OK, kind, get_data(__package__, f"static/{name}") or b"")
        elif route in questions:
            self._send_json(*_answer(reports, questions[route], dict(parse_qsl(query))))
        else:
            self._send_json(HTTPStatus.NOT_FOUND, {"error": "there is no such page"})

    def _send_json(self, status: HTTPStatus, answer: Answer) -> None:
        self._send(status, "application/json", strict_json.dumps(answer).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        self.send_response(status)
        own = {"Content-Type": f"{kind}; charset=utf-8", "Content-Length": str(len(body))}
        for name, value in (_HEADERS | own).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Requests are not logged."""


def _answer(
    reports: Reports, question: Callable[[Query], Answer], query: Query
) -> tuple[HTTPStatus, Answer]:
    try:
        with reports.lock:
            return HTTPStatus.OK, question(query)
    except NotHeldError as error:
        return HTTPStatus.GONE, {"error": str(error)}
    except ArgumentError as error:
        return HTTPStatus.BAD_REQUEST, {"error": str(error)}
    except Error as error:
        return HTTPStatus.INTERNAL_SERVER_ERROR, {"error": str(error)}
    except Exception as error:  # otherwise the page would say that the server has stopped
        return HTTPStatus.INTERNAL_SERVER_ERROR, {"error": f"{type(error).__name__}: {error}"}
