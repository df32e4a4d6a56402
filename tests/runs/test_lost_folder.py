"""A run whose folder is deleted or taken over stops, and leaves what is there now alone."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from support.hub_models import save_timm
from support.runs import saved, train, wait_until

from dtrain.data.loading.cache import Cached
from dtrain.errors import UserError
from dtrain.runs import checkpoint, run_files

SHORT = {"max_samples": 48, "epochs": 2, "workers": 0}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("step", [1, 2, 4])  # next comes a report, a save, and the last save
def test_the_run_that_has_taken_its_place_keeps_every_byte(step):
    train(**SHORT, lr=0.01, out="other")
    theirs = {}

    def replace_folder(report):
        if report.step == step:
            Path("run").rename("gone")
            Path("other").rename("run")
            theirs.update(contents("run"))

    with pytest.raises(UserError, match="deleted, moved or taken over"):
        train({"callbacks": replace_folder}, **SHORT, log_every=1)
    assert contents("run") == theirs


@pytest.mark.parametrize(
    "loss",
    [
        lambda: shutil.rmtree("run"),
        lambda: subprocess.run("rm -r run/*", shell=True, check=True),
        lambda: Path("run/.lock").write_text("the token of another run, on a file system without locks"),
    ],
)
def test_it_stops_with_the_true_cause(loss):
    with pytest.raises(UserError, match="deleted, moved or taken over"):
        train({"callbacks": lambda report: loss()}, **SHORT, log_every=1)
    assert not list(Path().glob("run/checkpoints/*"))


def test_a_run_that_is_still_building_its_cache_writes_nothing_into_anothers_folder(photos, monkeypatch):
    train(**SHORT, out="other")
    theirs = {}

    def replace_folder(*arguments):
        if not theirs:
            Path("run").rename("gone")
            Path("other").rename("run")
            theirs.update(contents("run"))

    monkeypatch.setattr(Cached, "fill", replace_folder)
    with pytest.raises(UserError, match="deleted, moved or taken over"):
        train(**SHORT, data=photos, image_size=16, cache="decoded")
    assert contents("run") == theirs


@pytest.mark.parametrize("command", ["rm -r run/checkpoints", "rm run/checkpoints/*"])
def test_a_run_whose_checkpoints_are_deleted_saves_whole_ones_again(command):
    def delete(report):
        if report.step == 3:
            wait_until(lambda: run_files.events_of_run(Path("run"), "saved"))
            subprocess.run(command, shell=True, check=True)

    save_timm("model")
    settings = SHORT | {"model": "model", "pretrained": True, "train_blocks": 1, "lr": 0.01, "log_every": 1}
    train(**settings, out="unbroken")
    assert train({"callbacks": delete}, **settings).status == "finished"
    ours, theirs = (checkpoint.read(Path(run, "checkpoints", "last.pt")) for run in ("run", "unbroken"))
    assert "frozen_file" in saved()
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
