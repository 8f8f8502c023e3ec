"""`trainbus serve`: the report's page for every run under a folder, on loopback."""

import contextlib
import errno
import math
import secrets
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl

from trainbus._common.checks import require_number
from trainbus._common.files import RECORD, short_name_of_run
from trainbus._common.text import printable, to_json
from trainbus.sinks.live.following import Runs
from trainbus.sinks.reports.differences import differences
from trainbus.sinks.reports.html_report import MOST_POINTS, page
from trainbus.sinks.reports.page_data import curve_of, details_of
from trainbus.sinks.reports.samples import file_of, only_sample, read_item
from trainbus.sinks.support.console import say

ADDRESS = "127.0.0.1"
HOSTS = (ADDRESS, "localhost", "[::1]")
"""Under any other name, the request comes from a web page that has pointed its own name here."""
NO_KEY = b"Open the whole address that `trainbus serve` printed. Each start has a new key."
MOST_SMOOTHING = 0.99
Answer = tuple[str, bytes]


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder: Path, port: int) -> None:
        super().__init__((ADDRESS, port), Request)
        self.folder, self.runs = folder, Runs(folder)
        self.key = secrets.token_hex(16)
        """Each request has it in its address. A cookie would go to all ports of this machine."""

    def answer(self, path: str, query: dict[str, str]) -> Answer | None:
        runs = self.runs.summaries()
        if path == "/":
            lone = (self.folder / RECORD).exists()
            return "text/html; charset=utf-8", page(short_name_of_run(self.folder), {"lone": lone})
        if path == "/runs":
            return _json(self.runs.news(int(query.get("since", 0))))
        if path == "/curves":
            most = min(max(int(query["points"]), 2), MOST_POINTS)
            smoothing = min(float(query.get("smoothing", 0)), MOST_SMOOTHING)
            curves = []
            for wanted in query["runs"].split(","):
                number, *span = map(int, wanted.split(":"))
                run, (first, last) = runs.get(number), span or (-math.inf, math.inf)
                curves.append(run and curve_of(run, query["metric"], most, first, last, smoothing))
            return _json(curves)
        if path == "/details":
            return _json(details_of(runs[int(query["run"])]))
        if path == "/differences":
            one, other = runs[int(query["run"])], runs[int(query["other"])]
            return _json(differences((one.folder, other.folder), (one.record, other.record))[0])
        if path == "/media" and (file := file_of(runs[int(query["run"])].folder, query["file"])):
            if file.suffix == ".png":
                return "image/png", file.read_bytes()
            item = read_item(file)
            return _json(only_sample(item, query["sample"]) if "sample" in query else item)
        return None


def _json(value: object) -> Answer:
    return "application/json", to_json(value, compact=True)


class Request(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        host, _, port = self.headers.get("Host", "").lower().rpartition(":")
        if (host if port.isdigit() else self.headers.get("Host")) not in HOSTS:
            return self._send(HTTPStatus.FORBIDDEN, "text/plain", b"Ask for this as localhost.")
        path, _, fields = self.path.partition("?")
        query, found = dict(parse_qsl(fields)), None
        if not secrets.compare_digest(query.get("key", "").encode(), self.server.key.encode()):
            return self._send(HTTPStatus.FORBIDDEN, "text/plain", NO_KEY)
        with contextlib.suppress(OSError, ValueError, LookupError, ArithmeticError):
            found = self.server.answer(path, query)
        if found is None:
            return self._send(HTTPStatus.NOT_FOUND, "text/plain", b"There is no such page or file.")
        self._send(HTTPStatus.OK, *found)

    def _send(self, status: HTTPStatus, kind: str, body: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # The reader has gone on to another page.
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.send_header("Cross-Origin-Resource-Policy", "same-origin")
            self.send_header("Referrer-Policy", "no-referrer")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def serve(folder: Path, port: int) -> None:
    """Returns on Ctrl-C."""
    require_number("--port", port, 0, 65535, whole=True)
    if not folder.is_dir():
        why = "is a file" if folder.exists() else "does not exist"
        raise NotADirectoryError(f"{folder} {why}. Name a run's folder, or one that holds runs.")
    try:
        server = Server(folder, port)
    except OSError as error:
        why = "is taken" if error.errno == errno.EADDRINUSE else f"is refused ({error.strerror})"
        raise OSError(f"Port {port} {why}. Choose another with --port, or 0 for any.") from None
    threading.Thread(target=server.runs.follow, daemon=True).start()
    with server, contextlib.suppress(KeyboardInterrupt):
        url = f"http://{ADDRESS}:{server.server_port}/?key={server.key}"
        say(f"The runs in {printable(folder)} are at {url} until Ctrl-C.")
        server.serve_forever()
