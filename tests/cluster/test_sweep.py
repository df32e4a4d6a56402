"""`dtrain sweep`, which trains a sweep's runs on one machine."""

import signal
import time
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.runs import assert_same_run, cue, summary, tiny_flags, train

from dtrain.cli import main
from dtrain.cli.flags import Parser, as_words
from dtrain.cluster import slots
from dtrain.config import SECTIONS, Config
from dtrain.errors import UserError

SHORT = {"max_samples": 48, "epochs": 2, "workers": 0}


def sweep(*words, **settings):
    return main.run(["sweep", *words, *tiny_flags(**SHORT | {"out": "sweep"} | settings)])


def test_a_sweep_outlives_a_failure_stops_at_a_signal_and_continues_to_the_runs_that_train_gives(monkeypatch, logged):
    cue(monkeypatch, [0, 0, "raise"], [2, 0, "SIGTERM"])
    assert sweep("lr=0.01,0.02,0.03") == 1
    assert "lr=0.01 failed" in logged()
    assert [summary(f"sweep/lr={lr}").get("status") for lr in (0.01, 0.02, 0.03)] == ["failed", "interrupted", None]

    assert sweep("lr=0.01,0.02") == 0
    assert sweep("lr=0.01,0.02,0.03") == 0
    assert "1 of 3 run(s) left to train" in logged()
    with pytest.raises(UserError, match="holds a different run"):
        sweep("lr=0.04,0.01", momentum=0.5)
    assert not Path("sweep/lr=0.04").exists()
    train(**SHORT, lr=0.02)
    assert_same_run("sweep/lr=0.02", "run")


def test_without_out_the_same_command_finds_its_folder_again_and_ends_with_the_table(logged, capsys):
    for _ in range(2):
        assert sweep("seed=0,1", out=None, epochs=1) == 0
    (folder,) = Path("runs").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == ["seed=0", "seed=1"]
    assert "0 of 2 run(s) left to train" in logged()
    said = capsys.readouterr().out
    main.run(["compare", str(folder), "--no-paired"])
    table = capsys.readouterr().out
    assert "top1" in table and said.endswith(f"{table}Next: dtrain compare {folder}\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fold=0,1,2", "--folds=2"], "needs a --fold from 0 to 1"),
        (["lr"], "write KEY=A,B"),
        (["lr=1,2", "--requeue"], "dtrain submit --sweep"),
        (["best_by=top1,f2"], "--best-by f2 does not exist"),
    ],
)
def test_a_mistake_in_any_run_is_refused_before_the_first_trains(words, message):
    with pytest.raises(UserError, match=message):
        sweep(*words)
    assert not Path("sweep").exists()


@pytest.mark.processes
def test_runs_in_processes_finish_side_by_side_and_a_signal_to_the_sweep_saves_the_rest(monkeypatch, logged):
    monkeypatch.setenv("NET_STEP_SECONDS", "0.2")

    def stop_once_one_has_finished(seconds):
        """In place of the sweep's own pause."""
        time.sleep(seconds)
        if "Finished steps=1" in logged() and summary("sweep/steps=1500"):
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("dtrain.cluster.local_sweep.time", SimpleNamespace(sleep=stop_once_one_has_finished))
    assert sweep("steps=1500,1", "--parallel=2") == 1
    assert [summary(f"sweep/steps={steps}")["status"] for steps in (1500, 1)] == ["interrupted", "finished"]
    assert "Finished at step 1" in Path("sweep/logs/steps=1.txt").read_text()
    assert "Not finished: steps=1500." in logged()


@pytest.mark.processes
def test_only_so_many_processes_run_at_a_time_and_each_ones_error_is_shown(monkeypatch, logged):
    """A script stands in for Python, which would spend seconds on each import of torch. It waits for a partner."""
    Path("python").write_text(
        "#!/bin/sh\necho + >> events\nwhile [ $(grep -c + events) -lt 2 ]; do sleep 0.1; done\n"
        "echo - >> events\necho 'dtrain: error: No luck.'\nexit 2\n"
    )
    Path("python").chmod(0o755)
    monkeypatch.setattr("sys.executable", "./python")
    assert sweep("seed=0,1,2,3,4", "--parallel=2") == 1
    running = list(accumulate(1 if event == "+" else -1 for event in Path("events").read_text().split()))
    assert max(running) == 2
    assert logged().count("failed. No luck.") == 5


@pytest.mark.processes
def test_a_run_of_a_sweep_trains_on_its_ranks():
    assert sweep("steps=2", "--ranks-per-run=2") == 0
    assert summary("sweep/steps=2")["status"] == "finished"
    assert [start["world_size"] for start in summary("sweep/steps=2")["starts"]] == [2]


def test_slots_get_their_own_gpus_and_cores_and_share_them_only_if_they_must(monkeypatch):
    monkeypatch.setattr(slots, "uses_gpu", lambda device: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    monkeypatch.setattr(slots.resources, "allowed_cores", lambda: frozenset(range(10, 17)))
    monkeypatch.setattr(slots.resources, "cores", lambda: 7)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7,GPU-a")
    three = slots.divide_machine(3, ranks=2, configs=[Config()])
    assert [slot.environment()["CUDA_VISIBLE_DEVICES"] for slot in three] == ["4,5", "7,GPU-a", "4,5"]
    assert [slot.cores for slot in three] == [[10, 11], [12, 13], [14, 15]]
    with pytest.raises(UserError, match="there are 4"):
        slots.divide_machine(1, ranks=5, configs=[Config()])


@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "flip": st.sampled_from([True, False, "true", "off", "none"]),
            "pretrained": st.sampled_from([True, "false", "a b.pt"]),
            "crop_scale": st.sampled_from(["0.5 1", ["0.5", "1"]]),
            "pixel_range": st.just(["-1000", "400"]),
            "model_args": st.sampled_from(["width=8", ["width=8", "act=relu"]]),
            "label_field": st.sampled_from([["-x"], ["a", "b"]]),
            "group_field": st.text("-=$ a_'", min_size=1).filter(lambda text: text != "--"),
        },
    )
)
def test_a_runs_flags_give_back_its_settings(typed):
    parser = Parser("train", "", show_all=False)
    parser.add_settings(SECTIONS, typed)
    assert Config(**parser.read(as_words(typed))) == Config(**typed)
