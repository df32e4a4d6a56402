import json
import os
import threading
from contextlib import suppress
from pathlib import Path

import fsspec
import huggingface_hub.constants
import pytest
import torch
from moto.server import ThreadedMotoServer
from support import runs
from support.images import numbers_in, write_shards
from support.runs import assert_same_batches, global_batches, saved, train
from support.servers import serving

import dtrain
from dtrain.cli.main import run
from dtrain.errors import UserError
from dtrain.runtime.files import locked

SETTINGS = {"max_samples": None, "batch_size": 12, "epochs": 2, "image_size": 24, "lanes": 2}


@pytest.fixture(scope="module")
def packed(photos, tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    cache = str(root / "cache")
    run(["pack", str(photos), str(root / "p"), "--shard-samples", "6", "--cache-dir", cache])
    train(data=root / "p", out=root / "run", cache_dir=cache, **SETTINGS)
    return root / "p"


def assert_trains_as_from_disk(packed, data, **settings):
    train(data=data, **SETTINGS | settings)
    torch.testing.assert_close(saved()["model"], saved(packed.parent / "run")["model"], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("worker_type", ["threads", "processes"])
def test_a_server_that_drops_stalls_cuts_and_fails_gives_the_same_weights(packed, worker_type):
    def fault(name, attempt):
        kinds = ["drop", "stall", "cut", 503, "corrupt", 429]
        return kinds[(int(name[-5]) + attempt) % 6] if name.endswith(".tar") and attempt < 2 else None

    with serving(packed, fault) as server:
        assert_trains_as_from_disk(packed, server.url, fetch_timeout=0.5, worker_type=worker_type)
        assert min(count for name, count in server.gets.items() if name.endswith(".tar")) == 3


@pytest.mark.slow
def test_s3_gives_the_same_weights(packed, monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        environment = {
            "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "DEFAULT_REGION": "us-east-1",
        }
        for name, value in (environment | {"ACCESS_KEY_ID": "dummy", "SECRET_ACCESS_KEY": "dummy"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        bucket = fsspec.filesystem("s3")
        bucket.mkdir("bucket")
        bucket.put(f"{packed}/", "bucket/set/", recursive=True)
        assert_trains_as_from_disk(packed, "s3://bucket/set")
        # Under a full shuffle nothing is fetched ahead, so the forked workers have to reach S3 themselves.
        forked = {"batch_size": 12, "image_size": 8, "shuffle": "full", "workers": 2, "worker_type": "processes"}
        assert_same_batches(
            global_batches("s3://bucket/set", cache_dir="other", **forked), global_batches(packed, **forked)
        )
        assert len(dtrain.Loader("s3://bucket/set/val-*.tar", 5, False)) == 3
        with pytest.raises(UserError, match=r"nothing\.tar does not exist"):
            dtrain.Loader("s3://bucket/set/nothing.tar")
    finally:
        server.stop()


@pytest.mark.processes
def test_the_hub_is_asked_with_the_users_token(packed, monkeypatch):
    with serving(packed, authorization="Bearer hf_dummy", prefix="/datasets/timm/set/resolve/main/") as server:
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", "hf_wrong")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        said = runs.run(0, "--data", "hf://datasets/timm/set", ok=False).stderr  # where nothing is imported yet
        assert "HTTP 401" in said and "HF_TOKEN" in said
        monkeypatch.setenv("HF_TOKEN", "hf_dummy")
        assert_trains_as_from_disk(packed, "hf://datasets/timm/set")


def test_pipes_give_the_same_weights_and_their_failures_are_noticed(packed):
    pattern = f"pipe:cat {packed}/%s.tar"
    assert_trains_as_from_disk(packed, pattern % "train-{000000..000007}", val_data=pattern % "val-{000000..000002}")
    assert len(dtrain.Loader(f"pipe:cat {packed}/index.json", 12)) == 4
    with pytest.raises(UserError, match="No such file"):
        dtrain.Loader(pattern % "nothing")
    with pytest.raises(UserError, match="cut short"):
        dtrain.Loader(f"pipe:head -c 5120 {packed}/val-000000.tar")


def test_credentials_reach_no_file_and_no_message(packed, capsys):
    with serving(packed, authorization="Basic bWU6aHVudGVyMg==") as server:
        url = server.url.replace("//", "//me:hunter2@") + "/index.json?signature=hunter2"
        train(data=url, **SETTINGS | {"out": None})
        with pytest.raises(UserError, match="HTTP 404") as raised:
            dtrain.Loader(url.replace("index.json", "nothing.tar"))
    assert "hunter2" not in str(raised.value) + "".join(capsys.readouterr())
    assert not [p for p in Path().rglob("*") if "hunter2" in p.name or (p.is_file() and b"hunter2" in p.read_bytes())]


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_explained_and_not_retried(packed, status):
    with serving(packed, lambda name, _: status if name == "train-000003.tar" else None) as server:
        with pytest.raises(UserError, match=rf"train-000003\.tar.*HTTP {status}"):
            train(data=server.url, **SETTINGS)
        assert server.gets["train-000003.tar"] == 1


def test_a_shard_that_never_matches_its_checksum_stops_the_run(packed):
    with (
        serving(packed, lambda name, _: "corrupt" if name == "train-000000.tar" else None) as server,
        pytest.raises(UserError, match=r"train-000000\.tar: its checksum"),
    ):
        train(data=server.url, **SETTINGS)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = write_shards(tmp_path_factory.mktemp("many"), [20] * 256)
    (folder / "sizes.json").write_text(json.dumps({path.name: 20 for path in folder.iterdir()}))
    return folder


def two_nodes(url, **settings):
    options = {"num_classes": 3, "dtype": torch.uint8, "world_size": 2, "epochs": 1}
    return [dtrain.Loader(url, 64, rank=rank, cache_dir=f"node{rank}", **options | settings) for rank in range(2)]


def size_of(folder):
    total = 0
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            total += entry.stat().st_size
    return total


@pytest.mark.slow
def test_an_epoch_on_two_nodes_moves_the_data_about_once_within_the_cache_limit(many):
    limit, peak, done = size_of(many) // 3, [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            with locked(Path("node0/locks/room")):  # or a listing could count a shard and its replacement
                peak.append(size_of("node0/shards"))

    with serving(many) as server:
        nodes = two_nodes(server.url, cache_size=limit)
        threading.Thread(target=watch).start()
        try:
            first = [next(iter(node)) for node in nodes]
            assert sum(server.sent) < size_of(many) / 2
            batches = first + [batch for step in zip(*nodes, strict=True) for batch in step]
        finally:
            done.set()
        assert sorted(number for images, _ in batches for number in numbers_in(images)) == list(range(5120))
        assert size_of(many) * 0.99 <= sum(server.sent) <= size_of(many) * 1.3
    assert limit * 0.8 < max(peak) <= limit


@pytest.mark.slow
def test_a_resume_at_ninety_percent_moves_under_a_third_besides_the_shards_that_it_compares(many):
    compared = 2 * 16 * size_of(many) / 256  # without checksums, each loader reads the labels of 16 of the 256 shards
    with serving(many) as server:
        for node in two_nodes(server.url):
            node.load_state_dict(node.state_dict() | {"step": 72})
            assert len(list(node)) == 8
        assert sum(server.sent) - compared <= size_of(many) / 3


@pytest.mark.slow
def test_a_cache_too_small_is_refused_with_a_size_that_works(many):
    with serving(many) as server:
        with pytest.raises(UserError, match=r"Give --cache-size (\S+),") as raised:
            dtrain.Loader(server.url, 64, num_classes=3, cache_size="500KB")
        enough = str(raised.value).split("Give --cache-size ")[1].partition(",")[0]
        assert len(list(dtrain.Loader(server.url, 64, num_classes=3, cache_size=enough, epochs=1))) == 80
        assert sum(server.sent) <= size_of(many) * 1.3
        with pytest.raises(UserError, match="a full shuffle"):
            dtrain.Loader(server.url, 64, num_classes=3, cache_size=enough, shuffle="full")


def test_a_scan_for_labels_first_says_what_it_will_fetch(tmp_path, capsys):
    with serving(write_shards(tmp_path / "d", [4, 4])) as server:
        assert dtrain.Loader(server.url + "/s-{000..001}.tar", 4).classes == ["0", "1", "2"]
    assert "this will fetch 20.5KB" in "".join(capsys.readouterr())
