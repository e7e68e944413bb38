"""Serve the review page over HTTP, on the loopback interface only."""

import getpass
import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from socketserver import TCPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from ...errors import InputError
from ...fileio.directories import STORE_FILE
from ...geometry import Polygons
from ..api import open_survey
from ..store import open_store, translate_sqlite_errors
from .grid import GridQuery
from .preferences import load_preferences, save_preferences
from .requests import RequestError, parse_box, parse_finite, translate_parse_errors
from .session import ReviewSession
from .table_updater import TableUpdater

logger = logging.getLogger(__name__)

_PAGE_DIRECTORY = Path(__file__).with_name("page")
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_MAX_BODY_BYTES = 4_000_000
_STATUS_BY_ERROR: dict[type, HTTPStatus] = {
    RequestError: HTTPStatus.BAD_REQUEST,
    PermissionError: HTTPStatus.FORBIDDEN,
    FileNotFoundError: HTTPStatus.NOT_FOUND,
}
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}

_Response = tuple[str, bytes]  # content type, body

# By path: the method of the session, and the parser of each of its arguments in the query.
_VIEWS: dict[str, tuple[Callable[..., object], dict[str, Callable[[str], object]]]] = {
    "/overview": (ReviewSession.get_overview, {}),
    "/species": (ReviewSession.get_species_names, {}),
    "/timeline": (ReviewSession.get_timeline, {"deployment": int}),
    "/frame": (ReviewSession.get_frame, {"deployment": int, "row": int}),
    "/frame_at": (ReviewSession.get_frame_at, {"deployment": int, "seconds": parse_finite}),
    "/frame_by_key": (ReviewSession.get_frame_by_key, {"deployment": int, "key": json.loads}),
    "/points": (ReviewSession.get_points, {"deployment": int}),
    "/proposals": (ReviewSession.get_proposals, {"key": json.loads}),
    "/tracks": (ReviewSession.get_tracks, {"query": lambda text: GridQuery(**json.loads(text))}),
}


class ReviewServer(ThreadingHTTPServer):
    request_queue_size = 64  # a grid requests many thumbnails at once

    def __init__(self, session: ReviewSession, port: int) -> None:
        try:
            super().__init__(("127.0.0.1", port), _RequestHandler)
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on port {port} ({error}): change --port") from error
        self.session, self.tables, self.is_closed = (
            session,
            TableUpdater(session.store.directory),
            False,
        )
        self.allowed_hosts = {
            f"{name}:{self.server_address[1]}" for name in ("127.0.0.1", "localhost")
        }
        self.url = f"http://127.0.0.1:{self.server_address[1]}/"

    def server_bind(self) -> None:
        TCPServer.server_bind(self)  # the base class would resolve the host name


@contextmanager
def open_review_server(
    directory: Path, port: int = 0, reviewer: str | None = None
) -> Iterator[ReviewServer]:
    """Open a survey for review. The caller runs the server.

    Args:
        port, reviewer: by default those of the last review, or a free port and the login name.
    """
    if not (directory / STORE_FILE).exists():
        with open_survey(directory):  # migrates an old survey, or raises if there is none
            pass
    preferences = load_preferences(directory)
    with open_store(directory) as store:
        session = ReviewSession(store, reviewer or preferences.get("reviewer") or getpass.getuser())
        try:
            server = ReviewServer(session, port or preferences.get("port", 0))
        except InputError:  # the remembered port may be in use
            server = ReviewServer(session, port)
        save_preferences(directory, port=server.server_address[1], reviewer=session.reviewer)
        if not store.get_property("is_exported"):  # a previous review was killed
            server.tables.schedule_export()
        with server:
            try:
                yield server
            finally:
                with session.lock:  # waits for any change in progress
                    server.is_closed = True
                server.tables.close()
                session.close()


