"""Servers that are busy, silent or out of date, or that compress what they send."""

import bz2
import gzip
import hashlib
import io
import json
import os
import random
import signal
import socket
import threading
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from support.disks import cached_files
from support.hub_server import hub
from support.images import numbered, write_shards, write_tar
from support.servers import serving

from dtrain import Config
from dtrain.cli.main import run
from dtrain.data.index.formats import open_source
from dtrain.data.store import transfer
from dtrain.data.store.byte_cache import ByteCache
from dtrain.data.store.download import download
from dtrain.data.store.transfer import retries
from dtrain.data.store.transfer.web import requested_wait
from dtrain.distributed.world import World
from dtrain.errors import StorageOutage, UserError
from dtrain.runtime.logs import configure_logging, last_progress
from dtrain.runtime.signals import catch_signals

MONDAY, TUESDAY = "Mon, 19 Oct 2015 07:30:00 GMT", "Tue, 20 Oct 2015 07:30:00 GMT"


def opened(data, **settings):
    (source,) = open_source(str(data), "--data", Config(**settings), World()).values()
    return source


@pytest.fixture
def clock(monkeypatch):
    """Waits between attempts take no time. `clock.now` is the seconds that they would have taken."""
    clock = SimpleNamespace(now=0.0)

    def sleep(seconds):
        if threading.current_thread() is threading.main_thread():  # an earlier test may have left a download behind
            clock.now += seconds

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(retries, "_announced_until", 0.0)
    return clock


def fetched(location, **expected):
    """What a download puts into an empty cache."""
    cache = ByteCache(None, None)
    descriptor, size, _ = cache.open("entry", lambda writer: download(location, writer, 30, **expected))
    cache.remove("entry")
    with open(descriptor, "rb") as file:
        return file.read(size)


def busy_server(status, headers, times=1):
    def fault(name, attempt):
        return (status, headers) if attempt < times else None

    return serving(write_shards(Path("d"), [4]), fault)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "120"}, 120),
        ({"Retry-After": "Wed, 21 Oct 2015 07:30:00 GMT"}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"day";r=40;t=9000, "minute";r=0;t=7'}, 7),
        ({"RateLimit": '"resolvers";r=12;t=55'}, None),
        ({"Retry-After": "3", "RateLimit": '"resolvers";r=0;t=55'}, 3),
        ({"Retry-After": "nan"}, None),
        ({}, None),
    ],
)
def test_the_wait_is_read_from_the_headers(headers, seconds):
    assert requested_wait(headers) == seconds


@given(st.dictionaries(st.sampled_from(["Retry-After", "RateLimit"]), st.text(' ,:;="rt019OctGM-')))
def test_no_header_gives_an_error_or_a_negative_wait(headers):
    assert (requested_wait(headers) or 0) >= 0


@pytest.mark.parametrize(("status", "headers"), [(429, {"RateLimit": '"a";r=0;t=60'}), (503, {"Retry-After": "60"})])
def test_a_busy_server_is_waited_for_as_long_as_it_asks(clock, logged, status, headers):
    with busy_server(status, headers, times=10) as server:
        assert fetched(f"{server.url}/s-000.tar") == Path("d/s-000.tar").read_bytes()
    assert clock.now == pytest.approx(600, abs=3)
    assert logged().count("Waiting 0:01:00, as it asks") == 10


def test_a_wait_is_announced_on_any_rank(clock, capsys):
    configure_logging(rank=5)
    try:
        with busy_server(429, {"Retry-After": "60"}) as server:
            fetched(f"{server.url}/s-000.tar")
    finally:
        configure_logging(rank=0)
    assert "s-000.tar is busy (HTTP 429" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "waited"), [(3600, 0), (400, 800)])
def test_a_wait_past_the_limit_is_refused_without_waiting_for_it(clock, seconds, waited):
    with (
        busy_server(429, {"Retry-After": str(seconds)}, times=99) as server,
        pytest.raises(StorageOutage, match=r"s-000\.tar: the server asks to wait .* the limit is 900"),
    ):
        fetched(f"{server.url}/s-000.tar")
    assert clock.now == pytest.approx(waited, abs=1)


