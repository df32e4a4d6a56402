"""A run never writes what it cannot read back, and never replaces or moves what is not its own."""

import io
import json
import shutil
from collections import deque
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.runs import assert_same_run, cue, saved, summary, train
from support.stored import stored_file

from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs import checkpoint, run_files
from dtrain.runs.checkpoint import Checkpoints
from dtrain.runs.folder import RunFolder
from dtrain.runtime import event_log

SHORT = {"steps": 2, "max_samples": 48}


def contents(folder):
    """Every file's bytes by its name, but for the lock, which each start rewrites."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def put(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_state(path, step, **extra):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"format": checkpoint.FORMAT, "step": step, "model": {"weight": torch.ones(4)}} | extra, path)


def scaled_sgd(groups, lr):
    return torch.optim.SGD(groups, lr=lr * np.sqrt(2), momentum=np.float32(0.9))


def test_a_run_whose_optimizer_holds_numpy_numbers_continues_exactly(monkeypatch):
    train({"optimizer": scaled_sgd}, out="unbroken")
    cue(monkeypatch, [10, 0, "SIGTERM"])
    assert train({"optimizer": scaled_sgd}).status == "interrupted"

    train({"optimizer": scaled_sgd})

    assert_same_run("run", "unbroken")  # it loads the checkpoints with torch's own weights_only


def test_numpy_entries_come_back_with_their_types():
    entries = [np.float32(0.1), np.int64(3), np.bool_(True), np.arange(6, dtype=np.int16).reshape(2, 3).T]
    store = Checkpoints(Path("checkpoints"), keep_last=1)
    store.save({"step": 1, "model": {}, "entries": entries}, best=False, milestone=False)
    store.wait()

    assert torch.load("checkpoints/last.pt", weights_only=True)["entries"][1] == 3
    for ours, theirs in zip(checkpoint.read(Path("checkpoints/last.pt"))["entries"], entries, strict=True):
        assert type(ours) is type(theirs)
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("value", [Fraction(1, 2), deque([1]), lambda: 0, Path("a"), np.array([None])])
def test_an_entry_that_could_not_be_read_back_is_named_and_never_written(value):
    state = {"step": 1, "model": {}, "optimizer": {"param_groups": [{"extra": value}]}}
    entry = r"state\['optimizer'\]\['param_groups'\]\[0\]\['extra'\]"
    store = Checkpoints(Path("checkpoints"), keep_last=1)

    with pytest.raises(UserError, match=entry):
        checkpoint.check_storable(state)
    with pytest.raises(UserError, match=entry):
        store.save(state, best=False, milestone=False)
    assert contents("checkpoints") == {}


@pytest.mark.parametrize("name", ["last.pt", "last.damaged"])
def test_a_format_1_checkpoint_with_numpy_numbers_is_taken_up(name):
    state = torch.load(io.BytesIO(stored_file("v1", "runs/shapes/checkpoints/last.pt")), weights_only=True)
    write_state(f"run/checkpoints/{name}", **state | {"step": 5, "lr": 0.1 * np.sqrt(2)})

    assert checkpoint.peek(Path("run"))["lr"] == 0.1 * np.sqrt(2)
    assert Checkpoints(Path("run/checkpoints"), keep_last=1).newest().step == 5
    assert list(contents("run/checkpoints")) == ["last.pt"]


def test_loading_leaves_the_programs_own_allow_list_as_it_was():
    write_state("a.pt", 1, lr=np.float64(1))
    with torch.serialization.safe_globals([np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        checkpoint.read(Path("a.pt"))
        assert set(torch.serialization.get_safe_globals()) == before


def test_an_intact_checkpoint_that_cannot_be_loaded_is_named_and_left():
    write_state("checkpoints/last.pt", 5, extra=Fraction(1, 2))

    with pytest.raises(UserError, match=r"last\.pt is intact.*will not unpickle"):
        Checkpoints(Path("checkpoints"), keep_last=1).newest()
    assert list(contents("checkpoints")) == ["last.pt"]


def test_a_read_error_is_not_damage():
    Path("checkpoints/last.pt").mkdir(parents=True)

    with pytest.raises(UserError, match=r"Cannot read .*last\.pt"):
        Checkpoints(Path("checkpoints"), keep_last=1).newest()
    assert Path("checkpoints/last.pt").is_dir()


def test_peek_finds_the_newest_readable_checkpoint_and_changes_nothing():
    assert checkpoint.peek(Path("run")) is None
    write_state("run/checkpoints/best.pt", 3)
    write_state("run/checkpoints/step-00000004.pt", 4)
    write_state("run/checkpoints/milestone-00000002.pt", 2)
    put("run/checkpoints/last.pt", "cut")
    before = contents("run")

    assert checkpoint.peek(Path("run"))["step"] == 4
    assert contents("run") == before


@pytest.mark.parametrize("has_event_log", [True, False])
@pytest.mark.parametrize("ending", ["finished", "failed"])
def test_a_run_whose_checkpoints_were_archived_is_refused_until_they_are_back(monkeypatch, ending, has_event_log):
    if ending == "failed":
        cue(monkeypatch, [10, 0, "raise"])
        with pytest.raises(ZeroDivisionError):
            train()
    else:
        train()
    if not has_event_log:
        Path("run", run_files.EVENTS).unlink()
    shutil.move("run/checkpoints", "archive")
    before = contents("run")

    with pytest.raises(UserError, match=r"checkpoints are gone.*--fresh"):
        train()
    assert contents("run") == before

    shutil.move("archive", "run/checkpoints")
    assert train().steps_now == {"finished": 0, "failed": 16}[ending]


def test_fresh_moves_an_archived_run_aside():
    train(**SHORT)
    shutil.rmtree("run/checkpoints")

    assert train(fresh=True, **SHORT).steps_now == 2
    assert summary("run.old-1")["status"] == "finished"


def test_fresh_leaves_the_job_in_the_log_and_gives_the_earlier_run_its_events():
    train(**SHORT)
    run_files.record(Path("run"), "submitted", job="7", local=False, earlier_events=2)
    with closing(RunFolder(Path("run"), World(), keep_last=1)) as folder:
        folder.move_aside()
        assert folder.summary() == {}
        assert folder.restore() is None

    assert run_files.was_submitted(Path("run"))
    assert [event["event"] for event in run_files.read_events(Path("run.old-1"))] == ["start", "saved"]


@given(st.lists(st.dictionaries(st.sampled_from("ab"), st.text()), min_size=1, max_size=3), st.integers(1, 200))
def test_a_writer_that_is_killed_midway_costs_the_log_no_other_event(facts, bytes_lost):
    events = [{"event": "saved", **one} for one in facts]
    path = Path("log")
    path.unlink(missing_ok=True)
    event_log.append(path, events)
    whole = path.read_bytes()
    path.write_bytes(whole + whole.splitlines()[0][:-bytes_lost])
    event_log.append(path, events)
    assert event_log.read(path) == events + events


def test_a_run_that_died_before_its_first_checkpoint_starts_again(monkeypatch):
    cue(monkeypatch, [5, 0, "raise"])
    with pytest.raises(ZeroDivisionError):
        train()

    assert train().steps_now == 24


def test_a_folder_emptied_of_its_visible_files_takes_a_new_run():
    train(**SHORT)
    for path in Path("run").glob("[!.]*"):
        shutil.move(path, ".")

    assert train(**SHORT).steps_now == 2
    assert len(summary()["starts"]) == 1


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.toml", "lr = 3"),
        ("metrics.jsonl", '{"step": 1, "epoch": 0}'),
        ("log.txt", "notes"),
        ("summary.json", '{"status": "done"}'),
        ("tensorboard/events", "curves"),
        ("checkpoints/best.pt", "weights"),
        ("checkpoints/step-00000001.pt", "weights"),
    ],
)
def test_a_users_file_under_a_runs_name_is_refused_and_untouched(name, text, fresh):
    put("run/checkpoints/epoch3.pt", "weights")
    put(f"run/{name}", text)
    before = contents("run")

    with pytest.raises(UserError, match=f"no run's.*{name.removesuffix('/events')}"):
        train(fresh=fresh, **SHORT)
    assert contents("run") == before


def test_a_users_config_is_refused_even_beside_a_real_checkpoint():
    train(out="other", **SHORT)
    shutil.copytree("other/checkpoints", "run/checkpoints")
    put("run/config.toml", "lr = 3")

    with pytest.raises(UserError, match=r"no run's.*config\.toml"):
        train(**SHORT)


def test_a_users_files_under_other_names_stay_through_training_and_fresh():
    theirs = {"checkpoints/step-1.pt": b"a", "checkpoints/mine.pt": b"b", ".notes.tmp": b"c"}
    for name, data in theirs.items():
        put(f"run/{name}", data.decode())

    train(keep_last=1, checkpoint_every=1, **SHORT)
    train(fresh=True, **SHORT)

    assert theirs.items() <= contents("run").items()
    assert saved("run.old-1")["step"] == 2


@pytest.mark.parametrize("crash", [lambda path: path.write_bytes(b""), Path.unlink], ids=["empty", "missing"])
def test_the_starts_outlive_the_summary(crash):
    train(**SHORT)
    starts = json.loads(Path("run/summary.json").read_text())["starts"]
    crash(Path("run/summary.json"))

    with closing(RunFolder(Path("run"), World(), keep_last=1)) as folder:
        assert folder.summary()["starts"] == starts


def test_fresh_does_not_act_again_when_a_job_is_requeued_after_a_crash(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    cue(monkeypatch, [10, 0, "SIGTERM"])
    train(fresh=True)
    Path("run/summary.json").write_bytes(b"")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")

    assert train(fresh=True).steps_now == 13
    assert not Path("run.old-1").exists()
