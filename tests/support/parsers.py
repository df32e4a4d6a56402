"""Each parser of users' files as a function of bytes, for fuzzing.

PARSERS maps a format's name to its function, and to a few valid inputs for a fuzzer to mutate. A parser may refuse
its input with a UserError. Anything else that it raises is a fault.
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
from dtrain.data.index import beton
from dtrain.data.index.class_list import read_class_list
from dtrain.data.index.formats import Request
from dtrain.data.index.manifest import open_manifest
from dtrain.data.index.shards import index_file, tar
from dtrain.data.store.byte_cache import Opened
from dtrain.data.store.reader import TableSource
from dtrain.data.store.shard import Shard
from dtrain.distributed.world import World
from dtrain.errors import UserError
from support import jpeg_crops

CONFIGS = [
    Config(),
    Config(max_bad_samples=9),
    Config(image_field="2", label_field="1"),
    Config(label_form="numbers"),
    Config(label_form="tags"),
]


def _with_right_checksums(archive):
    """A tar's bytes with each header's checksum corrected, so that a mutation reaches the rest of the parser."""
    blocks = [bytearray(archive[start : start + 512]) for start in range(0, len(archive), 512)]
    checksum, magic = slice(148, 156), slice(257, 262)
    for block in blocks:
        if block[magic] == b"ustar":
            block[checksum] = b" " * 8  # the field itself is summed as spaces
            block[checksum] = b"%06o\0 " % sum(block)
    return b"".join(blocks)


def index_tar(data, fields):
    """The table of a shard with these bytes."""
    Path("input").write_bytes(data)
    with open("input", "rb") as file:
        return tar.index_shard(Shard("input"), Opened(file.fileno(), len(data)), fields)


def open_beton(data):
    """An FFCV file with these bytes, as a source."""
    Path("input").write_bytes(data)
    (table,) = beton.index(Request("input", "--data", CONFIGS[0], World(), labelled=True)).values()
    return TableSource(table)


def parse_tar(data):
    """Scan a shard, with guessed fields and with named ones. No sample may reach past the end of the file."""
    for fields in (tar.Fields(), tar.Fields(("png",), ("json.a",), classes={"cat": 1})):
        with suppress(UserError):
            table = index_tar(_with_right_checksums(data), fields)
            assert len(table.keys[0]) == len(table.labels)
            assert (table.places["offset"] + table.places["size"] <= len(data)).all()


def parse_index(data):
    """Read an index of shards. Its shards are commands only if the user named the index itself by a command."""
    for location in ("d/index.json", "pipe:cat d/index.json", "d/list.txt"):
        with suppress(UserError):
            shards = [shard for split in index_file.parse(data, location).splits.values() for shard in split]
            assert all(shard.location.startswith("pipe:") == location.startswith("pipe:") for shard in shards)


def parse_manifest(data):
    """Open a manifest under one of CONFIGS. The bytes choose which, so that a failure can be repeated."""
    config = CONFIGS[zlib.crc32(data) % len(CONFIGS)]
    Path("input").write_bytes(data)
    with suppress(UserError):
        for source in map(TableSource, open_manifest(Path("input"), config).values()):
            assert source.fingerprint
            assert source.key(len(source) - 1)


def parse_class_list(data):
    """Read a class list. Each class has a name of its own."""
    Path("input").write_bytes(data)
    with suppress(UserError):
        names = read_class_list("input").names
        assert len(set(names)) == len(names) > 0


def parse_beton(data):
    """Open an FFCV file, and read its first few samples."""
    with suppress(UserError):
        source = open_beton(data)
        for number in range(min(4, len(source))):
            source.read(number)


def _tar(format):
    """A shard with names too long for a plain header, a JSON label and a hard link."""
    long_name = "a" * 110
    members = {f"./{long_name}.png": b"x", f"{long_name}.cls": b"1", "b.json": b'{"label": 2, "a": "cat"}'}
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
        link = tarfile.TarInfo("b.png")
        link.type = tarfile.LNKTYPE
        link.linkname = f"{long_name}.png"
        archive.addfile(link)
    # Most of tar's 10 kB of padding goes, or most mutations would fall in it.
    return file.getvalue().rstrip(b"\0") + bytes(1500)


def _beton():
    """An FFCV file of one sample: a raw 2x2 image with the label 7."""
    header_size, record_size = 24, 24
    pixels = bytes(2 * 2 * 3)
    fields = struct.pack("<B16s1024x", 2, b"image") + struct.pack("<B16s1024x", 1, b"label")  # type, name
    pixels_at = header_size + len(fields) + record_size
    allocations_at = pixels_at + len(pixels)
    header = struct.pack("<HHIQQ", 2, 2, 4096, 1, allocations_at)  # version, fields, page size, samples, offset
    record = struct.pack("<BHHQ3xq", 1, 2, 2, pixels_at, 7)  # raw, width, height, offset, label
    allocations = struct.pack("<3Q", 0, pixels_at, len(pixels))  # sample, offset, size
    return header + fields + record + pixels + allocations


_SHARD = {"name": "a.tar", "count": 2, "size": 10240, "sha256": "0" * 64}
# dtrain's own index, timm's _info.json, a wids index and a sizes.json.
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
    "path,is_valid,haze,road\na.jpg,0,1,0\ni/b.png,1,0,1\n",
    '{"path": ["a.jpg", "i/b.png"], "labels": [[1, 0], [0, 1]]}',
    "a.jpg 1\ni/b.png 2\n",
    "face;body;age\na.jpg;i/b.png;1.5\n",
    '{"file": "a.jpg", "class": 1}\n{"file": ["a.jpg", "i/b.png"], "class": 2}',
    '{"train": {"a.jpg": "x"}, "test": [["i/b.png", "x"]]}',
]
_CLASS_LISTS = [b"cat\ndog\n", b"id,name\n1,cat\n2,dog\n", b'{"0": ["n01", "cat"], "1": "dog"}']
_LIST_OF_SHARDS = b"a-{0..3}.tar\n{b,c}.tar\n"

PARSERS = {
    "tar": (parse_tar, [_tar(tarfile.GNU_FORMAT), _tar(tarfile.PAX_FORMAT)]),
    "index": (parse_index, [*(json.dumps(table).encode() for table in _INDEXES), _LIST_OF_SHARDS]),
    "manifest": (parse_manifest, [text.encode(encoding) for text in _MANIFESTS for encoding in ("utf-8", "utf-16")]),
    "classes": (parse_class_list, _CLASS_LISTS),
    "jpeg": (jpeg_crops.decode_crops, jpeg_crops.SEEDS),
    "beton": (parse_beton, [_beton()]),
}


def furnish():
    """Put the files that the manifests name in the working directory."""
    os.makedirs("i", exist_ok=True)
    for name in ("a.jpg", "i/b.png"):
        Path(name).touch()
