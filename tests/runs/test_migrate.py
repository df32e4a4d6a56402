"""What the user gave to an older run is recovered from its first command. test_stored_runs.py has whole runs."""

from pathlib import Path

import pytest

from dtrain import Config
from dtrain.config.recipes import stored
from dtrain.runs import migrate, settings


def older_header(command, **values):
    config = stored(Config(data="/d", model="resnet18", lr=0.3, image_size=32, **values))
    identity = {"lr": 0.3, "model": "resnet18", "image_size": 32, "train": "", **values}
    header = migrate.checkpoint({"config": config, "identity": identity, "classes": ["a"], "numerics": {}})
    return migrate.completed_header(header, Path("run"), [{"command": command}])


@pytest.mark.parametrize(
    "command",
    [
        "/venv/bin/python /venv/bin/dtrain --data d --recipe gone --no-flip --batch_size 8",
        "python -u -m dtrain train --data=d --recipe=gone --batch-size=8 --no-flip --workers 2",
    ],
)
def test_the_first_command_finds_a_run_whose_recipe_has_gone(command):
    header = older_header(command, flip=False, batch_size=8, mixup=0.2)
    given = Config(recipe="gone", data="/d", flip=False, batch_size=8)
    assert settings.differing(header, given) == []
    assert settings.continued_config(header, given).mixup == 0.2
    assert "batch_size" in settings.differing(header, given.overridden(batch_size=4))


@pytest.mark.parametrize("command", ["python train.py --lr 0.3", "dtrain", "dtrain sweep seed=0,1 --lr 0.3", ""])
def test_without_a_command_out_finds_the_run_unless_a_setting_is_another(command):
    header = older_header(command, mixup=0.2)
    assert "lr" in settings.differing(header, Config(mixup=0.2))
    assert settings.differing(header, Config(mixup=0.2, out="run")) == []
    assert settings.differing(header, Config(out="run")) == ["mixup"]


def test_a_label_column_that_was_guessed_is_kept():
    Path("run").mkdir()
    Path("run/log.txt").write_text("m.csv: the label is in column 'kind' (the only column left)\n")
    assert settings.continued_config(older_header(""), Config()).label_field == ("kind",)