class _RequestHandler(BaseHTTPRequestHandler):
    server: ReviewServer
    timeout = 30

    def do_GET(self) -> None:
        self._dispatch_request(self._handle_get)

    def do_POST(self) -> None:
        self._dispatch_request(self._handle_post)

    def log_message(self, *_: Any) -> None:
        """Suppress the access log, so that the printed URL stays visible."""

    def _dispatch_request(self, route: Callable[[str, dict[str, str]], _Response]) -> None:
        url, status = urlsplit(self.path), HTTPStatus.OK
        try:
            self._reject_cross_origin_request()
            with translate_sqlite_errors(self.server.session.store.directory):
                content_type, body = route(url.path, dict(parse_qsl(url.query)))
        except (InputError, OSError) as error:
            status = _STATUS_BY_ERROR.get(type(error), HTTPStatus.CONFLICT)
            content_type, body = _to_json_response({"error": str(error)})
        except Exception:
            logger.exception("%s %s failed", self.command, url.path)
            status = HTTPStatus.INTERNAL_SERVER_ERROR
            content_type, body = _to_json_response(
                {"error": "internal error: the terminal shows its traceback"}
            )
        # An image's URL includes its file's fingerprint, so the browser may cache it.
        cache_control = "private, max-age=3600" if content_type == "image/jpeg" else "no-store"
        headers = _SECURITY_HEADERS | {"Content-Type": content_type, "Cache-Control": cache_control}
        headers["Content-Length"] = str(len(body))
        with suppress(ConnectionError):  # the browser cancelled the request
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    def _reject_cross_origin_request(self) -> None:
        """Reject requests from other sites, including those that use DNS rebinding."""
        host, site = self.headers["Host"], self.headers.get("Sec-Fetch-Site", "none")
        is_page_load = self.command == "GET" and self.path == "/"
        is_same_origin = self.headers.get("Origin", f"http://{host}") == f"http://{host}"
        is_same_site = site in ("none", "same-origin") or is_page_load
        if not (host in self.server.allowed_hosts and is_same_origin and is_same_site):
            raise PermissionError("only the review page itself may use this server")

    @contextmanager
    def _lock_session(self) -> Iterator[ReviewSession]:
        with (session := self.server.session).lock:
            if self.server.is_closed:
                raise InputError("nothing was saved, because the review has ended")
            session.refresh()
            yield session

    def _handle_get(self, path: str, query: dict[str, str]) -> _Response:
        if path in ("/image", "/thumbnail", "/crop"):
            return "image/jpeg", self._render_image(path, query)
        if path in _VIEWS:
            view, parsers = _VIEWS[path]
            with translate_parse_errors():
                arguments = [parse(query[name]) for name, parse in parsers.items()]
            with self._lock_session() as session:
                return _to_json_response(view(session, *arguments))
        for file_path in _PAGE_DIRECTORY.iterdir():
            if file_path.name == (path[1:] or "index.html") and file_path.suffix in _CONTENT_TYPES:
                return f"{_CONTENT_TYPES[file_path.suffix]}; charset=utf-8", file_path.read_bytes()
        raise FileNotFoundError(f"no such path: {path}")

    def _render_image(self, path: str, query: dict[str, str]) -> bytes:
        with translate_parse_errors():
            file_id, index, animal_id = (
                int(query["file"]),
                float(query["frame"]),
                int(query.get("id", 0)),
            )
            box = parse_box(query["box"].split(",")) if path != "/image" else None
        with self._lock_session() as session:
            file = session.get_file(file_id, index)
            animals = session.create_builder().get_animals(file, index) if animal_id else []
        # Decode outside the lock, so that changes are not blocked.
        if box is None:
            return session.frame_cache.get_jpeg(file, index, "preview" in query)
        if path == "/crop":
            return session.frame_cache.encode_crop(file, index, box)
        outlines = (item.detection.polygons for item in animals if item.detection.id == animal_id)
        return session.frame_cache.get_thumbnail(file, index, box, next(outlines, Polygons()))

    def _handle_post(self, path: str, _: dict[str, str]) -> _Response:
        with translate_parse_errors():
            length = int(self.headers["Content-Length"])
        # A cross-site form cannot send this content type.
        is_json = self.headers.get_content_type() == "application/json"
        if not (is_json and 0 <= length <= _MAX_BODY_BYTES):
            raise PermissionError(f"the body must be JSON of at most {_MAX_BODY_BYTES} bytes")
        with translate_parse_errors():
            request = dict(json.loads(self.rfile.read(length)))
            action, reviewer = str(request.pop("action", "")), str(request.pop("reviewer", ""))
            change_id, token = str(request.pop("change", None) or ""), request.pop("token", None)
        if path == "/export":
            return _to_json_response({"notes": self.server.tables.export_tables()})
        with self._lock_session() as session:
            if token not in (None, session.token):
                raise InputError(
                    "nothing was saved, because this address now has another survey or model"
                )
            if path == "/reviewer":
                session.reviewer = session.resolve_reviewer(reviewer)
                save_preferences(session.store.directory, reviewer=session.reviewer)
                return _to_json_response({"reviewer": session.reviewer})
            if path == "/correct":
                response = session.apply_action(action, reviewer, **request)
            elif path == "/undo":
                response = session.undo_change(change_id, reviewer)
            elif path == "/redo":
                response = session.redo_change(change_id, reviewer)
            else:
                raise FileNotFoundError(f"no such path: {path}")
            self.server.tables.schedule_export()
            return _to_json_response(response)


def _to_json_response(value: object) -> _Response:
    return "application/json", json.dumps(value).encode()
