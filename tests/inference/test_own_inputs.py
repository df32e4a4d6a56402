"""No command replaces its own input."""

import shutil
from pathlib import Path

import pytest
from support.images import write_folder
from support.runs import train

from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.runs.own_inputs import refuse_to_replace

SHORT = {"steps": 1, "batch_size": 2, "max_samples": 2, "model": "resnet9", "model_args": ["width=4"], "workers": 0}
SETTINGS = {
    "data": "photos",
    "val_data": "shards/val-{0..1}.tar",
    "test_data": "all.zip/test",
    "classes": "names.csv",
    "model": "./net",
    "teacher": "large/checkpoints/best.pt",
    "metric": ("f1", "own.py:score"),
}
INPUTS = [
    *("photos/cat/1.png", "photos/metadata.csv", "shards/val-1.tar", "all.zip", "names.csv", "net/config.json"),
    *(
        "net/model.safetensors",
        "large/checkpoints/best.pt",
        "large/checkpoints/last.pt",
        "large/metrics.jsonl",
        "own.py",
    ),
]
OUTPUTS = ["photos/labels.csv", "net/model.onnx", "large/export/model.safetensors", "large/model.safetensors", "a.csv"]


def test_inputs_are_told_from_earlier_outputs_beside_them():
    for path in map(Path, INPUTS + OUTPUTS):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    Path("link").symlink_to("photos")

    for name in [*INPUTS, "link/metadata.csv", "net/../names.csv"]:
        with pytest.raises(UserError, match="is an input"):
            refuse_to_replace([Path(name)], SETTINGS)
    refuse_to_replace(map(Path, OUTPUTS), SETTINGS)


def test_each_command_leaves_the_runs_inputs_as_they_are(tmp_path):
    write_folder(tmp_path / "photos", 2, ["ant", "bee"])
    Path("samples.csv").write_text("ant\nbee\n")
    settings = SHORT | {"data": "photos", "classes": "samples.csv", "image_size": 16}
    train(**settings, out="first")
    main.run(["export", "first", "--out", "first.safetensors"])
    train(**settings, pretrained="first.safetensors")
    shutil.copy("run/checkpoints/last.pt", "copy.pt")

    for command in [
        "export run --out first.safetensors",
        "export copy.pt --format torch --out copy.pt",
        "predict run --data photos --out samples.csv",
        "predict run --data photos --out run/metrics.jsonl",
        "replay run --step 1 --out .",
    ]:
        with pytest.raises(UserError, match="is an input"):
            main.run(command.split())
    for parent in ("pretrained", "teacher"):
        with pytest.raises(UserError, match="is an input"):
            train(**settings, **{parent: "run"}, fresh=True)
    assert not Path("run.old-1").exists()


def test_eval_and_compare_leave_a_class_list_of_their_own_files_name(tmp_path):
    write_folder(tmp_path / "photos", 4, ["ant", "bee"])
    for name in ("per_class.csv", "out_of_fold.csv"):
        Path(name).write_text("ant\nbee\n")
    for fold in (0, 1):
        train(**SHORT, data="photos", classes="out_of_fold.csv", image_size=16, folds=2, fold=fold, out=f"runs/{fold}")

    for command in ("eval runs/0 --classes per_class.csv --out .", "compare runs --out-of-fold --out ."):
        with pytest.raises(UserError, match="is an input"):
            main.run(command.split())
