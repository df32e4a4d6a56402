"""Datasets as the Hugging Face hub keeps them, written by the `datasets` library, and a stand-in for the hub."""

import hashlib
import json
from contextlib import contextmanager
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow.parquet as pq

from support.servers import Handler, serving

_PAGE = 8  # entries of a listing


def write_split(folder, split, files, labels, names, sizes, layout="new", **columns):
    """Write folder/SPLIT-00000-of-0000N.parquet and so on, with `sizes` rows each.

    Args:
        files: Each sample's file name and bytes.
        labels: Each sample's class number.
        names: The classes' names.
        layout: "new" is what `datasets` writes today. "old" is what it once wrote: small row groups, everything
            compressed and in dictionaries, and a hash at the end of each file's name.
        columns: Further columns.
    """
    import datasets

    datasets.disable_progress_bars()
    images = [{"path": name, "bytes": data} for name, data in files]
    dataset = datasets.Dataset.from_dict({"image": images, "label": labels, **columns})
    dataset = dataset.cast_column("image", datasets.Image()).cast_column("label", datasets.ClassLabel(names=names))
    folder.mkdir(parents=True, exist_ok=True)
    start = 0
    for number, size in enumerate(sizes):
        ending = "-0a1b2c3d4e5f6a7b" if layout == "old" else ""
        path = folder / f"{split}-{number:05}-of-{len(sizes):05}{ending}.parquet"
        dataset.select(range(start, start + size)).to_parquet(path)
        if layout == "old":
            pq.write_table(pq.read_table(path), path, row_group_size=7, compression="snappy")
        start += size
    assert start == len(files)


def write_from_folder(images, folder, split, sizes, layout="new"):
    """`write_split`, with the samples of an image folder in that folder's order."""
    names = sorted(path.name for path in images.iterdir() if path.is_dir())
    paths = [path for name in names for path in sorted((images / name).iterdir())]
    files = [(str(path.relative_to(images)), path.read_bytes()) for path in paths]
    write_split(folder, split, files, [names.index(path.parent.name) for path in paths], names, sizes, layout)


def _sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


class _HubHandler(Handler):
    """Lists a repository page by page, and redirects a request for a file to another path, as the hub does."""

    def do_GET(self):
        url = urlsplit(self.path)
        if url.path.startswith("/api/"):
            self._list(url)
        elif "/resolve/" in url.path:
            self.server.resolved.append(self.path)
            name = url.path.partition("/resolve/")[2].partition("/")[2]
            self._redirect(name)
        else:
            super().do_GET()

    def do_HEAD(self):
        if "/resolve/" in self.path:
            self.do_GET()
        else:
            super().do_HEAD()

    def _redirect(self, name):
        path = self.server.root / unquote(name)
        if not path.is_file():
            self.send_error(404)
            return
        headers = {"X-Linked-ETag": f'"{_sha256(path)}"', "X-Linked-Size": str(path.stat().st_size)}
        store = self.server.url.replace("127.0.0.1", "localhost")  # the hub's files are on another host
        self._send_status(302, headers | {"Location": f"{store}/store/{name}?signature=1", "Content-Length": "0"})

    def _list(self, url):
        revision, _, folder = unquote(url.path.partition("/tree/")[2]).partition("/")
        root = self.server.root
        if revision != self.server.revision or not (root / folder).is_dir():
            self.send_error(404)
            return
        entries = []
        for path in sorted((root / folder).rglob("*")):
            entry = {"type": "directory", "path": str(path.relative_to(root)), "size": 0, "oid": "0" * 40}
            if path.is_file():
                size = path.stat().st_size
                entry |= {"type": "file", "size": size, "lfs": {"oid": _sha256(path), "size": size, "pointerSize": 130}}
            entries.append(entry)
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        body = json.dumps(entries[start : start + _PAGE]).encode()
        headers = {"Content-Length": str(len(body))}
        if start + _PAGE < len(entries):
            headers["Link"] = f'<{self.server.url}{url.path}?recursive=true&cursor={start + _PAGE}>; rel="next"'
        self._send_status(200, headers)
        self.wfile.write(body)


@contextmanager
def hub(root, monkeypatch, revision="main", **options):
    """Serve `root` as any repository of the hub, for this process and those that it starts. See `serving`."""
    import huggingface_hub.constants

    with serving(root, prefix="/store/", handler=_HubHandler, **options) as server:
        server.revision = revision
        server.resolved = []
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
