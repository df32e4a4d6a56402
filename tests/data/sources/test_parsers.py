import json
import random
import resource
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.parsers import PARSERS, furnish, index_tar, open_beton

from dtrain.data.index import tar_members
from dtrain.data.index.shards import index_file, tar
from dtrain.data.store import locations
from dtrain.errors import UserError

TOKENS = [
    b"",
    b"\0",
    b"\xff" * 8,
    b"9" * 30,
    b"-1",
    b"1e999",
    b"null",
    b"[]",
    b"{}",
    b'"',
    b",",
    b"\n",
    b"\\ud800",
    b"{1..9}",
    b"../",
]


@pytest.mark.parametrize("name", PARSERS)
def test_a_mutated_file_is_read_or_refused_but_never_crashes(name):
    furnish()
    (parse, seeds), rng = PARSERS[name], random.Random(0)
    for _ in range(600):
        data = bytearray(rng.choice(seeds))
        places = [at for at, byte in enumerate(data) if byte]
        for at in rng.sample(places, rng.randint(1, 3)):
            token = rng.choice([*TOKENS, rng.randbytes(1), rng.randbytes(1)])
            data[at : at + (len(token) if name in ("tar", "beton") else rng.randint(0, 4))] = token
        parse(bytes(data))


def test_the_binary_seeds_are_valid():
    assert open_beton(PARSERS["beton"][1][0]).read(0)[1] == 7
    for seed in PARSERS["tar"][1]:
        assert index_tar(seed, tar.Fields()).labels.tolist() == [1, 2]


def test_a_shard_with_too_many_members_is_refused(monkeypatch):
    monkeypatch.setattr(tar_members, "MAX_MEMBERS", 3)
    with pytest.raises(UserError, match="more than 3 members"):
        index_tar(PARSERS["tar"][1][1], tar.Fields())


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ([[10**70]], "no file name"),
        ([[0]], "no file name"),
        (["{1..60}.tar"] * 2, "more than 100 shards"),
        (["x" * 99 + "{1..20}.tar"], "1,000 characters"),
        (["x" * 600, "y" * 600], "1,000 characters"),
    ],
)
def test_an_index_names_files_by_text_and_its_limits_cover_all_splits(monkeypatch, splits, message):
    monkeypatch.setattr(locations, "MAX_SHARDS", 100)
    monkeypatch.setattr(locations, "MAX_NAMES_LENGTH", 1000)
    table = {"splits": {f"split {n}": {"filenames": names} for n, names in enumerate(splits)}}
    with pytest.raises(UserError, match=message):
        index_file.parse(json.dumps(table).encode(), "_info.json")


@pytest.mark.processes
def test_inputs_past_the_limits_are_refused_within_two_gigabytes():
    def sparse(name, start=b"", size=3 * 10**9):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with open(name, "wb") as file:
            file.write(start)
            file.truncate(size)

    member = tarfile.TarInfo("a.jpg")
    member.size = 2 * 10**9
    sparse("member.tar", member.tobuf())
    for name in ("m.csv", "_info.json", "files/a/a.jpg", "r.toml", "zeros.tar"):
        sparse(name)
    sparse("pixels/a/a.ppm", b"P6 30000 30000 255\n", 1000)
    sparse("a.beton", struct.pack("<HHIQQ", 2, 0, 0, 2**60, 0))
    Path("deep.json").write_text("[" * 10**7)
    Path("wide.csv").write_text("a.jpg," * 10**7)
    cases = [
        "m.csv",
        "_info.json",
        "files",
        "pixels",
        "member.tar",
        "zeros.tar",
        "a.beton",
        "deep.json",
        "wide.csv",
        "{0..9999}{0..9999}.tar",
    ]
    script = f"""
import dtrain
for settings in [{{"data": data}} for data in {cases}] + [{{"data": "shapes", "recipe": "r.toml"}}]:
    try: dtrain.Loader(**settings, device="cpu")
    except Exception as error: print(type(error).__name__)
"""
    cap = (2 * 10**9,) * 2
    done = subprocess.run(
        [sys.executable, "-c", script],
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, cap),
    )
    assert done.stdout.split() == ["UserError"] * 11, done.stderr
