"""A stand-in for the Hugging Face hub, on loopback."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import huggingface_hub.constants

from support.servers import Handler, serving

_PAGE = 3  # entries of a listing
_SMALL_FILES = (".json", ".md", ".txt")  # the hub keeps these in git itself, and knows them by their SHA-1


def _entry_of(path, root):
    entry = {"type": "directory", "path": str(path.relative_to(root)), "size": 0, "oid": "0" * 40}
    if path.is_file():
        data = path.read_bytes()
        entry |= {"type": "file", "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        if path.suffix not in _SMALL_FILES:
            entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry


class _HubHandler(Handler):
    """Lists a repository page by page, and redirects a request for a file to a store with another host name."""

    def do_HEAD(self):
        self._route(super().do_HEAD)

    def do_GET(self):
        self._route(super().do_GET)

    def _route(self, answer_as_store):
        url = urlsplit(self.path)
        if url.path.startswith("/store/"):
            answer_as_store()
        elif self.server.token and self.headers.get("Authorization") != f"Bearer {self.server.token}":
            self.send_error(401)
        elif "/tree/" in url.path:
            self._list(url)
        elif "/resolve/" in url.path:
            self._redirect(url)
        else:
            self.send_error(404)

    def _redirect(self, url):
        self.server.resolved.append(self.path)
        revision, _, name = url.path.partition("/resolve/")[2].partition("/")
        path = self.server.root / unquote(name)
        if unquote(revision) != self.server.revision or not path.is_file():
            self.send_error(404)
            return
        entry = _entry_of(path, self.server.root)
        headers = {
            "Location": f"http://localhost:{self.server.server_port}/store/{name}?signature=1",
            "X-Linked-ETag": f'"{entry.get("lfs", entry)["oid"]}"',
            "X-Linked-Size": str(entry["size"]),
            "X-Repo-Commit": self.server.revision,
            "Content-Length": "0",
        }
        self._send_status(302, headers)

    def _list(self, url):
        revision, _, folder = map(unquote, url.path.partition("/tree/")[2].partition("/"))
        root = self.server.root
        if revision != self.server.revision or not (root / folder).is_dir():
            self.send_error(404)
            return
        query = parse_qs(url.query)
        recursive = query.get("recursive", ["false"])[0].lower()
        paths = sorted((root / folder).glob("**/*" if recursive == "true" else "*"))
        start = int(query.get("cursor", ["0"])[0])
        body = json.dumps([_entry_of(path, root) for path in paths[start : start + _PAGE]]).encode()
        headers = {"Content-Length": str(len(body))}
        if start + _PAGE < len(paths):
            headers["Link"] = f'<{self.server.url}{url.path}?recursive={recursive}&cursor={start + _PAGE}>; rel="next"'
        self._send_status(200, headers)
        self.wfile.write(body)


@contextmanager
def hub(root, monkeypatch, revision="main", token=None, **options):
    """Serve `root` as any repository of the hub, for this process and those that it starts.

    With `token`, the repository is gated. The server's `resolved` lists the requests that count against the hub's rate
    limit. The `options`, of `serving`, are those of the store.
    """
    with serving(root, prefix="/store/", handler=_HubHandler, **options) as server:
        server.revision = revision
        server.token = token
        server.resolved = []
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
