"""A file server on loopback that counts what it sends, and misbehaves on request."""

import gzip
import hashlib
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

_STALL_SECONDS = 2


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # many workers connect at once

    def __init__(self, root, fault, authorization, prefix, etags, encode, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.root = root
        self.fault = fault
        self.authorization = authorization
        self.prefix = prefix
        self.etags = etags
        self.encode = encode
        self.ranges = True
        self.headers = {}
        self.heads = Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.gets = Counter()
        self.sent = []


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        """Keep requests out of the tests' output."""

    def do_HEAD(self):
        name = self._requested_file()
        if name is not None:
            self.server.heads[name] += 1
            self._send_headers(self._body(name))

    def do_GET(self):
        server = self.server
        name = self._requested_file()
        if name is None:
            return
        fault = server.fault(name, server.gets[name])
        server.gets[name] += 1
        if isinstance(fault, int):
            self.send_error(fault)
            return
        if isinstance(fault, tuple):
            status, headers = fault
            self._send_status(status, headers | {"Content-Length": "0"})
            return
        if fault == "drop":
            return

        body = fault if isinstance(fault, bytes) else self._body(name)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and server.ranges:  # like many a proxy, it ignores If-Range
            first, size = int(wanted[1]), len(body)
            headers = server.headers | self._etag_of(body)
            body = body[first : int(wanted[2] or size) + 1]
            part = f"bytes {first}-{first + len(body) - 1}/{size}"
            self._send_status(206, headers | {"Content-Length": str(len(body)), "Content-Range": part})
        else:
            self._send_headers(body)
        if fault in ("cut", "stall"):
            body = body[: (len(body) + 1) // 2]
        elif fault == "corrupt":
            body = body[:600] + b"\1\2\3" + body[603:]  # inside a tar's first member, after its 512-byte header
        server.sent.append(len(body))
        with suppress(OSError):  # the client may have hung up
            self.wfile.write(body)
        if fault == "stall":
            time.sleep(_STALL_SECONDS)

    def _requested_file(self):
        """The file's path below the root; or None, once the request has been refused."""
        server = self.server
        if server.authorization and self.headers.get("Authorization") != server.authorization:
            self.send_error(401)
            return None
        name = unquote(self.path.partition("?")[0]).removeprefix(server.prefix)
        if not (server.root / name).is_file():
            self.send_error(404)
            return None
        return name

    def _body(self, name):
        body = (self.server.root / name).read_bytes()
        return gzip.compress(body, mtime=0) if self.server.encode else body

    def _etag_of(self, body):
        return {"ETag": f'"{hashlib.sha256(body).hexdigest()}"'} if self.server.etags else {}

    def _send_headers(self, body):
        headers = self.server.headers | {"Content-Length": str(len(body))} | self._etag_of(body)
        if self.server.encode:
            headers["Content-Encoding"] = "gzip"
        self._send_status(200, headers)

    def _send_status(self, status, headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


@contextmanager
def serving(
    root, fault=lambda name, attempt: None, authorization=None, prefix="/", etags=False, encode=False, handler=Handler
):
    """Serve the files under `root` over HTTP.

    Args:
        root: The folder to serve.
        fault: Called for each GET with the file's name and the number of earlier GETs of it. It returns None for an
            honest answer; an HTTP status, or a tuple of one and its headers; "drop" to close without a word; "cut" to
            send half of the file; "stall" to send half and then fall silent; "corrupt" to change three bytes; or
            bytes, to send those as another version of the file.
        authorization: The `Authorization` header to demand, if any.
        prefix: The start of a URL's path that stands for `root`.
        etags: Whether to send each file's checksum as its ETag.
        encode: Whether to compress every file, as `Content-Encoding: gzip`, whatever the client accepts.
        handler: A subclass of `Handler`, for a server that does more.

    Yields:
        The server. `url` is its address, `gets` and `heads` count the requests for each file, and `sent` lists each
        body's size. What is put in `headers` goes with every honest answer. Set `ranges` to False for
        a server that sends whole files only.
    """
    server = _Server(root, fault, authorization, prefix, etags, encode, handler)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
