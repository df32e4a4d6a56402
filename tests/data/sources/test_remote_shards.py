import json
from contextlib import suppress
from pathlib import Path

import fsspec
import huggingface_hub.constants
import pytest
import s3fs
import torch
from moto.server import ThreadedMotoServer
from support.disks import cached_files
from support.hub_server import hub
from support.images import numbers_in, write_shards
from support.runs import assert_same_batches, global_batches, train
from support.servers import serving
from support.sources import numbers_and_labels, source_of, splits_of

import dtrain
from dtrain.cli.main import run
from dtrain.errors import UserError

BATCHES = {"batch_size": 12, "image_size": 8, "lanes": 2}
COUNT = 20  # enough shards for a listing to be worth its while


@pytest.fixture(scope="module")
def packed(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DTRAIN_TABLES", str(root / "tables"))
        run(["pack", str(photos), str(root / "p"), "--shard-samples", "8", "--workers", "1"])
    return root / "p"


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)


def samples_of(source):
    return [source.read(index) for index in range(len(source))]


def write_counted(last_label=1):
    """Shards of one sample each, with their counts."""
    folder = write_shards(Path("d"), [1] * COUNT, label=lambda n: last_label if n == COUNT - 1 else n % 3)
    (folder / "sizes.json").write_text(json.dumps({path.name: 1 for path in folder.glob("*.tar")}))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("worker_type", ["threads", "processes"])
def test_a_server_that_drops_stalls_cuts_and_fails_gives_the_same_batches(packed, worker_type):
    def fault(name, attempt):
        kinds = ["drop", "stall", "cut", 503, "corrupt", 429]
        return kinds[(int(name[-5]) + attempt) % 6] if name.endswith(".tar") and attempt < 2 else None

    with serving(packed, fault) as server:
        batches = global_batches(server.url, fetch_timeout=0.5, workers=2, worker_type=worker_type, **BATCHES)
        assert min(count for name, count in server.gets.items() if name.endswith(".tar")) >= 3
    assert_same_batches(batches, global_batches(packed, workers=0, **BATCHES))


@pytest.mark.slow
def test_s3_gives_the_same_batches_and_is_asked_for_a_listing_which_shows_a_changed_shard(packed, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"})
        monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("bucket")
        bucket.put(f"{packed}/", "bucket/set/", recursive=True)
        # Under a full shuffle nothing is fetched ahead, so the forked workers have to ask for each shard.
        forked = BATCHES | {"shuffle": "full", "workers": 2, "worker_type": "processes"}
        assert_same_batches(global_batches("s3://bucket/set", **forked), global_batches(packed, **forked))
        assert len(source_of("s3://bucket/set/val-*.tar")) == 15
        with pytest.raises(UserError, match=r"nothing\.tar does not exist"):
            source_of("s3://bucket/set/nothing.tar")

        bucket.put(f"{write_counted()}/", "bucket/counted/", recursive=True)
        asked_about = set()
        call = s3fs.S3FileSystem._call_s3

        async def counted_call(self, method, *defaults, **arguments):
            asked_about.add(arguments.get("Key", "a listing"))
            return await call(self, method, *defaults, **arguments)

        monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", counted_call)
        source = source_of("s3://bucket/counted/sizes.json")
        assert asked_about == {"counted/sizes.json", "a listing"}
        assert source.fingerprint == source_of("d").fingerprint
        assert source.read(19)[1] == 1
        bucket.put(f"{write_counted(last_label=0)}/s-019.tar", "bucket/counted/s-019.tar")
        assert source_of("s3://bucket/counted/sizes.json").read(19)[1] == 0
    finally:
        server.stop()


def test_the_hub_is_asked_for_a_listing_which_shows_a_changed_shard(monkeypatch):
    with hub(write_counted().absolute(), monkeypatch) as server:
        source = source_of("hf://datasets/me/set/sizes.json")
        assert len(server.resolved) == 1
        assert source.fingerprint == source_of("d").fingerprint
        assert source.read(19)[1] == 1
        write_counted(last_label=0)
        assert source_of("hf://datasets/me/set/sizes.json").read(19)[1] == 0


def test_the_hub_is_asked_with_the_users_token(packed, monkeypatch):
    with serving(packed, authorization="Bearer hf_dummy", prefix="/datasets/timm/set/resolve/main/") as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
        with pytest.raises(UserError, match=r"HTTP 401.*HF_TOKEN"):
            splits_of("hf://datasets/timm/set")
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        assert samples_of(splits_of("hf://datasets/timm/set")["val"]) == samples_of(splits_of(packed)["val"])


def test_pipes_give_the_same_samples_and_their_failures_are_noticed(packed, no_pauses):
    expected = samples_of(splits_of(packed)["val"])
    assert samples_of(source_of(f"pipe:cat {packed}/val-{{000000..000001}}.tar")) == expected
    assert samples_of(splits_of(f"pipe:cat {packed}/index.json")["val"]) == expected
    with pytest.raises(UserError, match="No such file"):
        source_of(f"pipe:cat {packed}/nothing.tar")
    with pytest.raises(UserError, match="cut short"):
        source_of(f"pipe:head -c 5120 {packed}/val-000000.tar")


def test_credentials_reach_no_file_and_no_message(packed, capsys):
    with serving(packed, authorization="Basic bWU6aHVudGVyMg==") as server:
        url = server.url.replace("//", "//me:hunter2@") + "/index.json?signature=hunter2"
        train(data=url, out=None, max_samples=None, steps=1, workers=0, **BATCHES)
        with pytest.raises(UserError, match="HTTP 404") as raised:
            source_of(url.replace("index.json", "nothing.tar"))
    assert "hunter2" not in str(raised.value) + "".join(capsys.readouterr())
    assert not [p for p in Path().rglob("*") if "hunter2" in p.name or (p.is_file() and b"hunter2" in p.read_bytes())]


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_explained_and_not_retried(packed, status):
    with serving(packed, lambda name, _: status if name == "val-000000.tar" else None) as server:
        source = splits_of(server.url)["val"]
        with pytest.raises(UserError, match=rf"val-000000\.tar.*HTTP {status}"):
            source.read(0)
        assert server.gets["val-000000.tar"] == 1


def test_a_shard_that_never_matches_its_checksum_is_refused(packed, no_pauses):
    with (
        serving(packed, lambda name, _: "corrupt" if name == "val-000000.tar" else None) as server,
        pytest.raises(UserError, match=r"val-000000\.tar: its checksum"),
    ):
        splits_of(server.url)["val"].read(0)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("many"), [8] * 128)
    (folder / "sizes.json").write_text(json.dumps({path.name: 8 for path in folder.iterdir()}))
    return folder


