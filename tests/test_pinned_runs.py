"""A new run on each format draws the batches, and follows the loss curve, that fixtures/pins.json holds.

A change that fails here changes what every user's command trains on. If a default is meant to change, add the old value
to the command here; the pins stay.
"""

import json
from pathlib import Path

import pytest
from support.runs import metrics
from support.servers import serving
from support.stored import FIXTURES, batch_digest, replayed, stored_json, unpack

from dtrain.cli import main

PINS = json.loads((FIXTURES / "pins.json").read_text())
RUNS = stored_json("formats", "runs.json")
REPLAYED_STEPS = (1, 2, 3, 5, 9)  # all of the first epoch, and some of each other. The curve covers every step.


@pytest.mark.parametrize("name", PINS)
def test_a_new_run_has_the_pinned_batches_and_loss_curve(name):
    if name == "parquet":
        pytest.importorskip("pyarrow")
    unpack("formats", leave_out=["runs"])
    with serving(Path.cwd()) as server:
        assert main.run([*RUNS[name]["command"].replace("{server}", server.url).split(), "--out", "new"]) == 0
        for step in REPLAYED_STEPS:
            assert batch_digest(replayed("new", step)) == PINS[name]["batches"].split()[step - 1], f"step {step}"
    for tag in ("train/loss", "val/loss"):
        pinned = [float(value) for value in PINS[name][tag].split()]
        assert [line[tag] for line in metrics("new") if tag in line] == pytest.approx(pinned, abs=2e-5), tag
