"""A run whose folder is deleted or taken over stops, and leaves what is there now alone."""

import shutil
from pathlib import Path

import pytest
from support.runs import train

from dtrain.errors import UserError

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
        lambda: shutil.rmtree("run/checkpoints"),
        lambda: Path("run/.lock").write_text("the token of another run, on a file system without locks"),
    ],
)
def test_it_stops_with_the_true_cause(loss):
    with pytest.raises(UserError, match="deleted, moved or taken over"):
        train({"callbacks": lambda report: loss()}, **SHORT, log_every=1)
    assert not list(Path().glob("run/checkpoints/*"))
