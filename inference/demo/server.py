"""Serves a demo page on 127.0.0.1. The page holds the photo and the user's choices, and this side only computes.

POST open?name=NAME   the photo's bytes          gives a token for the photo, after the slow work on it
POST view?token=T     the choices, as JSON       gives the picture and the text to show
POST save?token=T&kind=K   the choices           gives a file
"""

import base64
import io
import json
import os
import secrets
import tempfile
from abc import ABC, abstractmethod
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from string import Template
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from PIL import Image

from ...datasets.images import fitted_size
from ...util.console import say
from ...util.errors import UserError
from ..inputs import as_user_error
from ..sources import source_picture

FIRST_PORT = 7860
MAX_MEGABYTES = 200
PHOTOS_KEPT = 4  # A page whose photo has been dropped from memory sends it again.
PREVIEW_SIDE = 1400


@dataclass(frozen=True)
class Upload[T]:
    name: str  # The user's own.
    picture: Image.Image  # Upright, at full size.
    preview: Image.Image  # What the page shows. Drawing on it is quick, however large the photo is.
    result: T  # Of `Demo.analyse`.

    @property
    def preview_scale(self) -> float:
        return max(self.preview.size) / max(self.picture.size)


class Demo[T](ABC):
    """What one page does. `choices` are what its script keeps in `choices`."""

    title: str
    model: str  # Says which model the page runs.
    controls: str  # HTML: the page's own controls, and their script.

    @abstractmethod
    def analyse(self, path: str) -> T:
        """The slow work, done once for each photo."""

    @abstractmethod
    def view(self, upload: Upload[T], choices: dict[str, Any]) -> tuple[Image.Image, str, list[str]]:
        """The picture to show, a summary, and a line for each object."""

    @abstractmethod
    def save(self, upload: Upload[T], choices: dict[str, Any], kind: str) -> bytes:
        """The file of the button whose `data-kind` is this."""


def encoded(picture: Image.Image, image_format: str = "JPEG") -> bytes:
    picture.save(file := io.BytesIO(), image_format, quality=90)
    return file.getvalue()


class Server(ThreadingHTTPServer):
    allow_reuse_address = os.name != "nt"  # On Windows it would let two servers share a port.

    def __init__(self, demo: Demo[Any], port: int) -> None:
        self.demo = demo
        self.uploads: OrderedDict[str, Upload[Any]] = OrderedDict()
        self.worker = ThreadPoolExecutor(1)  # The model and the uploads belong to this one thread.
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}"

    def page(self) -> str:
        html, style, script = (
            Path(__file__).with_name(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
        )
        text = {"title": escape(self.demo.title), "model": escape(self.demo.model), "megabytes": MAX_MEGABYTES}
        return Template(html).substitute(text, style=style, script=script, controls=self.demo.controls)

    def answer(self, action: str, query: dict[str, str], body: bytes) -> tuple[HTTPStatus, bytes]:
        if action == "/open":
            return HTTPStatus.OK, self._open(query["name"], body).encode()
        if query["token"] not in self.uploads:
            return HTTPStatus.GONE, b"The photo is no longer in memory. Choose it again."
        self.uploads.move_to_end(query["token"])
        upload, choices = self.uploads[query["token"]], json.loads(body)
        if action == "/save":
            return HTTPStatus.OK, self.demo.save(upload, choices, query["kind"])
        picture, summary, lines = self.demo.view(upload, choices)
        source = "data:image/jpeg;base64," + base64.b64encode(encoded(picture)).decode()
        return HTTPStatus.OK, json.dumps({"picture": source, "summary": summary, "lines": lines}).encode()

    def _open(self, name: str, contents: bytes) -> str:
        if not contents:
            raise UserError(f"{name} is empty.")
        with tempfile.TemporaryDirectory() as folder:
            # Through a file, so that the result is that of the commands. Its suffix tells HEIC from damage.
            path = os.path.join(folder, "upload" + "".join(c for c in Path(name).suffix[:9] if c.isalnum() or c == "."))
            Path(path).write_bytes(contents)
            try:
                picture, result = source_picture(path), self.demo.analyse(path)
            except Exception as error:
                raise UserError(str(as_user_error(path, error)).replace(path, name)) from None
        size = fitted_size((picture.height, picture.width), PREVIEW_SIDE, PREVIEW_SIDE)
        token = secrets.token_urlsafe()
        self.uploads[token] = Upload(name, picture, picture.resize(size[::-1], reducing_gap=2), result)
        if len(self.uploads) > PHOTOS_KEPT:
            self.uploads.popitem(last=False)
        return token


class _Handler(BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        if not self._is_local():
            self._send(HTTPStatus.FORBIDDEN, f"Open {self.server.url}".encode())
        elif urlsplit(self.path).path != "/":
            self._send(HTTPStatus.NOT_FOUND, b"")
        else:
            self._send(HTTPStatus.OK, self.server.page().encode(errors="replace"), "text/html")

    def do_POST(self) -> None:
        # A browser lets no other site's page set this header.
        if not (self._is_local() and self.headers["X-Requested-With"] == "wbdetr"):
            return self._send(HTTPStatus.FORBIDDEN, b"Only the demo's own page may ask this.")
        url, length = urlsplit(self.path), self.headers.get("Content-Length", "")
        if not (length.isdecimal() and int(length) <= MAX_MEGABYTES * 1e6):
            return self._send(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"The limit is {MAX_MEGABYTES} MB.".encode())
        request = url.path, dict(parse_qsl(url.query)), self.rfile.read(int(length))
        try:
            self._send(*self.server.worker.submit(self.server.answer, *request).result())
        except UserError as error:
            self._send(HTTPStatus.BAD_REQUEST, str(error).encode(errors="replace"))

    def _is_local(self) -> bool:
        """Refuses another site's name that has been pointed at this machine. Any port will do, for `ssh -L`."""
        return self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")

    def _send(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        with suppress(ConnectionError):  # The page was closed meanwhile.
            self.wfile.write(body)

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """A line for each move of the slider would fill the terminal."""


def serve(demo: Demo[Any], port: int | None) -> None:
    """Blocks until Ctrl-C. With no `port`, it takes the first free one."""
    for candidate in [port] if port else range(FIRST_PORT, FIRST_PORT + 100):
        try:
            server = Server(demo, candidate)
        except OSError as error:
            reason = error.strerror
            continue
        with server:
            say(f"Open {server.url} in a browser on this machine. Ctrl-C stops the demo.")
            return server.serve_forever()
    raise UserError(f"Cannot use port {port or FIRST_PORT}: {reason}. Choose another with --port.")
