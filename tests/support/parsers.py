"""Each parser of users' files as a function of bytes, with a few valid inputs to start from.

A parser may refuse with a UserError. Anything else that it raises is a fault.
"""

import io
import json
import os
import struct
import tarfile
import zlib
from contextlib import suppress
from pathlib import Path

from dtrain import Config
from dtrain.data.sources.beton import Beton
from dtrain.data.sources.manifest import open_manifest
from dtrain.data.sources.shards import index, tar
from dtrain.errors import UserError

CONFIGS = [Config(), Config(max_bad_samples=9), Config(image_field="2", label_field="1"), Config(task="regression")]


def parse_tar(data):
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in blocks:  # a checksum that is right lets a mutation reach the rest of the parser
        if block[257:262] == b"ustar":
            block[148:156] = b"%06o\0 " % (sum(block[:148]) + 256 + sum(block[156:]))
    Path("input").write_bytes(b"".join(blocks))
    with open("input", "rb") as file:
        for fields in (tar.Fields(), tar.Fields(("png",), "json.a", classes={"cat": 1})):
            with suppress(UserError):
                table = tar.scan(file.fileno(), "input", fields)
                assert len(table.keys) == len(table.labels) and (table.spans.sum(2) <= len(data)).all()


def parse_index(data):
    for location in ("d/index.json", "pipe:cat d/index.json", "d/list.txt"):
        with suppress(UserError):
            shards = [shard for split in index.parse(data, location).splits.values() for shard in split]
            assert all(shard.location.startswith("pipe:") == location.startswith("pipe:") for shard in shards)


def parse_manifest(data):
    Path("input").write_bytes(data)
    with suppress(UserError):
        for source in open_manifest(Path("input"), CONFIGS[zlib.crc32(data) % 4]).values():
            assert source.fingerprint and source.key(len(source) - 1)


def parse_beton(data):
    Path("input").write_bytes(data)
    with suppress(UserError):
        source = Beton(Path("input"))
        for number in range(min(4, len(source))):
            source.read(number)


def _tar(format):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=format) as archive:
        for name, data in (
            ("./" + "a" * 110 + ".png", b"x"),
            ("a" * 110 + ".cls", b"1"),
            ("b.json", b'{"label": 2, "a": "cat"}'),
        ):
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        link = tarfile.TarInfo("b.png")
        link.type, link.linkname = tarfile.LNKTYPE, "a" * 110 + ".png"
        archive.addfile(link)
    return file.getvalue().rstrip(b"\0") + bytes(1500)


def _beton():
    fields = struct.pack("<B16s1024x", 2, b"image") + struct.pack("<B16s1024x", 1, b"label")
    pixels_at = 24 + len(fields) + 24
    record = struct.pack("<BHHQ3xq", 1, 2, 2, pixels_at, 7)
    return (
        struct.pack("<HHIQQ", 2, 2, 4096, 1, pixels_at + 12)
        + fields
        + record
        + bytes(12)
        + struct.pack("<3Q", 0, pixels_at, 12)
    )


_SHARD = {"name": "a.tar", "count": 2, "size": 10240, "sha256": "0" * 64}
_INDEXES = [
    {
        "kind": "dtrain-shards",
        "format": 1,
        "classes": ["a"],
        "settings": {"mean": [0.5]},
        "splits": {"train": {"table": "t", "shards": [_SHARD]}},
    },
    {"splits": {"validation": {"filenames": "s-{0..2}.tar", "shard_lengths": [1, 2, 3]}}},
    {"base": "b", "shardlist": [{"url": "a.tar", "nsamples": 1, "filesize": 2}]},
    {"a.tar": 3},
]
_MANIFESTS = [
    'Title\npath,label,split\na.jpg,cat,train\n"i\\b.png",dog,valid\n',
    "a.jpg 1\ni/b.png 2\n",
    "face;body;age\na.jpg;i/b.png;1.5\n",
    '{"file": "a.jpg", "class": 1}\n{"file": ["a.jpg", "i/b.png"], "class": 2}',
    '{"train": {"a.jpg": "x"}, "test": [["i/b.png", "x"]]}',
]
PARSERS = {
    "tar": (parse_tar, [_tar(tarfile.GNU_FORMAT), _tar(tarfile.PAX_FORMAT)]),
    "index": (parse_index, [json.dumps(one).encode() for one in _INDEXES] + [b"a-{0..3}.tar\n{b,c}.tar\n"]),
    "manifest": (parse_manifest, [text.encode(encoding) for text in _MANIFESTS for encoding in ("utf-8", "utf-16")]),
    "beton": (parse_beton, [_beton()]),
}


def furnish():
    """Put the files that the manifests name in the working directory."""
    os.makedirs("i", exist_ok=True)
    for name in ("a.jpg", "i/b.png"):
        Path(name).touch()