def test_a_wait_that_will_not_happen_is_not_announced(clock, logged):
    with busy_server(429, {"Retry-After": "800"}) as server, catch_signals():
        os.kill(os.getpid(), signal.SIGUSR2)
        with pytest.raises(UserError, match="Told to stop"):
            transfer.read_whole(f"{server.url}/s-000.tar", 10**6, timeout=30)
    assert "Waiting" not in logged()


def test_a_short_wait_is_seen_through_after_a_stop_signal(clock):
    with busy_server(429, {"Retry-After": "3"}) as server, catch_signals():
        os.kill(os.getpid(), signal.SIGTERM)
        assert transfer.read_whole(f"{server.url}/s-000.tar", 10**6, timeout=30) == Path("d/s-000.tar").read_bytes()


def test_a_download_counts_as_progress():
    with serving(write_shards(Path("d"), [4])) as server:
        before = time.monotonic()
        fetched(f"{server.url}/s-000.tar")
    assert last_progress() > before


@pytest.fixture
def new():
    """A folder whose file `f` holds b"new", where it once held b"old"."""
    Path("d").mkdir()
    Path("d/f").write_bytes(b"new")
    return Path("d")


@pytest.mark.parametrize("known_by", ["version", "sha256"])
def test_a_reply_of_another_version_is_tried_again_and_never_cached(clock, new, known_by):
    with serving(new, lambda name, attempt: b"old" if attempt != 1 else None, etags=True) as server:
        url = f"{server.url}/f"
        known = {"version": transfer.status(url, 30).version, "sha256": hashlib.sha256(b"new").hexdigest()}
        assert fetched(url, **{known_by: known[known_by]}) == b"new"
        with pytest.raises(transfer.Changed, match=r"Cannot read http://127\.0\.0\.1:\d+/f"):
            fetched(url, **{known_by: known[known_by]})
    assert server.gets["f"] == 5
    assert cached_files() == []


OLD, NEW = (random.Random(seed).randbytes(20_000) for seed in range(2))


def always_cut(name, attempt):
    return "cut"


