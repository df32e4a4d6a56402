"""`--tracker`, through the real libraries: W&B offline, and MLflow on a local store."""

import json
import math
import socket
import struct
import sys
import threading
from pathlib import Path

import pytest
from support.runs import assert_same_run, cue, metrics, saved, train, wait_until

from dtrain.errors import UserError
from dtrain.trackers import mirror

pytestmark = pytest.mark.slow  # each library takes seconds to import
SHORT = {"max_samples": 48, "batch_size": 8, "epochs": 2, "log_every": 2, "workers": 0}  # 12 steps
_BLOCK_BYTES, _HEADER = 32768, struct.Struct("<IHB")


@pytest.fixture(autouse=True)
def local_services(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    yield
    wandb.teardown()  # it ends W&B's helper process, and forgets the variables


def wandb_records(folder="run"):
    """The records of each offline start, in order. A `.wandb` file is a LevelDB log, after a 7-byte signature."""
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime_ns):
        data, position, pieces = path.read_bytes(), 7, b""
        while position + _HEADER.size <= len(data):
            room = -position % _BLOCK_BYTES
            if room < _HEADER.size:  # a block's last few bytes are padding
                position += room
            _checksum, length, kind = _HEADER.unpack_from(data, position)
            position += _HEADER.size + length
            pieces += data[position - length : position]
            if kind in (1, 4):  # a whole record, or its last piece
                records.append(Record.FromString(pieces))
                pieces = b""
    return records


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def mlflow_runs():
    from mlflow import MlflowClient

    client = MlflowClient()
    return client, client.search_runs([client.get_experiment_by_name("dtrain").experiment_id])


def mlflow_curve(tag):
    client, (tracked,) = mlflow_runs()
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(tracked.info.run_id, tag))


def assert_curve(points, tag):
    """`points` has each step of metrics.jsonl once, with its value."""
    reports = [report for report in metrics() if tag in report]
    assert [step for step, _ in points] == [report["step"] for report in reports]
    assert [value for _, value in points] == pytest.approx([report[tag] for report in reports])


@pytest.mark.processes  # W&B starts one
def test_a_run_that_dies_and_does_steps_again_stays_one_tracked_run_with_each_step_once(monkeypatch):
    settings = SHORT | {"tracker": ["wandb", "mlflow"]}
    cue(monkeypatch, [11, 0, "raise"])
    with pytest.raises(ZeroDivisionError):
        train(**settings)
    assert saved()["step"] == 6
    assert mlflow_curve("train/loss")[-1][0] == 10
    assert mlflow_runs()[1][0].info.status == "FAILED"
    result = train(**settings)

    records = wandb_records()
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    for tag in ("train/loss", "val/top1", "epoch"):
        assert_curve(mlflow_curve(tag), tag)
        assert_curve([(row["_step"], row[tag]) for row in rows if tag in row], tag)

    client, (tracked,) = mlflow_runs()
    assert (tracked.info.run_name, tracked.info.status) == ("run", "FINISHED")
    assert tracked.data.params["batch_size"] == "8"
    assert mlflow_curve("test/top1") == [(12, result.test["top1"])]
    assert [file.path for file in client.list_artifacts(tracked.info.run_id, "train")] == ["train/samples-0.png"]

    assert len({record.run.run_id for record in records if record.HasField("run")}) == 1
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [1, 0]
    assert as_dict(item for record in records for item in record.config.update)["batch_size"] == 8
    assert as_dict(item for record in records for item in record.summary.update)["test/top1"] == result.test["top1"]
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/images/train/*.png"))) == 1
    assert "val/confusion-12.png" in [file.path for file in client.list_artifacts(tracked.info.run_id, "val")]
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/images/val/confusion*.png"))) == 1
    assert not any(record.environment.args for record in records)

    train(**settings, fresh=True)
    assert len(mlflow_runs()[1]) == 2
    assert len({record.run.run_id for record in wandb_records() if record.HasField("run")}) == 2


@pytest.mark.processes
def test_a_probes_report_at_step_0_reaches_the_services():
    train(**SHORT, tracker=["wandb", "mlflow"], probe=True)
    rows = [as_dict(record.history.item) for record in wandb_records() if record.HasField("history")]
    assert metrics()[0]["step"] == 0
    assert_curve(mlflow_curve("val/top1"), "val/top1")
    assert_curve([(row["_step"], row["val/top1"]) for row in rows if "val/top1" in row], "val/top1")


def test_a_tracker_that_is_added_later_gets_the_earlier_reports_and_odd_scores(monkeypatch):
    parts = {"metric": {"odd (%)": lambda outputs, labels: math.nan}}
    cue(monkeypatch, [7, 0, "SIGUSR1"])
    assert train(parts, **SHORT).status == "interrupted"
    train(parts, **SHORT, tracker="mlflow")
    assert_curve(mlflow_curve("train/loss"), "train/loss")
    (odd,) = [key for key in mlflow_runs()[1][0].data.metrics if key.startswith("val/odd")]
    assert [(step, math.isnan(value)) for step, value in mlflow_curve(odd)] == [(6, True), (12, True)]


def test_an_outage_leaves_training_alone_and_its_gap_is_filled(monkeypatch, logged):
    def break_and_repair(report):
        if report.step == 2:
            wait_until(lambda: list(Path("store").glob("*/*/metrics/speed/data_wait_share")))
            Path("store").rename("away")
            Path("store").touch()
        if report.step == 8:
            wait_until(lambda: "--tracker mlflow failed" in logged())
            Path("store").unlink()
            Path("away").rename("store")

    monkeypatch.setattr(mirror, "RETRY_SECONDS", 1000)
    train({"callbacks": [break_and_repair]}, **SHORT, tracker="mlflow")
    assert_curve(mlflow_curve("train/loss"), "train/loss")
    train(**SHORT, out="untracked")
    assert_same_run("run", "untracked")


@pytest.mark.processes
def test_a_silent_server_and_a_missing_login_do_not_stop_training(monkeypatch, logged):
    monkeypatch.setattr(mirror, "PATIENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", address)
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        monkeypatch.setenv("WANDB_BASE_URL", address)
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("NETRC", "no-such-file")
        monkeypatch.delenv("WANDB_API_KEY", raising=False)
        assert train(**SHORT, tracker="wandb,mlflow").status == "finished"
        assert "--tracker mlflow does not answer" in logged()
    wait_until(lambda: {"dtrain-wandb", "dtrain-mlflow"}.isdisjoint(thread.name for thread in threading.enumerate()))
    assert "Run `wandb login`" in logged()


def test_a_missing_library_is_refused_with_its_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(UserError, match="pip install mlflow"):
        train(tracker="mlflow")
    assert not Path("run").exists()
