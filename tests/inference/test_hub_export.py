"""`export --format hub`. Each export is loaded by running the example in its own card."""

import json
import re
import shutil
from contextlib import chdir
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from PIL import Image
from support import runs
from support.hub_models import save_timm, save_transformers
from support.images import write_folder

import dtrain
from dtrain.cli import main
from dtrain.commands.export.card import _public
from dtrain.errors import UserError

CLASSES = ["<img src=x>", "a`b | [c](d)", "\u732b"]
SHORT = {"steps": 2, "batch_size": 8, "workers": 0, "lr": 0.01, "max_samples": None}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("private") / "animals"
    for seed, split in enumerate(("train", "val", "test")):
        write_folder(root / split, 3, CLASSES, seed=seed)
    return root


def example_in(folder):
    return re.search(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)[1]


def dtrains_probabilities(run, image):
    model, transform, _ = dtrain.load_model(run)
    return model(transform(image)[None]).softmax(1)[0].tolist()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("timm", {"image_size": 48, "eval_image_size": 64, "eval_flip": True}),
        ("timm", {"channels": 1}),
        ("vit", {"image_size": 48, "eval_flip": True}),
        ("clip", {"image_size": 48}),
        ("siglip", {"image_size": 48}),
        ("dinov2", {}),
        ("resnet", {"ema": 0.9}),
        ("torchvision", {"model": "resnet18", "pretrained": False, "image_size": 32}),
    ],
)
def test_the_cards_example_gives_dtrains_probabilities(kind, settings, data):
    if kind != "torchvision":
        save_timm("model") if kind == "timm" else save_transformers(kind, "model")
    runs.train(**SHORT | {"model": "model", "pretrained": True, "data": str(data)} | settings)
    main.run(["export", "run", "--format", "hub", "--out", "hub"])
    image = shutil.copy(min(data.glob("val/*/*")), "hub/image.jpg")
    if kind == "timm":
        with Image.open(image) as photo:
            photo.putalpha(100)
            photo.save(image, "PNG")
    found = {}
    with chdir("hub"):
        exec(example_in("."), found)
    assert [found["classes"][index] for index in range(3)] == CLASSES
    assert found["probabilities"].tolist() == pytest.approx(dtrains_probabilities("run", image), abs=2e-3)
    if kind in ("vit", "clip", "siglip"):  # a pipeline neither resamples the positions nor mirrors
        answers = transformers.pipeline("image-classification", "hub", device="cpu")(image)
        model, transform, _ = dtrain.load_model("run")
        expected = dict(zip(CLASSES, model.forward(transform(image)[None]).softmax(1)[0].tolist(), strict=True))
        assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(expected, abs=2e-3)


def test_a_transformers_model_that_was_passed_in_goes_back_to_transformers(data):
    settings = SHORT | {"data": str(data), "image_size": 32, "lora": 2}
    result = runs.train({"model": save_transformers("vit", "model")}, **settings)
    dtrain.export(result, "hub", format="hub")
    image = shutil.copy(min(data.glob("val/*/*")), "hub/image.jpg")
    answers = transformers.pipeline("image-classification", "hub", device="cpu")(image)
    (row,) = dtrain.predict(result, image, topk=3, workers=0)
    expected = dict(zip(row["classes"], row["probabilities"], strict=True))
    assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pixel_range": (0, 4095)}, "--pixel-range"),
        ({"channels": 1}, "--channels 1"),
        ({"image_size": "32x48"}, "size"),
    ],
)
def test_a_run_that_a_pipeline_cannot_follow_is_not_exported(settings, message, data):
    save_transformers("vit", "model")
    runs.train(**SHORT, model="model", data=str(data), **settings)
    with pytest.raises(UserError, match=f"{message}.*--format onnx"):
        main.run(["export", "run", "--format", "hub", "--out", "hub"])
    assert not Path("hub").exists()


def test_a_multi_label_export_gives_each_tag_its_own_probability(data):
    save_transformers("vit", "model")
    images = sorted(data.glob("train/*/*"))
    tags = ["haze", "haze road", "road"] * 3
    Path("tags.csv").write_text("path,tags\n" + "".join(f"{a},{b}\n" for a, b in zip(images, tags, strict=True)))
    runs.train(**SHORT, model="model", pretrained=True, data="tags.csv", label_field="tags", task="multi-label")
    main.run(["export", "run", "--format", "hub", "--out", "hub"])
    model, transform, classes = dtrain.load_model("run")
    expected = dict(zip(classes, model(transform(images[0])[None]).sigmoid()[0].tolist(), strict=True))
    answers = transformers.pipeline("image-classification", "hub", device="cpu")(str(images[0]))
    assert {answer["label"]: answer["score"] for answer in answers} == pytest.approx(expected, abs=2e-3)