@pytest.mark.parametrize("known_by", ["etag", "date", "checksum"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_download_that_is_cut_again_and_again_moves_each_byte_once(clock, new, known_by, compress):
    stored = compress(NEW)
    (new / "f").write_bytes(stored)
    known = {"sha256": hashlib.sha256(stored).hexdigest()} if known_by == "checksum" else {}
    with serving(new, lambda name, attempt: 503 if attempt % 3 == 1 else "cut", etags=known_by == "etag") as server:
        if known_by == "date":
            server.headers["Last-Modified"] = MONDAY
        assert fetched(f"{server.url}/f", **known) == NEW
    assert len(server.sent) > 8  # more cuts than a file has attempts
    assert sum(server.sent) == len(stored)


def test_a_cut_download_from_the_hub_continues(clock, new, monkeypatch):
    (new / "f").write_bytes(NEW)
    with hub(new, monkeypatch, fault=always_cut):
        assert fetched("hf://datasets/a/b/f") == NEW


def test_a_cut_download_from_a_bucket_continues(clock, monkeypatch):
    class Unsteady(io.BytesIO):
        def read(self, size):
            if hasattr(self, "has_answered"):
                raise ConnectionResetError
            self.has_answered = True
            return super().read(min(size, 1000))

    monkeypatch.setattr(MemoryFileSystem, "open", lambda *arguments, **options: Unsteady(NEW))
    assert fetched("memory://f", sha256=hashlib.sha256(NEW).hexdigest()) == NEW


@pytest.mark.parametrize("known_by", ["etag", "checksum", "nothing"])
def test_the_halves_of_two_versions_are_never_joined(clock, new, known_by):
    def replaced_after_the_cut(name, attempt):
        (new / "f").write_bytes(NEW if attempt else OLD)
        return None if attempt else "cut"

    known = {"sha256": hashlib.sha256(NEW).hexdigest()} if known_by == "checksum" else {}
    with serving(new, replaced_after_the_cut, etags=known_by == "etag") as server:
        assert fetched(f"{server.url}/f", **known) == NEW


def test_a_server_without_ranges_is_asked_for_the_whole_file_again(clock, new):
    (new / "f").write_bytes(NEW)
    with serving(new, lambda name, attempt: None if attempt else "cut", etags=True) as server:
        server.ranges = False
        assert fetched(f"{server.url}/f") == NEW


@pytest.mark.parametrize(("fault", "is_outage"), [(502, True), ("drop", True), (403, False), (404, False)])
def test_an_outage_is_told_from_a_users_error_by_its_type(clock, new, fault, is_outage):
    with serving(new, lambda name, attempt: fault) as server, pytest.raises(UserError, match="/f") as raised:
        fetched(f"{server.url}/f")
    assert isinstance(raised.value, StorageOutage) == is_outage


def test_a_damaged_gzip_file_is_no_outage(clock, new):
    (new / "f").write_bytes(gzip.compress(NEW)[:-100])
    with serving(new) as server, pytest.raises(UserError, match="/f") as raised:
        fetched(f"{server.url}/f")
    assert not isinstance(raised.value, StorageOutage)


def test_a_range_of_another_version_is_tried_again(clock, new):
    with serving(new, lambda name, attempt: None if attempt else b"old", etags=True) as server:
        url = f"{server.url}/f"
        assert transfer.Ranges(url, 30, transfer.status(url, 30).version).read(1, 2) == b"ew"


@pytest.mark.parametrize(
    ("asked", "replied", "is_same"),
    [
        ({"ETag": '"a"'}, {"ETag": 'W/"a"'}, True),
        ({"ETag": '"a"', "Last-Modified": MONDAY}, {"ETag": '"a"', "Last-Modified": TUESDAY}, True),
        ({"Last-Modified": TUESDAY}, {"Last-Modified": TUESDAY, "ETag": '"a"'}, True),
        ({"Last-Modified": TUESDAY}, {"Last-Modified": MONDAY}, False),
    ],
)
def test_a_version_is_compared_with_its_like(clock, new, asked, replied, is_same):
    with serving(new) as server:
        server.headers = asked
        version = transfer.status(f"{server.url}/f", 30).version
        server.headers = replied
        with nullcontext() if is_same else pytest.raises(transfer.Changed):
            assert fetched(f"{server.url}/f", version=version) == b"new"


def test_where_the_reply_names_no_version_the_file_is_asked_about_afterwards(new):
    version = transfer.status("d/f", 30).version
    assert fetched("d/f", version=version) == b"new"
    os.utime("d/f", ns=(1, 1))
    with pytest.raises(transfer.Changed, match="d/f: it has changed"):
        fetched("d/f", version=version)


@pytest.mark.parametrize(("name", "revision"), [("a/b", "main"), ("a/b@refs%2Fpr%2F1", "refs/pr/1")])
def test_the_hub_lists_describes_and_sends_a_file_as_one_version(clock, monkeypatch, name, revision):
    files = {"README.md": b"about", **{f"data/a b/{number}.tar": b"%d" % number for number in range(4)}}
    Path("d/data/a b").mkdir(parents=True)
    for path, data in files.items():
        Path("d", path).write_bytes(data)
    root = f"hf://datasets/{name}"
    with hub(Path("d"), monkeypatch, revision):
        listed = transfer.hub_files(root, 30)
        assert [(file.location, file.size) for file in listed] == [
            (f"{root}/{path}", len(files[path])) for path in files
        ]
        assert [file.sha256 for file in listed[:2]] == [None, hashlib.sha256(b"0").hexdigest()]
        assert transfer.statuses_in(root, 30) == {"README.md": transfer.status(f"{root}/README.md", 30)}

        location = f"{root}/data/a b/3.tar"
        status = transfer.statuses_in(f"{root}/data/a b", 30)["3.tar"]
        assert status == transfer.status(location, 30)
        assert fetched(location, version=status.version) == b"3"
        Path("d/data/a b/3.tar").write_bytes(b"4")
        with pytest.raises(transfer.Changed):
            fetched(location, version=status.version)
        with pytest.raises(transfer.Missing):
            transfer.status(f"{root}/other.tar", 30)
        with pytest.raises(transfer.Missing):
            transfer.hub_files(f"{root}/other", 30)


def test_a_gated_repository_needs_the_token_and_ranges_count_once_against_its_limit(new, monkeypatch):
    location = "hf://datasets/a/b/f"
    with hub(new, monkeypatch, token="hf_dummy") as server:
        monkeypatch.setenv("HF_TOKEN", "hf_other")
        for ask in (transfer.status, transfer.hub_files, lambda location, timeout: fetched(location)):
            with pytest.raises(transfer.Denied, match="HF_TOKEN"):
                ask(location, 30)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        ranges = transfer.Ranges(location, 30, hashlib.sha256(b"new").hexdigest())
        assert [ranges.read(start, 1) for start in range(3)] == [b"n", b"e", b"w"]
    assert len(server.resolved) == 1


@pytest.mark.parametrize("index", [None, "wids", "dtrain"])
@pytest.mark.parametrize("extension", ["tar", "tar.gz"])
def test_gzip_encoded_replies_give_the_same_samples(index, extension):
    shard = write_shards(Path("d"), [4]) / "s-000.tar"
    if extension == "tar.gz":
        shard = Path("d/s-000.tar.gz")
        shard.write_bytes(gzip.compress(Path("d/s-000.tar").read_bytes()))
    name = shard.name
    if index == "wids":
        name = "shardindex.json"
        listed = {"url": shard.name, "nsamples": 4, "filesize": shard.stat().st_size}
        Path("d", name).write_text(json.dumps({"shardlist": [listed]}))
    elif index == "dtrain":
        name = "p/index.json"
        run(["pack", str(shard), "d/p", "--workers", "1"])
    local = opened(Path("d", name))
    with serving(Path("d"), encode=True) as server:
        remote = opened(f"{server.url}/{name}")
        assert [remote.read(number) for number in range(4)] == [local.read(number) for number in range(4)]
        assert remote.labels.tolist() == local.labels.tolist()
    if index:
        assert remote.fingerprint == local.fingerprint


def test_a_compressed_shard_that_is_only_labelled_as_encoded_matches_its_index():
    data = gzip.compress((write_shards(Path("d"), [4]) / "s-000.tar").read_bytes())
    Path("d/a.tar.gz").write_bytes(data)
    Path("d/a.json").write_text(json.dumps({"shardlist": [{"url": "a.tar.gz", "nsamples": 4, "filesize": len(data)}]}))
    with serving(Path("d")) as server:
        server.headers["Content-Encoding"] = "gzip"
        assert opened(f"{server.url}/a.json").read(3) == ((numbered(3),), 0)


def test_a_key_that_starts_like_a_bzip2_file_is_only_a_key():
    write_tar(Path("d/a.tar"), [("BZh9x.png", numbered(3)), ("BZh9x.cls", b"1")])
    Path("d/a.tar.bz2").write_bytes(bz2.compress(Path("d/a.tar").read_bytes()))
    for location in ("pipe:cat d/a.tar", "d/a.tar.bz2"):
        assert opened(location).read(0) == ((numbered(3),), 1)


def test_a_command_that_fails_on_shard_404_is_tried_again(clock):
    write_shards(Path("d"), [4], name="s-404.tar")
    Path("get.sh").write_text('[ -e tried ] && exec cat "$1"\ntouch tried\necho "$1: connection reset" >&2\nexit 1\n')
    assert len(opened("pipe:sh get.sh d/s-404.tar")) == 4


@pytest.mark.slow
def test_a_file_on_s3_that_was_replaced_after_its_listing_is_refused(clock, monkeypatch):
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        use_s3_at(f"http://127.0.0.1:{server.get_host_and_port()[1]}", monkeypatch)
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("versions")
        bucket.pipe("versions/d/f", b"old")
        version = transfer.statuses_in("s3://versions/d", 30)["f"].version
        assert fetched("s3://versions/d/f", version=version) == b"old"
        bucket.pipe("versions/d/f", b"new")
        with pytest.raises(transfer.Changed):
            fetched("s3://versions/d/f", version=version)
    finally:
        server.stop()


def use_s3_at(url, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url, "key": "dummy", "secret": "dummy"})
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")


@pytest.fixture
def silent_server(monkeypatch):
    """The URL of a server that takes connections and never answers. dtrain makes one attempt at it."""
    monkeypatch.setattr(retries, "_WAIT_SECONDS", ())
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        yield f"http://127.0.0.1:{server.getsockname()[1]}"


def test_the_fetch_timeout_ends_a_wait_for_s3(silent_server, monkeypatch):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(s3fs.S3FileSystem, "read_timeout", None)  # so only the flag can end the wait
    use_s3_at(silent_server, monkeypatch)
    with pytest.raises(UserError, match=r"Cannot read s3://bucket/index\.json: .*[Tt]imeout"):
        opened("s3://bucket/index.json", fetch_timeout=0.2)
