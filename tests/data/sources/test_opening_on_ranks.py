"""Three ranks that open the same data do the work once on each node."""

import json
from pathlib import Path

import pytest
import xxhash
from support import runs
from support.images import numbered, write_folder, write_shards
from support.servers import serving

from dtrain import Config
from dtrain.data.index.formats import open_source
from dtrain.distributed.world import World

SCRIPT = Path(runs.__file__).with_name("open_on_ranks.py")
SHARD_SIZES = [300] + [2] * 19  # the ranks' shares are far from equal


@pytest.mark.processes
def test_three_ranks_share_the_work_and_get_what_one_rank_gets():
    photos = sorted(write_folder(Path("photos"), per_class=4).glob("*/*"))
    rows = "".join(f"{path},{path.parent.name}\n" for path in photos)
    Path("list.csv").write_text(f"path,label\n{rows}")
    Path("bad.csv").write_text(f"path,label\n{rows}photos/ant/absent.jpg,ant\n")
    with serving(write_shards(Path("shards"), SHARD_SIZES)) as server:
        done = runs.run(3, server.url, target=[SCRIPT])
    ranks = [json.loads(Path(f"opened-{rank}.json").read_text()) for rank in range(3)]

    def of_each(case, fact):
        return [results[case].get(fact, 0) for results in ranks]

    def fingerprint(data):
        return open_source(data, "--data", Config(), World())["all"].fingerprint

    assert of_each("manifest", "manifests read") == [1, 0, 0]
    assert of_each("manifest", "folders listed")[1:] == [0, 0]
    assert of_each("manifest on two nodes", "manifests read") == [1, 0, 1]
    for case in ("manifest", "manifest on two nodes"):
        assert of_each(case, "fingerprint") == [fingerprint("list.csv")] * 3
        assert of_each(case, "classes") == [["ant", "bee", "cat"]] * 3
    (error,) = set(of_each("bad manifest", "error"))
    assert error.startswith("bad.csv, line 14: there is no file")
    assert "Traceback" not in done.stderr

    assert of_each("cached images", "stats") == [12, 0, 0]
    assert ranks[2]["loader"]["bytes"] == 0

    labels = [number % 3 for number in range(sum(SHARD_SIZES))]
    assert of_each("shards", "stats") == [20, 0, 0]
    assert of_each("shards", "labels") == of_each("served shards", "labels") == [labels] * 3
    assert of_each("shards", "fingerprint") == of_each("served shards", "fingerprint") == [fingerprint("shards")] * 3
    assert of_each("fewer shards than ranks", "labels") == [labels[:302]] * 3
    assert server.heads["s-019.tar"] == 1
    assert of_each("shards", "bytes") == [ranks[0]["shards on two ranks"]["bytes"]] * 3
    assert of_each("facts", "digests") == [[xxhash.xxh3_64_intdigest(numbered(n)) for n in range(len(labels))]] * 3
    assert of_each("facts", "samples read") == [sum(SHARD_SIZES[rank::3]) for rank in range(3)]
    assert of_each("facts", "version") == [open_source("shards", "--data", Config(), World())["all"].version()] * 3
