"""What a start asks a server about its shards, and what it says that the run will fetch."""

import json
import re
from pathlib import Path

import fsspec
import huggingface_hub.constants
import pytest
import s3fs
from moto.server import ThreadedMotoServer
from support.images import write_shards
from support.runs import tiny_flags, train
from support.servers import serving

from dtrain import Config
from dtrain.cli.main import run
from dtrain.config.values import byte_count
from dtrain.data.index.formats import open_source
from dtrain.distributed.world import World
from dtrain.errors import UserError

COUNT = 24
LAST = COUNT - 1
PATTERN = f"s-{{000..{LAST:03}}}.tar"


def opened(data, **settings):
    (source,) = open_source(str(data), "--data", Config(**settings), World()).values()
    return source


def write(last_label=2, counts=True):
    """Shards of one sample each."""
    folder = write_shards(Path("d"), [1] * COUNT, label=lambda number: last_label if number == LAST else number % 3)
    if counts:
        (folder / "sizes.json").write_text(json.dumps({path.name: 1 for path in folder.glob("*.tar")}))
    return folder


def test_a_second_start_asks_about_the_first_shards_and_about_each_other_when_it_is_read():
    with serving(write(), etags=True) as server:
        first = opened(server.url)
        first.read(LAST)
        server.heads.clear()
        second, on_another_rank = opened(server.url), opened(server.url)
        assert sorted(server.heads) == [f"s-{number:03}.tar" for number in range(16)]
        assert second.fingerprint == first.fingerprint == opened("d").fingerprint
        server.heads.clear()
        assert second.read(LAST) == on_another_rank.read(LAST) == first.read(LAST)
        assert server.heads == {f"s-{LAST:03}.tar": 1}


@pytest.mark.parametrize(
    "use",
    [
        lambda source: source.read(LAST),
        lambda source: source.key(LAST),
        lambda source: source.labels,
        lambda source: source.stamp(),
    ],
    ids=["read", "key", "labels", "stamp"],
)
def test_the_cached_copy_of_a_shard_that_changed_between_starts_is_never_used(use):
    with serving(write(), etags=True) as server:
        assert opened(server.url).labels[LAST] == 2
        write(last_label=0)
        with pytest.raises(UserError, match=rf"s-{LAST:03}\.tar has changed .* run the same command again"):
            use(opened(server.url))
        again = opened(server.url)
        assert again.read(LAST)[1] == 0
        assert again.labels[LAST] == 0


def test_shards_that_were_all_written_again_are_noticed_at_the_start():
    with serving(write(), etags=True) as server:
        opened(server.url).read(LAST)
        write_shards(Path("d"), [1] * COUNT, label=lambda number: 7)
        assert opened(server.url).read(LAST)[1] == 7


def test_without_counts_any_changed_shard_makes_other_data():
    with serving(write(counts=False), etags=True) as server:
        before = opened(f"{server.url}/{PATTERN}").version()
        write(last_label=0, counts=False)
        assert opened(f"{server.url}/{PATTERN}").version() != before


def test_the_hub_is_asked_once_while_its_commit_stays_the_same(monkeypatch):
    data = f"hf://datasets/me/set/{PATTERN}"
    with serving(write(counts=False), prefix="/datasets/me/set/resolve/main/", etags=True) as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        server.headers["X-Repo-Commit"] = "a" * 40
        first = opened(data)
        server.heads.clear()
        second = opened(data)
        assert second.read(LAST)[1] == 2
        assert second.fingerprint == first.fingerprint
        assert server.heads.total() == 1
        write(last_label=0, counts=False)
        server.headers["X-Repo-Commit"] = "b" * 40
        assert opened(data).read(LAST)[1] == 0


@pytest.mark.slow
def test_s3_is_asked_for_a_listing_which_shows_a_changed_shard(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"})
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("listed")
        bucket.put(f"{write()}/", "listed/set/", recursive=True)

        asked_about = []
        call = s3fs.S3FileSystem._call_s3

        async def counted_call(self, method, *defaults, **arguments):
            asked_about.append(arguments.get("Key", "a listing"))
            return await call(self, method, *defaults, **arguments)

        monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted_call)
        source = opened("s3://listed/set/sizes.json")
        assert set(asked_about) == {"set/sizes.json", "a listing"}
        assert source.fingerprint == opened("d").fingerprint
        assert source.read(LAST)[1] == 2
        bucket.put(f"{write(last_label=0)}/s-{LAST:03}.tar", f"listed/set/s-{LAST:03}.tar")
        assert opened("s3://listed/set/sizes.json").read(LAST)[1] == 0
    finally:
        server.stop()


def test_the_entries_of_a_sweep_ask_about_the_shards_once_between_them():
    with serving(write(counts=False), etags=True) as server:
        data = f"{server.url}/{PATTERN}"
        opened(data)
        server.heads.clear()
        flags = tiny_flags(data=data, batch_size=4, image_size=8)
        run(["submit", "--dry-run", "--sweep", "lr=0.1,0.2,0.3", *flags])
        assert list(server.heads.values()) == [1] * COUNT


def write_splits():
    """48 training shards and 6 for validation, of 51,200 bytes each."""
    write_shards(Path("d"), [20] * 48, name="train-{:03}.tar")
    write_shards(Path("d"), [20] * 6, name="val-{:03}.tar")
    Path("d/sizes.json").write_text(json.dumps({path.name: 20 for path in Path("d").glob("*.tar")}))
    return Path("d")


SETTINGS = {"max_samples": None, "num_classes": 3, "image_size": 8, "lanes": 2, "lane_window": 1, "workers": 0}


@pytest.mark.slow
@pytest.mark.parametrize(("cache_size", "cache"), [("1MB", "auto"), ("2.2MB", "auto"), ("2.2MB", "none")])
def test_the_bytes_that_a_run_says_it_will_fetch_are_about_what_the_server_sends(logged, cache_size, cache):
    with serving(write_splits()) as server:
        train(data=server.url, cache_size=cache_size, cache=cache, batch_size=32, epochs=4, log_every=100, **SETTINGS)
    said = byte_count(re.search(r"will fetch about (\S+) in all", logged())[1])
    assert said == pytest.approx(sum(server.sent), rel=0.2)


def test_nothing_is_said_of_fetching_when_the_cache_holds_all_the_data(logged):
    with serving(write_splits()) as server:
        train(data=server.url, cache_size="3MB", batch_size=32, steps=1, **SETTINGS)
    assert "will fetch about" not in logged()
