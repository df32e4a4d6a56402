"""`dtrain.evaluate`, `dtrain.predict` and `dtrain.export`, and the `Result` that they take."""

import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from PIL import Image
from support import runs
from torch import nn
from torch.utils.data import TensorDataset

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError

SETTINGS = {"image_size": 8, "mean": 0.5, "std": 0.5, "crop_pct": 1, "workers": 0, "batch_size": 8, "steps": 4}


def dataset(count, seed):
    generator = torch.Generator().manual_seed(seed)
    images = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8, generator=generator)
    return TensorDataset(images, torch.arange(count) % 3)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, 3))


def mirrored(image):
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def doubled(outputs, targets):
    return 2 * F.cross_entropy(outputs, targets)


def largest(outputs, labels):
    return outputs.max()


def logits(model, images):
    with torch.no_grad():
        return model((images.flip(3) / 255 - 0.5) / 0.5)


@pytest.fixture
def result():
    """A run whose every part was passed in."""
    torch.manual_seed(0)
    parts = {"model": linear(), "data": dataset(48, 0), "eval_transform": mirrored, "loss": doubled, "metric": largest}
    return runs.train(parts, val_fraction=0.25, lr=0.01, **SETTINGS)


def test_a_result_brings_the_objects_of_its_run(result):
    scores = dtrain.evaluate(result)
    assert {key: scores[key] for key in ("count", "loss", "top1", "largest")} == pytest.approx(
        {key: result.best[key] for key in ("count", "loss", "top1", "largest")}
    )
    assert [scores["top1_low"], scores["top1_high"]] == result.intervals["best"]["top1"]
    assert Path("run/eval/val/confusion.png").is_file()


def test_a_folder_takes_the_objects_again_and_leaves_them_as_they_are(result):
    new, blank = dataset(30, 1), linear()
    before = blank[1].weight.clone()
    scores = dtrain.evaluate("run", new, model=blank, eval_transform=mirrored, loss=doubled, metric="f1", workers=0)
    outputs, labels = logits(result.model, new.tensors[0]), new.tensors[1]
    assert scores["top1"] == pytest.approx(100 * (outputs.argmax(1) == labels).double().mean().item())
    assert scores["loss"] == pytest.approx(doubled(outputs, labels).item(), rel=1e-4)
    assert "f1" in scores and blank.training and torch.equal(blank[1].weight, before)

    with pytest.raises(UserError, match="model was passed in from Python"):
        dtrain.evaluate("run", new, eval_transform=mirrored)
    with pytest.raises(UserError, match="goes after it, as model="):
        dtrain.evaluate(blank, new)


def test_the_training_data_passed_again_gives_its_held_out_part(result):
    assert dtrain.evaluate(result, dataset(48, 0))["count"] == 12
    assert len(dtrain.predict(result, split="val")) == 12


def test_predict_takes_datasets_images_and_paths_and_prints_nothing(result, capsys):
    new = dataset(5, 2)
    images = [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in new.tensors[0]]
    paths = [f"{4 - place}.png" for place in range(5)]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    chances, classes = logits(result.model, new.tensors[0]).softmax(1).max(1)

    capsys.readouterr()
    for data, keys in ((new, "01234"), (new.tensors[0], "01234"), (images, "01234"), (paths, paths), (images[0], "0")):
        rows = dtrain.predict(result, data, workers=0)
        assert [row["key"] for row in rows] == list(keys)
        assert [int(row["classes"][0]) for row in rows] == classes[: len(keys)].tolist()
        assert [row["probabilities"][0] for row in rows] == pytest.approx(chances[: len(keys)].tolist(), rel=1e-4)
    assert capsys.readouterr().out == ""
    with pytest.raises(UserError, match="one image or several"):
        dtrain.predict(result, new.tensors[0][0])


def test_a_model_that_was_passed_in_is_exported_and_loaded(result):
    path = dtrain.export(result)
    torch.testing.assert_close(safetensors.torch.load_file(path), dict(result.model.state_dict()))
    model, transform, _ = dtrain.load_model(result)
    image = dataset(1, 3).tensors[0]
    torch.testing.assert_close(model(transform(image[0])[None]), logits(result.model, image))


def test_a_timm_model_that_was_passed_in_becomes_a_hub_folder():
    import timm

    model = timm.create_model("test_resnet", num_classes=3)
    result = runs.train({"model": model, "data": dataset(16, 0)}, pretrained=False, **SETTINGS | {"image_size": 32})
    folder = dtrain.export(result, format="hub")
    torch.testing.assert_close(
        timm.create_model(f"local-dir:{folder}", pretrained=True).state_dict(), model.state_dict()
    )


def test_the_functions_return_what_the_commands_print(photos, capsys):
    runs.train(data=str(photos), image_size=24, steps=1, workers=0)
    capsys.readouterr()
    main.run(["eval", "run", "--json", "--workers", "0"])
    assert json.loads(capsys.readouterr().out) == dtrain.evaluate(Path("run"), workers=0)
    main.run(["predict", "run", "--data", str(photos), "--format", "jsonl", "--workers", "0"])
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == dtrain.predict("run", photos, workers=0)


def test_a_run_whose_model_was_passed_in_points_to_its_result(logged):
    runs.train({"model": linear(), "data": dataset(16, 0)}, **SETTINGS)
    assert "Next: dtrain.predict(result, " in logged()


def test_a_result_prints_in_a_few_lines(result):
    first, best = repr(result).splitlines()
    assert first == "Result: finished at step 4, in run"
    assert f"top1 {result.best['top1']:.2f} (95% interval " in best


def test_the_paths_that_a_glob_yields_are_predicted(photos):
    result = runs.train(data=photos, image_size=16, steps=1, workers=0)
    rows = dtrain.predict(result, photos.glob("val/*/*"), workers=0)
    assert [row["key"] for row in rows] == [str(path) for path in photos.glob("val/*/*")]


def test_a_result_whose_folder_now_holds_another_run_is_refused():
    first = runs.train(steps=1, workers=0)
    second = runs.train(steps=1, workers=0, lr=0.5, fresh=True)
    with pytest.raises(UserError, match=r"another run .* run\.old-1"):
        dtrain.evaluate(first)
    assert dtrain.evaluate("run.old-1", workers=0)["loss"] == pytest.approx(first.best["loss"])
    assert dtrain.evaluate(second, workers=0)["loss"] == pytest.approx(second.best["loss"])


@pytest.mark.parametrize("column", ["patient", "ward"])
def test_new_images_of_a_group_that_was_trained_on_are_refused(photos, column):
    def manifest(name, split, groups):
        images = sorted((photos / split).glob("*/*"))
        rows = (f"{image},{image.parent.name},{groups[place % len(groups)]}\n" for place, image in enumerate(images))
        Path(name).write_text(f"path,label,{column}\n" + "".join(rows))
        return name

    named = {} if column == "patient" else {"group_field": column}  # a known title needs no flag
    result = runs.train(data=manifest("old.csv", "train", "abcd"), image_size=24, steps=1, workers=0, **named)
    with pytest.raises(UserError, match=r"trained on 1 group\(s\) .*: c\. "):
        dtrain.evaluate(result, manifest("new.csv", "val", "xyc"), workers=0)
    assert dtrain.evaluate(result, "new.csv", group_field="ignore", workers=0)["count"] == 15
    assert dtrain.evaluate(result, manifest("apart.csv", "val", "xyz"), workers=0)["groups"] == 3
