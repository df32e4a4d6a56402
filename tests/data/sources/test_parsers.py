import random
import resource
import struct
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.parsers import PARSERS, furnish, index_tar, open_beton

from dtrain.data.index.shards import tar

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
    cases = [
        "m.csv",
        "_info.json",
        "files",
        "pixels",
        "member.tar",
        "zeros.tar",
        "a.beton",
        "deep.json",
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
    assert done.stdout.split() == ["UserError"] * 10, done.stderr