MANY = {"batch_size": 16, "num_classes": 3, "lanes": 8, "epochs": 1}


def two_nodes(url, **settings):
    options = MANY | {"dtype": torch.uint8, "world_size": 2, "workers": 1} | settings
    return [dtrain.Loader(url, rank=rank, cache_dir=f"node{rank}", **options) for rank in range(2)]


def size_of(files):
    total = 0
    for path in files:
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


@pytest.mark.slow
def test_an_epoch_on_two_nodes_moves_the_data_about_once_within_the_cache_limit(many):
    whole = size_of(many.iterdir())
    limit = whole // 3
    with serving(many, etags=True) as server:
        nodes = two_nodes(server.url, cache_size=limit)
        first = [next(iter(node)) for node in nodes]
        assert sum(server.sent) < whole / 2
        batches = first + [batch for step in zip(*nodes, strict=True) for batch in step]
        assert sorted(number for images, _ in batches for number in numbers_in(images)) == list(range(1024))
        assert whole * 0.99 <= sum(server.sent) <= whole * 1.3
    assert limit * 0.8 < size_of(cached_files("node0")) <= limit


@pytest.mark.slow
def test_a_resume_at_ninety_percent_moves_under_a_third(many):
    with serving(many, etags=True) as server:
        for node in two_nodes(server.url):
            node.load_state_dict(node.state_dict() | {"step": 58})
            assert len(list(node)) == 6
        assert sum(server.sent) <= size_of(many.iterdir()) / 3


@pytest.mark.slow
def test_a_cache_too_small_is_refused_with_a_size_that_works(many):
    with serving(many, etags=True) as server:
        with pytest.raises(UserError, match=r"Give --cache-size (\S+),") as raised:
            dtrain.Loader(server.url, cache_size="200KB", **MANY)
        enough = str(raised.value).split("Give --cache-size ")[1].partition(",")[0]
        assert len(list(dtrain.Loader(server.url, cache_size=enough, workers=1, **MANY))) == 64
        assert sum(server.sent) <= size_of(many.iterdir()) * 1.3
        with pytest.raises(UserError, match="a full shuffle"):
            dtrain.Loader(server.url, cache_size=enough, shuffle="full", **MANY)


def test_a_scan_for_labels_first_says_what_it_will_fetch(tmp_path, logged):
    with serving(write_shards(tmp_path / "d", [4, 4])) as server:
        source = source_of(server.url + "/s-{000..001}.tar")
        assert numbers_and_labels(source) == [(number, number % 3) for number in range(8)]
    assert "this will fetch 20.5KB" in logged()
