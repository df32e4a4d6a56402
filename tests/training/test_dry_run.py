"""`--dry-run` says what a run needs, and builds, fetches and writes nothing."""

import os
import re
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
from support.hub_models import save_timm
from support.runs import NETS, tiny_flags, train
from support.slurm import submit

from dtrain.cli import main
from dtrain.errors import UserError

# No machine has the memory for its 12 TB of weights.
HUGE = """
from torch import nn
def net(num_classes):
    stem = [nn.AdaptiveAvgPool2d(1000), nn.Flatten()]
    return nn.Sequential(*stem, nn.Linear(3 * 10**6, 10**6, bias=False), nn.Linear(10**6, num_classes))
"""
UNITS = {"B": 1, "KB": 1e3, "MB": 1e6, "GB": 1e9, "TB": 1e12}


@pytest.fixture
def dry_run(capsys):
    def said(**settings):
        assert main.run(["--dry-run", *tiny_flags(**settings)]) == 0
        return capsys.readouterr().out

    return said


def size_after(words, said):
    number, unit = re.search(rf"{words} ([\d.]+)(\w+)", said).groups()
    return float(number) * UNITS[unit]


def test_a_model_that_fits_in_no_memory_is_described_for_the_ranks_of_its_job(capsys):
    Path("huge.py").write_text(HUGE)
    words = ["--dry-run", "--nodes", "4"]
    submit(*words, model="huge.py:net", optimizer="adamw", ema=0.9, shard_optimizer=True, micro_batch_size=2)
    said = capsys.readouterr().err
    assert "each of 4 rank(s): 6 of the 24 samples in a step, in 3 micro-batches" in said
    sizes = [size_after(words, said) for words in ("weights", "gradients", "optimizer", "average", "Checkpoint:")]
    assert sizes == pytest.approx([12e12, 12e12, 2 * 12e12 / 4, 12e12, 4 * 12e12], rel=0.02)


def test_it_writes_no_file_and_not_even_a_table_of_digests(dry_run, photos):
    said = dry_run(data=photos, image_size=16)
    assert "48 train, 15 val" in said and "6 steps" in said
    assert [path for path in Path().rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("settings", [{"optimizer": "adamw", "ema": 0.9}, {"train_blocks": 1}, {"lora": 16}], ids=str)
def test_the_checkpoints_size_is_that_of_the_file(dry_run, settings):
    train(model="timm/test_vit", model_args="embed_dim=192", image_size=32, steps=1, max_samples=24, out="parent")
    settings = {"model": None, "pretrained": "parent", "optimizer": "sgd", "steps": 1, "max_samples": 24} | settings
    said = dry_run(**settings)
    main.run(tiny_flags(**settings))
    assert size_after("Checkpoint:", said) == pytest.approx(Path("run/checkpoints/last.pt").stat().st_size, rel=0.05)


def test_a_stored_run_is_said_to_continue_only_if_it_has_steps_left(dry_run):
    settings = {"schedule": "constant", "warmup_steps": 0}
    train(steps=2, **settings)
    finished, longer = dry_run(steps=2, **settings), dry_run(steps=3, **settings)
    assert "already finished" in finished and "continues" not in finished and "command trains" not in finished
    assert "It continues run, from step 2." in longer and "command trains" in longer

    stalling = {"model": f"{NETS}:plain", "lr": 1e-30, "val_every": 1, "out": "stalled"}
    assert train(patience=1, **stalling).steps_now == 2
    assert "already finished" in dry_run(patience=1, **stalling)
    assert "It continues stalled, from step 2." in dry_run(patience=2, **stalling)


def test_a_mistake_is_found_without_building_the_model(dry_run):
    Path("huge.py").write_text(HUGE.replace("Pool2d(1000)", "Pool2d(999)"))
    with pytest.raises(UserError, match="fails on 3x32x32 images: a and b must have same reduction dim"):
        dry_run(model="huge.py:net")


@pytest.mark.parametrize(
    ("code", "setting"),
    [
        ("def own(num_classes):\n    return plain(int(torch.tensor(num_classes)))", "model"),
        ("def own(outputs, targets):\n    return outputs[targets > 0].sum()", "loss"),
        ("own = torch.nn.CrossEntropyLoss(weight=torch.ones(10))", "loss"),
    ],
)
def test_code_that_needs_values_is_tried_with_them(dry_run, code, setting):
    Path("helper.py").write_text(NETS.read_text())
    Path("own.py").write_text(f"import torch\nfrom helper import plain\n{code}")
    assert "Checkpoint:" in dry_run(**{setting: "own.py:own"})


def test_only_a_real_submit_fetches_the_weights_and_its_job_needs_no_network(dry_run, photos, tmp_path, monkeypatch):
    published, commit, fetched = tmp_path / "published", "0" * 40, []
    save_timm(published)

    def download(repository, name, revision):
        """As the hub's client does it."""
        fetched.append(name)
        folder = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        files = {"refs/main": commit.encode(), f"snapshots/{commit}/{name}": (published / name).read_bytes()}
        for path, data in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)
        return str(folder / "snapshots" / commit / name)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("dtrain.cluster.submit._queue", lambda slurm, root, task, arguments: sys.exit(root))
    Path("names.txt").write_text("\n".join(sorted(os.listdir(photos / "train"))))
    settings = {"model": "hf/a/student", "teacher": "hf/a/teacher", "teacher_classes": "names.txt", "data": photos}
    settings |= {"steps": 1, "out": None}

    dry_run(**settings)
    assert fetched == ["config.json"] * 2
    with pytest.raises(SystemExit) as queued:
        submit("--local", **settings)
    assert fetched == ["config.json"] * 2 + ["model.safetensors"] * 2
    assert train(**settings).out.absolute() == queued.value.code
    assert len(fetched) == 4


def test_submit_fetches_the_default_backbone_and_a_dry_run_does_not(dry_run, photos, monkeypatch):
    fetched = []
    monkeypatch.setattr("dtrain.models.fetching.from_hub", lambda repository, *arguments: fetched.append(repository))
    monkeypatch.setattr("dtrain.cluster.submit._queue", lambda *arguments: sys.exit())
    assert "dinov2" in dry_run(model=None, data=photos)
    assert fetched == []
    with pytest.raises(SystemExit):
        submit("--local", model=None, data=photos)
    assert fetched == ["timm/vit_small_patch14_dinov2.lvd142m"]
