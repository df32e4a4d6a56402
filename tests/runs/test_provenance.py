from importlib import metadata

import torch

from dtrain.commands import announce
from dtrain.config import Config
from dtrain.distributed.world import World
from dtrain.runs import provenance


def test_numerics_name_the_installed_release():
    numerics = provenance.numerics(provenance.describe_start(World()), Config(), torch.float32)
    assert numerics["dtrain"] == metadata.version("dtrain")


def test_the_same_release_and_a_newly_recorded_setting_are_no_change(logged):
    announce.resuming(1, {"dtrain": "0.2.0"}, {"dtrain": "0.2.0", "compile": False})
    assert "Resuming" in logged()
    assert "Changed" not in logged()


def test_only_a_requeue_of_the_same_job_or_the_same_torchrun_is_an_automatic_restart(monkeypatch):
    start = {"job": "7", "launchers": ["host:1:2"]}
    assert provenance.is_automatic_restart(start, [{"job": None, "launchers": ["host:1:2"]}])
    assert not provenance.is_automatic_restart(start, [{"job": "7", "launchers": []}])
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert provenance.is_automatic_restart(start, [{"job": "7", "launchers": []}])
    assert not provenance.is_automatic_restart(start, [{"job": "6", "launchers": []}])
