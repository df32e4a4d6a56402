"""How often a run saves, and that the saves which it leaves out change nothing."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.runs import assert_same_run, cue, saved, train

from dtrain.engine.progress import Progress
from dtrain.runs import checkpoint

# The accuracy that each epoch's validation is taken to have, by its step.
MERITS = {8: 1.0, 16: 2.0, 24: 3.0, 32: 0.0, 40: 0.0}


@pytest.fixture
def train_with_merit(monkeypatch):
    """`train`, with the validation after each step scored by `MERITS`."""
    update_best = Progress.update_best
    monkeypatch.setattr(Progress, "update_best", lambda self, val: update_best(self, val | {"top1": MERITS[self.step]}))
    return lambda **settings: train(epochs=5, **settings)


@pytest.fixture
def written(monkeypatch):
    """The name and the step of each checkpoint file that is written."""
    files = []
    write = checkpoint.Checkpoints._write

    def note_and_write(self, name, step, dump):
        files.append((name, step))
        write(self, name, step, dump)

    monkeypatch.setattr(checkpoint.Checkpoints, "_write", note_and_write)
    return files


def make_saves_costly(monkeypatch):
    monkeypatch.setattr(checkpoint, "_SMALL_BYTES", 0)
    monkeypatch.setattr(checkpoint, "_REST", 1e9)


def test_costly_saves_are_left_out_and_the_run_is_the_same(train_with_merit, written, monkeypatch):
    train_with_merit(out="every-epoch")
    assert [step for name, step in written if name == "last.pt"] == [8, 16, 24, 32, 40]
    written.clear()
    make_saves_costly(monkeypatch)
    train_with_merit()
    assert written == [("best.pt", 8), ("last.pt", 8), ("best.pt", 24), ("last.pt", 40)]
    assert_same_run("run", "every-epoch")


def test_saves_that_were_asked_for_are_made_and_bring_the_best_along(train_with_merit, written, monkeypatch):
    make_saves_costly(monkeypatch)
    train_with_merit(checkpoint_every=18)
    assert written[2:] == [("best.pt", 16), ("last.pt", 18), ("best.pt", 24), ("last.pt", 36), ("last.pt", 40)]


def test_neither_an_error_nor_a_signal_loses_a_best_that_is_not_on_disk_yet(train_with_merit, monkeypatch):
    train_with_merit(out="unbroken")
    make_saves_costly(monkeypatch)
    cue(monkeypatch, [18, 0, "raise"], [34, 0, "SIGUSR1"])
    with pytest.raises(ZeroDivisionError):
        train_with_merit()
    assert (saved(name="best.pt")["step"], saved()["step"]) == (16, 8)
    assert train_with_merit().status == "interrupted"
    assert (saved(name="best.pt")["step"], saved()["step"]) == (24, 35)
    train_with_merit()
    assert_same_run("run", "unbroken")


def test_the_rest_after_a_large_save_is_twenty_times_its_length(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(checkpoint, "time", SimpleNamespace(monotonic=lambda: clock.now))
    checkpoints = checkpoint.Checkpoints(Path("checkpoints"), keep_last=1, on_save=lambda: setattr(clock, "now", 103.0))
    checkpoints.save({"step": 1, "model": {"weight": torch.zeros(3_000_000)}}, best=False, milestone=False)
    assert checkpoints.is_resting  # while it writes, too
    checkpoints.close()
    clock.now = 162
    assert checkpoints.is_resting
    clock.now = 164
    assert not checkpoints.is_resting
