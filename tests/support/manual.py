"""The files that the manual's reader has, and what each of its examples must give.

A block that is marked `check=NAME` is followed by a call of NAME. It gets the block's variables, and what the block
has `printed`.
"""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score, f1_score, matthews_corrcoef, roc_auc_score

import dtrain
from dtrain.config import recipes
from support.hub_models import save_timm

BACKBONE = "timm/vit_small_patch14_dinov2.lvd142m"
COLOURS = {"dress": (200, 50, 50), "hat": (50, 200, 50), "shirt": (50, 50, 200)}
NEW_PHOTO_CLASS = "hat"


def has_dinov2():
    try:
        huggingface_hub.hf_hub_download(BACKBONE, "model.safetensors")
    except OSError:
        return False
    return True


def make_the_default_backbone_tiny(monkeypatch):
    save_timm("backbone")
    copy = Path(shutil.copytree(recipes.BUILT_IN, "built-in-recipes")).absolute()
    for recipe in copy.glob("*.toml"):
        recipe.write_text(recipe.read_text().replace(BACKBONE, str(Path("backbone").absolute())))
    monkeypatch.setattr(recipes, "BUILT_IN", copy)


def write_the_readers_files(per_class):
    draws = np.random.default_rng(0)

    def photo(path, colour, size=(14, 14)):
        """Noise about a colour: the class is plain to see, and yet each filter resizes it differently."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((colour + draws.integers(-50, 50, (*size, 3))).astype(np.uint8)).save(path, quality=95)
        return path

    for name, colour in COLOURS.items():
        for number in range(per_class):
            photo(f"photos/{name}/{number:03}.jpg", colour)
        for number in range(4):
            photo(f"other-photos/{name}/{number:03}.jpg", colour)
    photo("other-photos/dress/mislabelled.jpg", COLOURS["shirt"])
    photo("new-photos/001.jpg", COLOURS[NEW_PHOTO_CLASS], (18, 24))

    tagged = ["path,tags"]
    for number in range(40):
        is_hazy, has_road = number % 2, number // 2 % 2
        path = photo(f"tagged/{number}.jpg", (50 + 150 * is_hazy, 50 + 150 * has_road, 50))
        tagged.append(f"{path},{' '.join(['haze'] * is_hazy + ['road'] * has_road)}")
    Path("tags.csv").write_text("\n".join(tagged))

    lesions = ["path,label,patient,split"]
    for number in range(48):
        patient = number // 2
        looks_ill = patient % 3 == 0
        label = "malignant" if looks_ill or number == 2 else "benign"  # one is wrong
        path = photo(f"lesions/{number}.jpg", (60, 60, 60) if looks_ill else (200, 150, 150))
        lesions.append(f"{path},{label},p{patient},{'test' if patient >= 18 else 'train'}")
    Path("lesions.csv").write_text("\n".join(lesions))


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def last_checkpoint(run):
    return torch.load(Path(run, "checkpoints/last.pt"), weights_only=True)


# fine-tuning.md


def fine_tuned(_):
    best = summary("runs/photos")["best"]
    assert (best["count"], best["top1"]) == (3, 100)
    assert summary("runs/photos")["step"] > 0


def labelled(_):
    (row,) = rows_of("labels.csv")
    assert (row["key"], row["class_1"]) == ("001.jpg", NEW_PHOTO_CLASS)
    assert row["class_2"] in COLOURS.keys() - {NEW_PHOTO_CLASS}


def loaded(block):
    assert block.printed.split() == [NEW_PHOTO_CLASS]
    assert block.probabilities.max().item() == pytest.approx(float(rows_of("labels.csv")[0]["probability_1"]), abs=0.02)


def probed(_):
    probe = summary("runs/probe")
    assert (probe["step"], probe["best"]["top1"], probe["best"]["knn_top1"]) == (0, 100, 100)


# data.md, images.md and large-data.md


def data_is_sound(block):
    assert "240" in block.printed
    assert all(name in block.printed for name in COLOURS)


def tags(_):
    best = summary("runs/tags")["best"]
    assert (best["average_precision"], best["f1"]) == (100, 100)


def replayed(_):
    batch = torch.load("runs/turned/replay/1/batch.pt", weights_only=True)
    assert batch["images"].shape[1:] == (3, 64, 64)
    brightest_channels = batch["images"].float().mean((2, 3)).argmax(1)
    assert brightest_channels.tolist() == batch["labels"].tolist()
    assert Path("runs/turned/replay/1/batch.png").exists()


def packed(_):
    best = summary("runs/from-shards")["best"]
    assert (best["count"], best["top1"]) == (48, 100)


# training.md


def recipe(_):
    stored = last_checkpoint("runs/first")
    assert (stored["step"], stored["config"]["batch_size"], stored["config"]["model_args"]) == (10, 32, {"width": 8})


def extended(_):
    unbroken = dtrain.train(dtrain.Config(recipe="mine.toml", steps=20, out="runs/unbroken"))
    assert len(summary("runs/first")["starts"]) == 2
    torch.testing.assert_close(last_checkpoint("runs/first")["model"], last_checkpoint(unbroken.out)["model"])


# evaluating.md


def scored(block):
    with np.load("runs/photos/eval/val/samples.npz") as samples:
        assert samples["outputs"].argmax(1).tolist() == samples["labels"].tolist()
    scores = json.loads(block.printed.splitlines()[-1])
    assert (scores["count"], scores["top1"]) == (13, pytest.approx(100 * 12 / 13))
    assert scores["top1_low"] < scores["top1"] < scores["top1_high"]


def embedded(_):
    assert [row["classes"][0] for row in lines_of("labels.jsonl")] == [NEW_PHOTO_CLASS]
    with np.load("val.npz") as arrays:
        assert len(arrays["embeddings"]) == 48
        assert arrays["classes"][arrays["labels"]].tolist() == [key.split("/")[0] for key in arrays["keys"]]


def compared(block):
    assert rows_of("runs/study/compare/mislabelled.csv")[0]["key"] == "lesions/2.jpg"
    joined = rows_of("runs/study/compare/out_of_fold.csv")
    assert sorted(row["key"] for row in joined) == sorted(f"lesions/{number}.jpg" for number in range(36))
    expected = balanced_accuracy_score([row["label"] for row in joined], [row["class_1"] for row in joined])
    assert f"{100 * expected:.2f} (" in block.printed


def tested(_):
    with np.load("runs/final/eval/test/samples.npz") as samples:
        assert set(samples["groups"]) == {f"p{patient}" for patient in range(18, 24)}
        assert roc_auc_score(samples["labels"], np.diff(samples["outputs"])) == 1


def exported(_):
    extra_files = {"dtrain.json": ""}
    torch.export.load("photos.pt2", extra_files=extra_files)
    about = json.loads(extra_files["dtrain.json"])
    assert (about["classes"], about["interpolation"]) == (list(COLOURS), "bicubic")  # not torchvision's default


def export_agrees(block):
    model, transform, _ = dtrain.load_model("runs/photos")
    image = transform("new-photos/001.jpg")
    torch.testing.assert_close(block.prepare(block.photo), image)
    torch.testing.assert_close(block.probabilities, model(image[None]).softmax(1)[0])
    assert block.printed.split() == [NEW_PHOTO_CLASS]


def quantised(block):
    assert "photos.onnx: top-1 100.00" in block.printed
    (logits,) = onnxruntime.InferenceSession("int8.onnx").run(None, {"images": block.images.numpy()})
    assert logits.argmax(1).tolist() == block.labels.tolist()
    assert Path("int8.onnx").stat().st_size < Path("photos.onnx").stat().st_size


# python.md


def from_python(block):
    labels, guesses = [0] * 5 + [1] * 4 + [2] * 4, [0] * 4 + [2] + [1] * 4 + [2] * 4
    assert block.scores["f1"] == pytest.approx(100 * f1_score(labels, guesses, average="macro"))
    assert block.rows[0]["classes"][0] == NEW_PHOTO_CLASS
    torch.testing.assert_close(
        safetensors.torch.load_file("photos.safetensors"), block.result.model.state_dict(), check_device=False
    )


def own_parts(block):
    reports = [line for line in lines_of(block.result.out / "metrics.jsonl") if "train/loss" in line]
    assert block.losses == pytest.approx({line["step"]: line["train/loss"] for line in reports})
    assert [line["train/lr"] for line in reports] == pytest.approx([0.01 / 5**0.5, 0.01 / 10**0.5])


def own_step(_):
    assert lines_of("runs/penalty/metrics.jsonl")[-1]["train/penalty"] > 0


def own_metrics(block):
    dtrain.evaluate(block.result, out="by-sample")
    with np.load("by-sample/samples.npz") as samples:
        labels, guesses = samples["labels"], samples["outputs"].argmax(1)
    assert block.result.best["kappa"] == pytest.approx(cohen_kappa_score(labels, guesses))
    assert block.result.best["mcc"] == pytest.approx(matthews_corrcoef(labels, guesses), abs=1e-5)


def own_loop(block):
    assert Counter(block.seen) == {str(path.relative_to("photos")): 2 for path in Path("photos").glob("*/*")}
    assert block.images.shape == (8, 3, 64, 64)
