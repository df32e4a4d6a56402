"""A file server on loopback that counts what it sends, and misbehaves on request."""

import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        name = unquote(self.path.partition("?")[0]).removeprefix(server.prefix)
        path, getting = server.root / name, self.command == "GET"
        if server.authorization and self.headers.get("Authorization") != server.authorization:
            return self.send_error(401)
        if not path.is_file():
            return self.send_error(404)
        fault = server.fault(name, server.gets[name]) if getting else None
        server.gets[name] += getting
        if isinstance(fault, int):
            return self.send_error(fault)
        if fault == "drop":
            return None
        data = path.read_bytes()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        if getting:
            data = data[: len(data) // 2] if fault in ("cut", "stall") else data
            data = data[:600] + b"\1\2\3" + data[603:] if fault == "corrupt" else data
            server.sent.append(len(data))
            with suppress(OSError):
                self.wfile.write(data)
            time.sleep(2 * (fault == "stall"))


@contextmanager
def serving(root, fault=lambda name, attempt: None, authorization=None, prefix="/"):
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler, bind_and_activate=False)
    server.request_queue_size = 128
    server.server_bind()
    server.server_activate()
    server.root, server.fault, server.authorization, server.prefix = root, fault, authorization, prefix
    server.gets, server.sent, server.url = Counter(), [], f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