def test_the_card_has_the_results_and_nothing_private(data, tmp_path):
    save_transformers("dinov2", "model")
    Path("mine.py").write_text("def loss(outputs, targets):\n    return outputs.square().mean()\n")
    result = runs.train(**SHORT, model="model", pretrained=True, data=str(data), loss="mine.py:loss", ema=0.9)
    main.run(["export", "run", "--format", "hub"])
    folder = Path("run/export/hub")
    for path in folder.iterdir():
        assert str(tmp_path.parent).encode() not in path.read_bytes()
    card = huggingface_hub.ModelCard.load(folder / "README.md")
    assert card.data.library_name == "transformers"
    assert f"| validation | `loss` | {result.best['loss']:.6g} |" in card.text
    assert f"| test | `loss` | {result.test['loss']:.6g} |" in card.text
    assert "| `--loss` | `mine.py:loss` |" in card.text
    assert "`<img src=x>`, `` a`b | [c](d) ``, `\u732b`" in card.text

    main.run(["export", "run", "--format", "hub", "--no-ema"])  # the scores were of the moving average
    assert "no held-out scores" in (folder / "README.md").read_text()


def test_an_export_for_timm_names_its_validation_data_and_no_local_file(data, tmp_path):
    settings = {"data": str(data / "train"), "val_data": str(data / "test"), "image_size": 32}
    runs.train(**SHORT, **settings, model="timm/test_resnet", model_args={"cache_dir": str(tmp_path)})
    main.run(["export", "run", "--format", "hub", "--out", "hub"])
    assert str(tmp_path) not in Path("hub/config.json").read_text()
    assert "| `--val-data` | `test` |" in Path("hub/README.md").read_text()


@pytest.mark.parametrize("place", ["https://me:pw@host/a.tar?sig=1", "pipe:curl -H 'X: pw' host/a.tar", "/pw/a::/pw/b"])
def test_the_card_shows_no_address(place):
    assert "pw" not in _public(place)


def test_a_model_that_neither_library_builds_is_pointed_to_other_formats(data):
    save_transformers("dinov3", "model")
    for model in ("resnet9", "model"):
        runs.train(**SHORT, model=model, data=str(data), image_size=16, fresh=True)
        with pytest.raises(UserError, match="--format onnx"):
            main.run(["export", "run", "--format", "hub", "--out", "hub"])
        assert not Path("hub").exists()


def test_an_export_replaces_nobody_elses_files(data):
    save_timm("model")
    runs.train(**SHORT, model="model", pretrained=True, data=str(data))
    Path("README.md").write_text("mine")
    for out, message in ((".", "dtrain did not write"), ("model", "is an input")):
        with pytest.raises(UserError, match=message):
            main.run(["export", "run", "--format", "hub", "--out", out])
    assert Path("README.md").read_text() == "mine"


def test_a_hub_folder_holds_no_digests_and_is_still_checked_for_leaks(data):
    save_timm("model")
    runs.train(**SHORT, model="model", pretrained=True, data=str(data))
    main.run(["export", "run", "--format", "hub", "--out", "hub"])
    digest = runs.saved()["split"]["parts"]["train"]["digests"][:1].numpy().tobytes()
    assert not any(digest in path.read_bytes() for path in Path("hub").iterdir())
    for settings in ({"model": "hub", "pretrained": True}, {"model": None, "pretrained": "hub"}, {"teacher": "hub"}):
        with pytest.raises(UserError, match="too few are left for a held-out score"):
            runs.train(**SHORT | settings, data=str(data / "train"), val_fraction=0.3, out="child")


WITHOUT_DTRAIN = """
import json, os, sys
sys.modules["dtrain"] = None
results = []
for folder, example in json.loads(sys.argv[1]).items():
    os.chdir(folder)
    found = {}
    exec(example, found)
    results.append({found["classes"][index]: value for index, value in enumerate(found["probabilities"].tolist())})
print(json.dumps(results))
"""


@pytest.mark.processes
def test_published_models_are_fine_tuned_and_load_without_dtrain(data, shared, need):
    image = min(shared.glob("photos/*/*"))
    examples, expected = {}, []
    for repository, model in [("timm/resnet18.a1_in1k", "timm/hf-hub:{}"), ("facebook/dinov2-small", "hf/{}")]:
        try:
            huggingface_hub.hf_hub_download(repository, "model.safetensors")
        except OSError:
            need(False, f"needs {repository} from the Hugging Face hub")
        run = Path(repository).absolute()
        settings = {"pretrained": True, "image_size": 56, "backbone_lr_scale": 0.01, "out": str(run)}
        runs.train(**SHORT | settings, model=model.format(repository), data=str(data))
        main.run(["export", str(run), "--format", "hub"])
        shutil.copy(image, run / "export/hub/image.jpg")
        assert huggingface_hub.ModelCard.load(run / "export/hub/README.md").data.base_model == repository
        examples[str(run / "export/hub")] = example_in(run / "export/hub")
        expected.append(pytest.approx(dict(zip(CLASSES, dtrains_probabilities(run, image), strict=True)), abs=5e-3))
    printed = runs.run(0, json.dumps(examples), target=["-c", WITHOUT_DTRAIN]).stdout
    assert json.loads(printed.splitlines()[-1]) == expected
