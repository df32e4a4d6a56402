"""Models from a repository: timm's and transformers' own loaders are the reference."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm.data
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import runs
from support.hub_models import OLD_CLASSES, save_timm, save_transformers
from support.images import write_folder

import dtrain
from dtrain import models
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.models.hub import names
from dtrain.optim.optimizers import parameter_groups
from dtrain.runs import trained

SHORT = {"steps": 2, "batch_size": 8, "max_samples": 16, "workers": 0, "lr": 0.01}


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def predicted(model, photos, *more):
    words = ["--data", str(photos / "val"), "--precision", "fp32", "--workers", "0"]
    main.run(["predict", "--model", model, *words, "--out", "out.jsonl", *more])
    return [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]


def opened(photos, row):
    return Image.open(photos / "val" / row["key"]).convert("RGB")


def assert_predicts(row, logits):
    ours = dict(zip(row["classes"], row["probabilities"], strict=True))
    assert [ours[name] for name in OLD_CLASSES] == pytest.approx(logits.softmax(1)[0].tolist(), abs=2e-5)


def processed(image):
    processor = transformers.AutoImageProcessor.from_pretrained("model", backend="pil")
    return processor(image, return_tensors="pt").pixel_values


@pytest.mark.parametrize("kind", ["vit", "resnet"])
def test_a_classifier_of_transformers_predicts_as_it_does_there(kind, photos):
    original = save_transformers(kind, "model", max_shard_size="10KB")  # its weights are in several files
    for row in predicted("model", photos):
        assert_predicts(row, original(processed(opened(photos, row))).logits)


def test_a_folder_of_timms_predicts_as_it_does_there(photos):
    original = save_timm("model")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(original))
    for row in predicted("timm/local-dir:model", photos):
        assert_predicts(row, original(transform(opened(photos, row))[None]))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": 32}),
        ("EfficientNet", {"size": 32, "include_top": True, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_reversed_colours_and_a_second_normalisation_are_followed(family, settings, photos):
    original = save_transformers("resnet", "model")
    getattr(transformers, f"{family}ImageProcessor")(**settings, resample=2).save_pretrained("model")
    for row in predicted("model", photos):
        assert_predicts(row, original(processed(opened(photos, row))).logits)


def test_a_folder_without_its_image_processor_needs_the_flags(photos):
    save_transformers("vit", "model")
    Path("model/preprocessor_config.json").unlink()
    with pytest.raises(UserError, match="--image-size, --mean and --std"):
        runs.train(**SHORT, model="model", data=str(photos))
    assert len(predicted("model", photos, "--image-size", "32", "--mean", "0.5", "--std", "0.5")) == 15


def test_a_folder_of_tags_predicts_each_by_itself(photos):
    original = save_transformers("vit", "model")
    edit_json("model/config.json", problem_type="multi_label_classification")
    row = predicted("model", photos)[0]
    expected = original(processed(opened(photos, row))).logits.sigmoid()[0].tolist()
    assert [row["probabilities"][name] for name in OLD_CLASSES] == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("kind", ["timm", "vit"])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_config_of_another_depth_than_its_weights_is_refused(kind, depth, photos):
    save_timm("model") if kind == "timm" else save_transformers(kind, "model")
    edit_json("model/config.json", num_hidden_layers=depth, model_args={"depth": depth})
    with pytest.raises(UserError, match="not fit"):
        runs.train(**SHORT, model="model", data=str(photos))


@pytest.mark.parametrize("name", ["model", "timm/test_vit.r160_in1k"])
def test_model_args_cannot_drop_published_blocks(name, photos, monkeypatch):
    save_timm("model")
    torch.save(timm.create_model("test_vit").state_dict(), "published.pth")
    monkeypatch.setattr("dtrain.models.fetching.from_hub", lambda *_: Path("published.pth"))
    with pytest.raises(UserError, match=r"no place for blocks\.1"):
        runs.train(**SHORT, model=name, model_args={"depth": 1}, data=str(photos))


def test_a_head_for_the_same_classes_in_another_order_is_kept(tmp_path):
    original = save_timm("model")
    edit_json("model/config.json", label_names=["cow", "ant", "bee"])
    write_folder(tmp_path / "data", 3, OLD_CLASSES)
    model = runs.train(**SHORT | {"lr": 0.0}, model="model", data="data").model
    assert torch.equal(model.head.weight, original.head.weight[[1, 2, 0]])


@pytest.mark.parametrize(
    ("name", "is_loaded"),
    [("timm/resnet18.a1_in1k", True), ("hf/a/b", True), ("./b", True), ("timm/resnet18", False), ("resnet18", False)],
)
def test_a_name_that_includes_weights_asks_for_them(name, is_loaded):
    assert names.pretrained_of(dtrain.Config(model=name)) is is_loaded
    assert names.pretrained_of(dtrain.Config(model=name, pretrained=False)) is False


def test_a_run_from_random_weights_continues_as_it_began(photos, monkeypatch):
    original = save_timm("model")
    settings = SHORT | {"model": "model", "data": str(photos), "lr": 0.0, "schedule": "constant", "image_size": 32}
    with monkeypatch.context() as earlier:  # as when the default was another
        earlier.setattr(names, "pretrained_of", lambda config: False)
        earlier.setattr(trained, "pretrained_of", lambda config: False)
        runs.train(**settings)
    result = runs.train(**settings | {"steps": 3})
    assert result.steps_now == 1
    assert not torch.equal(result.model.pos_embed, original.pos_embed)
    assert torch.equal(runs.train(**settings, out="new").model.pos_embed, original.pos_embed)


def test_a_backbone_gives_embeddings_and_no_predictions(photos):
    original = save_transformers("dinov2", "model")
    for row in predicted("./model", photos, "--embeddings"):
        tokens = original(processed(opened(photos, row))).last_hidden_state[0].detach()
        np.testing.assert_allclose(row["embedding"], torch.cat([tokens[0], tokens[1:].mean(0)]), atol=1e-4)
    with pytest.raises(UserError, match="is a backbone"):
        predicted("./model", photos, "--num-classes", "3")


@pytest.mark.parametrize("kind", ["timm", "vit", "resnet", "dinov2", "dinov3"])
def test_a_frozen_backbone_gets_a_new_head_and_the_run_outlives_the_repository(kind, photos):
    original = save_timm("model") if kind == "timm" else save_transformers(kind, "model")
    settings = SHORT | {"model": "model", "data": str(photos), "freeze_backbone": True, "lr": 1e-6}
    result = runs.train(**settings)  # the data has three classes too, but others
    head = [name for name, parameter in result.model.named_parameters() if parameter.requires_grad]
    assert len(head) == 2
    published = list(original.state_dict().values())
    for name, tensor in result.model.state_dict().items():
        is_published = any(one.shape == tensor.shape and torch.allclose(one, tensor, atol=1e-4) for one in published)
        assert is_published == (name not in head) or name.endswith("bias"), name

    shutil.rmtree("model")
    model, transform, _ = dtrain.load_model("run")
    batch = transform(next(photos.glob("val/*/*")))[None]
    torch.testing.assert_close(model(batch), result.model(batch))
    main.run(["export", "run"])
    child = runs.train(**settings | {"model": None, "pretrained": "run/export/model.safetensors", "out": "child"})
    assert child.status == "finished"


def test_a_run_continues_without_its_repository_and_no_new_one_starts(photos):
    save_transformers("dinov2", "model")
    settings = SHORT | {"model": "./model", "data": str(photos), "schedule": "constant"}
    runs.train(**settings | {"steps": 4}, out="unbroken")
    runs.train(**settings)
    shutil.rmtree("model")
    assert runs.train(**settings | {"steps": 4}).steps_now == 2
    torch.testing.assert_close(runs.saved()["model"], runs.saved("unbroken")["model"], rtol=0, atol=0)
    with pytest.raises(UserError, match=r"there is no .*config\.json"):
        runs.train(**settings, fresh=True)


@pytest.mark.parametrize("kind", ["timm", "vit"])
def test_other_sizes_and_channels_train(kind, photos):
    save_timm("model") if kind == "timm" else save_transformers(kind, "model")
    sizes = {"image_size": 48, "eval_image_size": 64, "channels": 1}
    assert runs.train(**SHORT, **sizes, model="model", data=str(photos), ema=0.9).val["count"] == 15


@pytest.mark.parametrize(("kind", "blocks"), [("dinov2", 2), ("resnet", 4)])
def test_layer_decay_gives_each_block_of_transformers_a_rate(kind, blocks, photos):
    save_transformers(kind, "model")
    model = runs.train(**SHORT, model="model", data=str(photos)).model
    head = {name for name, _ in model.named_parameters() if "classifier" in name}
    groups = parameter_groups(model, dtrain.Config(layer_decay=0.5, decay_norms=False), head)
    assert sorted({group["lr_scale"] for group in groups}) == [0.5**depth for depth in range(blocks + 1, -1, -1)]
    decayed = {parameter for group in groups if "weight_decay" not in group for parameter in group["params"]}
    assert not any(parameter in decayed for name, parameter in model.named_parameters() if "position" in name)


def test_the_hubs_cache_serves_without_a_network(photos, monkeypatch):
    repository = Path("cache/models--me--net").absolute()
    save_transformers("vit", repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert len(predicted("hf/me/net", photos)) == 15
    with pytest.raises(UserError, match="hf download me/other"):
        predicted("hf/me/other", photos)


def test_a_repositorys_code_is_never_run(photos):
    save_transformers("vit", "model")
    Path("model/own.py").write_text("open('ran', 'w')\n")
    classes = ("AutoConfig", "AutoModel", "AutoModelForImageClassification", "AutoImageProcessor")
    for file in ("config.json", "preprocessor_config.json"):
        edit_json(f"model/{file}", auto_map=dict.fromkeys(classes, "own.Thing"))
    assert len(predicted("model", photos)) == 15
    edit_json("model/config.json", model_type="own")
    with pytest.raises(UserError, match="runs no code"):
        predicted("model", photos)
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", ["timm", "vit"])
@pytest.mark.parametrize(
    ("file", "message"), [("model.safetensors", "weights in .*model are damaged"), ("config.json", "not valid JSON")]
)
def test_a_cut_file_is_named(kind, file, message, photos):
    save_timm("model") if kind == "timm" else save_transformers(kind, "model")
    path = Path("model", file)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=message):
        predicted("model", photos)


def test_a_config_that_an_editor_saved_with_a_byte_order_mark_is_read(photos):
    save_transformers("resnet", "model")
    clean = predicted("model", photos)
    for path in Path("model").glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert predicted("model", photos) == clean


def test_a_text_model_and_a_missing_library_are_explained(photos, monkeypatch):
    transformers.BertConfig().save_pretrained("model")
    with pytest.raises(UserError, match="no image classifier"):
        predicted("model", photos)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match="pip install transformers"):
        predicted("model", photos)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("resnet18.a1_in1k", "timm/resnet18.a1_in1k"),
        ("vit_small_patch16_224", "timm/vit_small_patch16_224"),
    ],
)
def test_a_name_without_its_prefix_gets_the_suggestion(typed, meant):
    with pytest.raises(UserError) as error:
        dtrain.train(dtrain.Config(model=typed, pretrained=True))
    assert f"Did you mean {meant}?" in str(error.value)


@given(
    st.lists(st.sampled_from(["hf/", "timm/", "hf-hub:", "local-dir:", "./", "/", "a", "b/c", "@", "~"])).map("".join)
)
def test_any_name_is_refused_or_is_a_repository_from_any_folder(name):
    with suppress(UserError):
        models.check_name(name)
        assert names.is_repository(names.absolute(name))
