"""A user's own learning-rate schedule, and callbacks."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import runs
from support.own_steps import meddle
from support.runs import assert_same_run, cue, metrics, saved, tiny_flags

from dtrain.cli import main
from dtrain.errors import UserError

train = partial(runs.train, max_samples=32, batch_size=4, workers=0)  # 8 steps an epoch


def falling(step, total_steps):
    return 1 - step / total_steps


def inverse_root(step, total_steps):
    return 1 / np.sqrt(step + 1)


def rates():
    return [report["train/lr"] for report in metrics()]


def test_a_schedule_scales_the_peak_rate_from_step_0():
    train({"schedule": falling}, steps=4, lr=0.2, log_every=1)
    assert rates() == pytest.approx([0.2, 0.15, 0.1, 0.05])
    assert saved()["optimizer"]["param_groups"][0]["lr"] == pytest.approx(0.05)


def test_a_warm_up_multiplies_a_schedule_from_a_file():
    Path("rate.py").write_text("def falling(step, total_steps):\n    return 1 - step / total_steps\n")
    main.run(tiny_flags(schedule="rate.py:falling", steps=5, warmup_steps=4, lr=0.2, log_every=1))
    assert rates() == pytest.approx([0.2 * 1 / 4, 0.16 * 2 / 4, 0.12 * 3 / 4, 0.08, 0.04])


def test_a_run_with_a_schedule_resumes_exactly_and_only_with_that_schedule(monkeypatch):
    train({"schedule": inverse_root}, out="unbroken")
    cue(monkeypatch, [9, 0, "SIGUSR1"])
    assert train({"schedule": inverse_root}).status == "interrupted"
    with pytest.raises(UserError, match="--schedule"):
        train({"schedule": falling})
    train({"schedule": inverse_root})
    assert_same_run("run", "unbroken")


def test_a_run_can_be_extended_if_its_schedule_does_not_depend_on_its_length():
    train({"schedule": inverse_root}, out="unbroken")
    train({"schedule": inverse_root}, epochs=1)
    assert train({"schedule": inverse_root}).steps_now == 16
    assert_same_run("run", "unbroken")

    train({"schedule": falling}, epochs=1, out="falling")
    with pytest.raises(UserError, match="changes the schedule of steps already done"):
        train({"schedule": falling}, out="falling")


@pytest.mark.parametrize("factor", [-0.1, math.nan, math.inf, None, "1", [1], torch.ones(2), np.ones(2)], ids=repr)
def test_a_bad_factor_late_in_the_run_is_refused_before_training(factor):
    with pytest.raises(UserError, match=r"--schedule returned .* for step 20"):
        train({"schedule": lambda step, total_steps: factor if step >= 20 else 1})
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"schedule": lambda step: 1}, r"must be a function of \(step, total_steps\)"),
        ({"callbacks": [lambda model, step: None]}, r"must be a function of \(report\)"),
        ({"callbacks": ["file.py:f"]}, r"str must be a function of \(report\)"),
    ],
)
def test_a_function_with_other_arguments_is_refused(parts, message):
    with pytest.raises(UserError, match=message):
        train(parts)


def test_a_callback_gets_each_report():
    reports, modes = [], []
    result = train({"callbacks": [reports.append, lambda report: modes.append(report.model.training)]}, epochs=2)
    assert [report.step for report in reports] == [3, 6, 8, 9, 12, 15, 16]
    assert [report.epoch for report in reports] == [0, 0, 0, 1, 1, 1, 1]
    assert [report.step for report in reports if report.ends_epoch] == [8, 16]
    assert [report.step for report in reports if "val/top1" in report.values] == [8, 16]
    assert [report.values["train/loss"] for report in reports] == [line["train/loss"] for line in metrics()]
    assert reports[-1].model is result.model
    assert reports[-1].out == result.out
    assert not any(modes)


def test_a_callback_cannot_change_the_run_or_what_the_next_callback_gets():
    reports = []
    train(ema=0.9, out="alone")
    train({"callbacks": [meddle, reports.append]}, ema=0.9)
    assert_same_run("run", "alone")
    assert "train/loss" in reports[-1].values


def test_a_callback_sees_the_weights_of_its_step():
    train({"callbacks": [lambda report: torch.save(report.model.state_dict(), "seen.pt")]}, steps=4)
    torch.testing.assert_close(torch.load("seen.pt", weights_only=True), saved()["model"], rtol=0, atol=0)


def test_callbacks_from_files_run_in_order_and_a_class_keeps_its_state():
    Path("mine.py").write_text(
        "class Counter:\n"
        "    calls = 0\n"
        "    def __call__(self, report):\n"
        "        self.calls += 1\n"
        "        (report.out / 'note.txt').write_text(f'{self.calls} calls')\n"
        "def sign(report):\n"
        "    note = report.out / 'note.txt'\n"
        "    note.write_text(f'{note.read_text()} by step {report.step}')\n"
    )
    main.run([*tiny_flags(epochs=1), "--callback", "mine.py:Counter", "--callback", "mine.py:sign"])
    assert Path("run/note.txt").read_text() == "3 calls by step 8"
