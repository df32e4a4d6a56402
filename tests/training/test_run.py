"""Whole runs in this process."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import nets
from support.images import write_folder
from support.runs import (
    NETS,
    TINY,
    assert_same_run,
    command,
    cue,
    curve,
    events,
    metrics,
    saved,
    summary,
    tiny_flags,
    train,
)
from torch import nn

import dtrain
from dtrain.config.recipes import recipe_names
from dtrain.errors import UserError


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("unbroken")).out


def interrupt(monkeypatch, step, **settings):
    cue(monkeypatch, [step, 0, "SIGUSR1"])
    result = train(**settings)
    assert (result.status, result.stopped_by) == ("interrupted", "SIGUSR1")
    return result


def test_the_folder_holds_what_the_docs_say(unbroken):
    found = summary(unbroken)
    assert (found["status"], found["step"], found["epoch"]) == ("finished", 24, 3)
    assert all(found[name].keys() >= {"count", "loss", "top1", "top5"} for name in ("val", "best", "test"))
    assert found["starts"][0].keys() >= {"command", "git_commit", "versions", "hosts", "devices"}
    assert [line["step"] for line in metrics(unbroken)] == [3, 6, 8, 9, 12, 15, 16, 18, 21, 24]
    assert saved(unbroken)["model"].keys() == nets.Tiny(10).state_dict().keys()
    tags = {
        "train/loss",
        "train/top1",
        "train/lr",
        "train/grad_norm",
        "val/loss",
        "val/top1",
        "test/top1",
        "train/samples",
    }
    tags |= {"speed/images_per_second", "speed/data_wait_share", "config/text_summary"}
    assert tags <= set(events(unbroken / "tensorboard").Tags()["tensors"])


def test_the_same_command_on_a_finished_run_only_gives_the_result(unbroken, capsys):
    before = (unbroken / "summary.json").read_bytes()
    result = dtrain.train(dtrain.Config(recipe=unbroken / "config.toml", out=unbroken))
    assert (result.status, result.test, result.steps_now) == ("finished", summary(unbroken)["test"], 0)
    assert "already finished" in capsys.readouterr().out and (unbroken / "summary.json").read_bytes() == before


def test_a_signal_finishes_the_step_and_loses_nothing(unbroken, monkeypatch):
    handler_before = signal.getsignal(signal.SIGINT)  # a shell has its background jobs ignore this signal
    cue(monkeypatch, [4, 0, "SIGTERM"], ["eval", 0, "SIGINT"], [11, 0, "SIGUSR1"], [23, 0, "SIGUSR2"])
    # Mid-epoch, inside a validation, and in the very last step.
    for step, name in ((5, "SIGTERM"), (8, "SIGINT"), (12, "SIGUSR1"), (24, "SIGUSR2")):
        assert train().stopped_by == name
        assert (summary()["status"], saved()["step"]) == ("interrupted", step)
    train()
    assert_same_run("run", unbroken)
    assert signal.getsignal(signal.SIGINT) is handler_before


def test_the_epochs_running_averages_survive_a_resume(unbroken, monkeypatch):
    def averages(folder):
        return [
            re.sub(r"[\d,]+ images/s.*", "", line)
            for line in Path(folder, "log.txt").read_text().splitlines()
            if "images/s" in line
        ]

    interrupt(monkeypatch, 12)
    train(workers=0, eval_batch_size=24)
    assert averages("run") == averages(unbroken)


def test_a_time_budget_stops_like_a_signal():
    assert train(time_budget=0.001).stopped_by == "the time budget"
    assert saved()["step"] == 1


def test_a_time_budget_shorter_than_a_validation_still_ends_the_run():
    statuses = [train(time_budget=0.001, steps=2, val_every=1).status for _ in range(6)]
    assert statuses[-1] == "finished"


def test_saves_come_by_time_too(monkeypatch):
    cue(monkeypatch, [5, 0, "raise"])
    with pytest.raises(ZeroDivisionError):
        train(checkpoint_interval=1e-6)
    assert (saved()["step"], summary()["status"], summary()["error"]) == (
        5,
        "failed",
        "ZeroDivisionError: the cued failure",
    )


def test_a_damaged_checkpoint_falls_back_and_says_so(unbroken, monkeypatch, capsys):
    interrupt(monkeypatch, 13, checkpoint_every=4)
    data = bytearray(Path("run/checkpoints/last.pt").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = bytes(200)
    Path("run/checkpoints/last.pt").write_bytes(data)
    train()
    assert "falling back to step 12" in capsys.readouterr().out
    assert_same_run("run", unbroken)
    for path in Path("run/checkpoints").glob("*.pt"):
        path.write_bytes(b"")
    for _ in range(2):
        with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
            train()


@pytest.mark.processes
def test_a_full_disk_keeps_the_previous_checkpoint(unbroken, monkeypatch, need):
    Path("run/checkpoints").mkdir(parents=True)
    size = (unbroken / "checkpoints/last.pt").stat().st_size * 3 // 2
    mounted = subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "run/checkpoints"], capture_output=True
    )
    need(mounted.returncode == 0, "needs root, to mount a small disk")
    try:
        with pytest.raises(UserError, match=r"No space left on device\. The previous checkpoint is intact"):
            train(checkpoint_every=2)
        assert (os.listdir("run/checkpoints"), saved()["step"]) == (["last.pt"], 2)
        subprocess.run(["mount", "-o", "remount,size=9m", "run/checkpoints"], check=True)
        train()
        assert_same_run("run", unbroken)
    finally:
        subprocess.run(["umount", "-l", "run/checkpoints"], check=True)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb", "muon"])
def test_a_non_finite_step_changes_nothing_and_is_counted(monkeypatch, optimizer):
    cue(monkeypatch, [0, 0, "nan"], [3, 0, "nan"])
    train(steps=6, keep_every=1, optimizer=optimizer)
    before, after = (saved(name=f"milestone-{step:08}.pt") for step in (3, 4))
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    assert all(tensor.isfinite().all() for tensor in saved()["model"].values())
    assert summary()["skipped_steps"] == 2 and all(line["train/loss"] > 0 for line in metrics())


def test_several_non_finite_steps_stop_the_run_and_leave_the_checkpoint(monkeypatch):
    cue(monkeypatch, *([step, 0, "nan"] for step in range(4, 12)))
    with pytest.raises(UserError, match="not finite for 3 steps in a row"):
        train(max_nonfinite=3, checkpoint_every=1)
    assert (saved()["step"], summary()["status"]) == (4, "failed")


def test_early_stopping_keeps_its_count_and_the_test_uses_the_best_weights(monkeypatch):
    settings = {"epochs": 20, "patience": 2, "best_by": "loss", "val_every": 3, "lr": 30, "schedule": "constant"}
    expected = train(out="unbroken", **settings)
    assert expected.step == expected.best["step"] + 6 < 160
    interrupt(monkeypatch, expected.step - 2, **settings)
    train(**settings)
    assert_same_run("run", "unbroken")
    images, labels = next(iter(dtrain.Loader("shapes", 192, False, split="test", max_samples=192, device="cpu")))
    loss = nn.functional.cross_entropy(dtrain.load_model("run").model(images), labels)
    assert expected.test["loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_any_change_makes_a_new_default_folder_but_moving_the_data_does_not(tmp_path):
    write_folder(tmp_path / "a", 8, size=(16, 16))
    shutil.copy(NETS, "mine.py")
    settings = {"out": None, "data": "a", "model": "mine.py:Tiny", "epochs": 1}
    first = train(**settings).out
    assert first.name.startswith("Tiny-a-")
    os.rename("a", "b")
    settings["data"] = "b"
    assert train(**settings, workers=0, precision="bf16", micro_batch_size=8, log_every=1).out == first
    others = [train(**settings, lr=0.01).out]
    os.rename("b/ant/000.jpg", "b/bee/moved.jpg")
    others.append(train(**settings).out)
    Path("mine.py").write_text(NETS.read_text().replace("Dropout(0.1)", "Dropout(0.2)"))
    assert len({first, *others, train(**settings).out}) == 4


def test_a_named_folder_refuses_a_change_and_fresh_moves_it_aside():
    train(steps=2)
    with pytest.raises(UserError, match=r"(?s)--lr: 0\.1 -> 0\.2.*--fresh.*--resume-from"):
        train(steps=2, lr=0.2)
    with pytest.raises(UserError, match="changes the schedule of steps already done"):
        train(steps=5)
    assert summary()["status"] == "finished"
    train(steps=3, fresh=True)
    assert (saved()["step"], saved("run.old-1")["step"]) == (3, 2)


def test_a_run_may_grow_if_its_schedule_so_far_stands():
    train(out="unbroken", schedule="constant", epochs=2)
    train(schedule="constant", epochs=1)
    train(schedule="constant", epochs=2)
    assert_same_run("run", "unbroken")


@pytest.mark.parametrize("optimizer", ["sgd", "lamb", "muon"])
def test_a_branch_takes_the_full_state_and_its_own_settings(optimizer):
    train(out="parent", keep_every=10, optimizer=optimizer, steps=13)
    settings = {"resume_from": "parent/checkpoints/milestone-00000010.pt", "optimizer": optimizer, "steps": 13}
    train(**settings)
    torch.testing.assert_close(saved()["model"], saved("parent")["model"], rtol=0, atol=0)
    assert curve("run", "train/loss")[0] == 12
    train(out="other", lr=0.0, weight_decay=0, **settings)
    assert torch.equal(
        saved("other")["model"]["head.weight"], saved("parent", "milestone-00000010.pt")["model"]["head.weight"]
    )


@pytest.mark.slow
def test_a_run_continues_with_or_without_compilation_and_compiles_once(monkeypatch, capsys):
    settings = {"model": f"{NETS}:plain", "max_samples": 100, "steps": 6}
    train(out="unbroken", **settings)
    train(time_budget=0.001, **settings)
    with torch._dynamo.config.patch(error_on_recompile=True):
        train(compile=True, **settings)
    assert "compile False -> True" in capsys.readouterr().out
    torch.testing.assert_close(saved()["model"], saved("unbroken")["model"], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_learns_and_resumes(monkeypatch, precision):
    settings = {"precision": precision, "steps": 10, "max_samples": 48}
    train(out="unbroken", **settings)
    interrupt(monkeypatch, 4, **settings)
    train(**settings)
    assert_same_run("run", "unbroken")
    assert metrics()[-1]["train/loss"] < metrics()[0]["train/loss"]
    assert bool(saved()["scaler"]) == (precision == "fp16")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"batch_size": 193}, "larger than the training set"),
        ({"batch_size": 1}, "batch norm needs 2"),
        ({"micro_batch_size": 1}, "--micro-batch-size 1"),
        ({"steps_per_epoch": 9}, "would repeat samples"),
        ({"model": "alexnet"}, "fails on 3x32x32 images"),
        ({"model": "resnet9", "model_args": ["wide=3"]}, "unexpected keyword argument 'wide'"),
        ({"model": f"{NETS}:tiny"}, "Did you mean Tiny"),
        ({"num_classes": 5}, "the head has 5 classes"),
        ({"out": "/proc/run"}, "Choose another --out"),
    ],
)
def test_bad_input_is_refused_before_training(settings, message):
    with pytest.raises(UserError, match=message):
        train(**settings)
    assert not summary()


def test_running_out_of_memory_suggests_micro_batches(monkeypatch):
    cue(monkeypatch, [1, 0, "hog"])
    with pytest.raises(UserError, match="--micro-batch-size"):
        train()


@pytest.mark.processes
def test_a_dead_worker_ends_the_run(monkeypatch, photos):
    cue(monkeypatch, [1, 0, "kill a worker"])
    words = tiny_flags(data=photos, image_size=16, epochs=50, workers=2, worker_type="processes")
    done = subprocess.run(command(0, *words), capture_output=True, text=True, timeout=200)
    assert done.returncode == 2 and "A loader worker died" in done.stderr


def test_unreadable_images_are_counted_once_and_listed(tmp_path):
    write_folder(tmp_path / "d/train", 8, size=(16, 16))
    write_folder(tmp_path / "d/val", 3, size=(16, 16), seed=1)
    for path in ("d/train/bee/002.jpg", "d/val/cat/001.jpg"):
        Path(path).write_bytes(b"")
    with pytest.raises(UserError, match="2 images are unreadable, more than --max-bad-samples 1"):
        train(data="d", max_bad_samples=1)
    assert train(data="d", max_bad_samples=2).val["count"] == 8
    assert sorted(summary()["bad_samples"]) == [str(tmp_path / p) for p in ("d/train/bee/002.jpg", "d/val/cat/001.jpg")]


def test_a_validation_fraction_gets_the_evaluation_transform(tmp_path):
    write_folder(tmp_path / "d", 16)
    train({"model": nets.plain(3)}, data="d", val_fraction=0.25, image_size=16, lr=0.0)
    assert len({(line["val/count"], line["val/loss"]) for line in metrics() if "val/loss" in line}) == 1
    assert summary()["val"]["count"] == 12


def test_every_part_may_come_from_python_or_from_a_file():
    Path("mine.py").write_text(
        "import torch, torchvision.transforms as T\n"
        "from PIL import Image\n"
        "def data(split): return [(Image.new('RGB', (9, 9), (9 * n, len(split), 200 * (n % 2))), n % 2)"
        " for n in range(24)]\n"
        "def transform(): return T.ColorJitter(0.3)\n"
        "def loss(output, target): return torch.nn.functional.cross_entropy(output, target, reduction='none')\n"
        "def optimizer(parameters, lr): return torch.optim.RMSprop(parameters, lr)\n"
        "def errors(output, target): return (output.argmax(1) != target).float().mean()\n"
        "def model(num_classes): torch.manual_seed(0); return torch.nn.Sequential(torch.nn.Flatten(), "
        "torch.nn.Linear(243, 2))\n"
    )
    names = {name: f"mine.py:{name}" for name in ("data", "transform", "loss", "optimizer", "model")}
    expected = train(out="file", metric="mine.py:errors", **names)
    exec(Path("mine.py").read_text(), mine := {})
    parts = {name: mine[name] for name in ("loss", "optimizer")} | {"metric": mine["errors"], "model": mine["model"](2)}
    parts |= {
        "data": {split: mine["data"](split) for split in ("train", "val", "test")},
        "transform": mine["transform"](),
    }
    assert train(parts).test == expected.test
    assert expected.test["errors"] == pytest.approx(1 - expected.test["top1"] / 100)


@pytest.mark.slow
def test_six_channels_and_float_targets_learn_what_needs_both_images():
    def pairs(count, seed):
        levels = np.random.default_rng(seed).integers(0, 256, (count, 2))
        return [
            (tuple(np.full((12, 12, 3), v, np.uint8) for v in pair), float(pair[0] - pair[1]) / 64 + 0.01)
            for pair in levels
        ]

    settings = {
        "model": "resnet9",
        "model_args": ["width=4"],
        "max_samples": None,
        "batch_size": 64,
        "epochs": 12,
        "lr": 0.05,
    }
    result = train({"data": (pairs(512, 0), pairs(128, 1))}, augment="none", workers=0, **settings)
    assert result.best["mae"] < 0.25  # one image alone cannot do better than 1


NARROWER = {
    "airbench": {"widths": [4, 4, 4]},
    "resnet9": {"width": 4},
    "resnet50": {"width_per_group": 2},
    "timm/resnet50": {"layers": [1, 1, 1, 1], "channels": [8, 8, 8, 8]},
    "timm/vit_small_patch14_dinov2.lvd142m": {"depth": 1, "embed_dim": 24, "patch_size": 16},
    "timm/deit_small_patch16_224": {"depth": 2, "embed_dim": 48},
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", recipe_names())
def test_every_recipe_runs(recipe):
    settings = {"data": "fake", "max_samples": 4, "batch_size": 4, "steps": 2, "image_size": 32, "eval_image_size": 32}
    settings |= {"start_image_size": 24 if recipe == "resnet50-fast" else None, "pretrained": False, "keep_last": 1}
    settings["freeze_backbone"] = False  # the weights are random
    settings["lr"] = 1e-3  # the rates for a batch of a thousand make so narrow a model overflow
    model = dtrain.Config(recipe=recipe).model
    if recipe != "resnet18":
        settings["model_args"] = NARROWER[model]
    result = dtrain.train(dtrain.Config(recipe=recipe, out="run", threads=1, **settings))
    assert (result.status, result.val["count"], summary()["skipped_steps"]) == ("finished", 4, 0)
    shutil.rmtree("run")


@pytest.mark.processes
def test_a_terminal_gets_a_progress_bar(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "150")
    monkeypatch.setenv("NET_STEP_SECONDS", "0.1")
    spawn = "import pty, sys; pty.spawn(sys.argv[1:])"
    shown = subprocess.run(
        [sys.executable, "-c", spawn, *command(0, *tiny_flags())], stdin=subprocess.DEVNULL, capture_output=True
    ).stdout.decode()
    assert "\u2501" in shown and "images/s" in shown and "step_s" not in shown
    assert re.search(r"\d:\d\d:\d\d", shown)  # the time that is left


def test_profile_writes_a_trace():
    train(profile=True, steps=6)
    assert any(
        "conv" in event["name"] for event in json.loads(Path("run/profile/trace.json").read_text())["traceEvents"]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_on_a_gpu_batches_match_the_cpus_and_a_resume_is_bit_identical(photos, monkeypatch, precision):
    for data, settings in ((photos, {"image_size": 32}), ("shapes", {"augment": "padded-crop"})):
        gpu, cpu = (dtrain.Loader(data, 12, device=d, dtype=torch.uint8, cutout=4, **settings) for d in ("cuda", "cpu"))
        torch.testing.assert_close(list(gpu), list(cpu), check_device=False)
    settings = TINY | {"device": "cuda", "deterministic": True, "precision": precision, "mixup": 0.2, "ema": 0.9}
    train(out="unbroken", **settings)
    interrupt(monkeypatch, 10, **settings)
    train(**settings)
    assert_same_run("run", "unbroken")
