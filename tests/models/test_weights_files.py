"""Weights from other programs load rightly or not at all."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from support import nets
from support.images import write_folder
from support.runs import NETS, saved, tiny_flags, train
from timm.layers import resample_abs_pos_embed

import dtrain
from dtrain.cli import main
from dtrain.errors import UserError
from dtrain.models.loading import load_what_fits
from dtrain.runs.trained import find_weights

ONE_STEP = {"steps": 1, "batch_size": 2, "max_samples": 2, "keep_last": 1}
PLAIN = f"{NETS}:plain"
VIT = {"model": "timm/test_vit", "model_args": {"depth": 1}}


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def load_into(model, contents, image_size=(32, 32), renewed=(), **options):
    torch.save(contents, "file.pth")
    weights = find_weights(dtrain.Config(model=PLAIN, pretrained="file.pth"))
    load_what_fits(model, weights, set(renewed), image_size, **options)
    return model.state_dict()


def evaluate(capsys, *words):
    """The scores, and all that was logged."""
    capsys.readouterr()
    main.run(["eval", *map(str, words), "--json", "--device", "cpu", "--precision", "fp32", "--workers", "0"])
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


class Hyperparameters(dict):
    """Lightning saves a subclass of dict."""


WRAPPERS = {
    "Lightning": lambda ours, other: {
        "state_dict": prefixed("model.", ours) | {"loss.weight": torch.ones(3)},
        "hyper_parameters": Hyperparameters(lr=np.float64(0.1), data=Path("photos")),
        "optimizer_states": [{"state": {0: other}}],
    },
    "compiled inside": lambda ours, other: {"state_dict": prefixed("net._orig_mod.", ours)},
    "backbone": lambda ours, other: prefixed("module.backbone.", ours),
    "DDP and compile": lambda ours, other: prefixed("module._orig_mod.", ours),
    "tutorial": lambda ours, other: {"epoch": 2, "model_state_dict": ours, "loss": torch.tensor(0.3)},
    "timm": lambda ours, other: {"state_dict_ema": other, "state_dict": ours, "args": argparse.Namespace(lr=1)},
    "an average by prefix": lambda ours, other: prefixed("model_ema.module.", other) | prefixed("model.", ours),
    "only an average": lambda ours, other: {"ema": ours},
    "an unusual key": lambda ours, other: {"rng": torch.rand(3), "step": 1, "state": {"classifier": ours}},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_weights_load(wrapper):
    ours, other = nets.plain(3).state_dict(), nets.plain(3).state_dict()

    loaded = load_into(nets.plain(3), WRAPPERS[wrapper](ours, other))

    torch.testing.assert_close(loaded, ours, rtol=0, atol=0)


def test_weights_load_into_a_model_that_wraps_them():
    ours = nets.plain(3).state_dict()

    loaded = load_into(torch.nn.ModuleDict({"backbone": nets.plain(3)}), ours)

    torch.testing.assert_close(dict(loaded), prefixed("backbone.", ours), rtol=0, atol=0)


def resnet(*depths, outputs=3):
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [*depths, 1, 1], width_per_group=1)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(512, outputs)
    return model


@pytest.mark.parametrize("renewed", [(), ("fc.weight", "fc.bias")])
def test_a_file_of_another_depth_is_refused_both_ways(renewed):
    shallow, deep = resnet(1, 1), resnet(1, 2)

    with pytest.raises(UserError, match=r"no place for layer2\.1\."):
        load_into(shallow, deep.state_dict(), renewed=renewed)
    with pytest.raises(UserError, match=r"nothing for layer2\.1\."):
        load_into(deep, shallow.state_dict(), renewed=renewed)


@pytest.mark.parametrize("name", ["cls_token", "blocks.0.ls1.gamma"])
def test_a_tensor_of_the_backbone_may_not_be_left_out(name):
    def vit():
        return timm.create_model("test_vit", depth=2, init_values=0.1)

    state = vit().state_dict()
    del state[name]

    with pytest.raises(UserError, match=f"nothing for {name}"):
        load_into(vit(), state, renewed=["head.weight", "head.bias"])


def test_layers_inside_the_blocks_may_not_be_dropped():
    state = timm.create_model("test_vit", depth=2, init_values=0.1).state_dict()

    with pytest.raises(UserError, match=r"no place for blocks\.0\.ls1"):
        load_into(timm.create_model("test_vit", depth=2), state, renewed=["head.weight", "head.bias"])


def test_a_backbone_loads_under_a_head_of_several_layers_unless_those_would_stay_random():
    state = resnet(2, 2).state_dict() | {"projector.0.weight": torch.ones(2, 2)}
    backbone = resnet(2, 2)
    backbone.fc = torch.nn.Identity()
    model = torch.nn.Sequential(backbone, torch.nn.Linear(512, 8), torch.nn.Linear(8, 2))

    loaded = load_into(model, state, renewed=["2.weight", "2.bias"])

    assert torch.equal(loaded["0.layer2.1.conv3.weight"], state["layer2.1.conv3.weight"])
    with pytest.raises(UserError, match=r"nothing for 1\.weight"):
        load_into(model, state, renewed=["2.weight", "2.bias"], is_frozen=True)


def test_the_choice_between_trained_and_averaged_weights_is_in_the_log():
    torch.save(WRAPPERS["timm"](nets.plain(10).state_dict(), nets.plain(10).state_dict()), "file.pth")

    train(model=PLAIN, pretrained="file.pth", **ONE_STEP)

    logged = Path("run/log.txt").read_text()
    assert "from ['state_dict']" in logged
    assert "not from ['state_dict_ema']" in logged


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"teacher": state, "student": state},
        lambda state: {"teacher": state, "student": {"model": state}},
        lambda state: {"teacher": {"state_dict": state}, "student": {"state_dict": state}},
        lambda state: prefixed("teacher.", state) | prefixed("student.", state),
    ],
)
def test_a_file_with_two_models_is_refused_naming_both(wrap):
    with pytest.raises(UserError, match=r"teacher.*student"):
        load_into(nets.plain(3), wrap(nets.plain(3).state_dict()))


class MakesFolder:
    def __reduce__(self):
        return os.makedirs, ("unpickled",)


class TouchesFile:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("extra", [MakesFolder(), TouchesFile()])
def test_objects_beside_the_weights_are_never_called(extra):
    ours = nets.plain(3).state_dict()
    try:
        torch.testing.assert_close(load_into(nets.plain(3), {"state_dict": ours, "extra": extra}), ours)
    except UserError as error:
        assert "will not unpickle" in str(error)
    assert not Path("unpickled").exists()


def save_constant_answer(outputs, answer):
    state = nets.plain(outputs).state_dict()
    state["4.weight"].zero_()
    state["4.bias"].copy_(torch.eye(outputs)[answer])
    torch.save(state, "file.pth")
    return ["--model", PLAIN, "--pretrained", "file.pth", "--data", "held", "--image-size", 16]


def test_numbered_folders_are_scored_in_the_order_that_the_user_gives(tmp_path, capsys):
    names = [str(number) for number in range(12)]
    write_folder(tmp_path / "held", 1, names)
    write_folder(tmp_path / "held", 9, ["10"])
    words = save_constant_answer(12, answer=10)
    Path("classes.txt").write_text("\n".join(names))

    with pytest.raises(UserError, match="--classes FILE"):
        evaluate(capsys, *words)
    assert evaluate(capsys, *words, "--classes", "classes.txt")[0]["top1"] == 45


def test_a_head_without_names_is_scored_only_in_an_order_that_the_user_gives(tmp_path, capsys):
    write_folder(tmp_path / "held", 1, ["ant", "bee"])
    write_folder(tmp_path / "held", 3, ["bee"])
    words = save_constant_answer(2, answer=1)
    Path("classes.txt").write_text("bee\nant\n")

    with pytest.raises(UserError, match="--classes FILE"):
        evaluate(capsys, *words)
    assert evaluate(capsys, *words, "--classes", "classes.txt")[0]["top1"] == 25


def test_a_head_of_another_width_is_refused(tmp_path, capsys):
    write_folder(tmp_path / "held", 1, ["ant", "bee"])
    Path("classes.txt").write_text("ant\nbee\n")

    with pytest.raises(UserError, match=r"nothing for 4\.weight \[2, .*--classes FILE"):
        evaluate(capsys, *save_constant_answer(5, answer=1), "--classes", "classes.txt")


def test_a_file_gets_its_architectures_preprocessing():
    torch.save(timm.create_model("test_vit", depth=1).state_dict(), "file.pth")
    published = timm.get_pretrained_cfg("test_vit")

    train(pretrained="file.pth", optimizer="sgd", **VIT, **ONE_STEP)

    config = saved()["config"]
    assert config["mean"] == list(published.mean)
    assert config["image_size"] == published.input_size[1]
    assert f"--crop-pct {published.crop_pct}" in Path("run/log.txt").read_text()


def test_a_file_for_a_torchvision_model_gets_the_default_variants_preprocessing():
    torch.save({"fc.weight": torch.ones(2, 2)}, "file.pth")

    weights = find_weights(dtrain.Config(model="resnet50", pretrained="file.pth"))

    assert weights.preprocessing["crop_pct"] == 224 / 232


def test_an_export_scores_as_its_run_does_on_some_of_its_classes(tmp_path, photos, capsys):
    settings = {"model": "resnet9", "model_args": ["width=4"], "image_size": 24, "mean": 0.2, "crop_pct": 0.7}
    train(data=photos, steps=2, batch_size=8, eval_flip=True, **settings)
    main.run(["export", "run", "--out", "model.safetensors"])
    write_folder(tmp_path / "held", 3, saved()["classes"][1:], seed=7)

    of_export, _ = evaluate(capsys, "--pretrained", "model.safetensors", "--data", "held")

    assert of_export == evaluate(capsys, "run", "--data", "held")[0]


@pytest.mark.parametrize("named", ["hub", "hub/model.safetensors"])
def test_a_hub_config_gives_the_model_its_input_its_classes_and_its_test_settings(tmp_path, capsys, named):
    state = timm.create_model("test_resnet", num_classes=2).state_dict()
    state["fc.weight"].zero_()
    state["fc.bias"].copy_(torch.tensor([1.0, 0.0]))
    pretrained_cfg = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.1] * 3, "std": [0.2] * 3}
    pretrained_cfg |= {"test_input_size": [3, 48, 48], "test_crop_pct": 1.0}
    about = {"architecture": "test_resnet", "num_classes": 2, "label_names": ["bee", "ant"]}
    Path("hub").mkdir()
    Path("hub/config.json").write_text(json.dumps(about | {"pretrained_cfg": pretrained_cfg}))
    safetensors.torch.save_file(state, "hub/model.safetensors")
    write_folder(tmp_path / "held", 1, ["ant", "bee"])
    write_folder(tmp_path / "held", 3, ["bee"])

    scores, logged = evaluate(capsys, "--pretrained", named, "--data", "held")
    assert scores["top1"] == 75
    assert "--mean 0.1 0.1 0.1" in logged
    assert "give --image-size 48 --crop-pct 1." in logged

    _, logged = evaluate(capsys, "--pretrained", named, "--data", "held", "--image-size", 48, "--crop-pct", 1)
    assert "published accuracy" not in logged

    Path("classes.txt").write_text("ant\nbee\n")  # the same names in another order rename nothing
    assert evaluate(capsys, "--pretrained", named, "--data", "held", "--classes", "classes.txt")[0]["top1"] == 75


def test_timms_test_settings_are_noted_and_are_not_the_default():
    weights = find_weights(dtrain.Config(model="timm/resnet18.a1_in1k", pretrained=True))

    assert weights.preprocessing["image_size"] == (224, 224)
    assert weights.test_preprocessing == {"image_size": (288, 288), "crop_pct": 1.0}


def test_a_position_embedding_is_resampled_as_timm_does():
    original = timm.create_model("test_vit", depth=1, img_size=64).state_dict()

    loaded = load_into(timm.create_model("test_vit", depth=1, img_size=(96, 48)), original, image_size=(96, 48))

    torch.testing.assert_close(loaded["pos_embed"], resample_abs_pos_embed(original["pos_embed"], [6, 3], [4, 4]))


def test_torchvisions_position_embedding_is_resampled():
    def vit(image_size):
        return torchvision.models.VisionTransformer(image_size, 8, num_layers=1, num_heads=1, hidden_dim=8, mlp_dim=8)

    original = vit(16).state_dict()
    theirs = original["encoder.pos_embedding"]

    ours = load_into(vit(32), original)["encoder.pos_embedding"]

    torch.testing.assert_close(ours, resample_abs_pos_embed(theirs, [4, 4], [2, 2]))


def test_a_position_embedding_of_an_unknown_grid_is_refused():
    torch.save(timm.create_model("test_vit", depth=1, img_size=(32, 48)).state_dict(), "file.pth")

    with pytest.raises(UserError, match=r"nothing for pos_embed.*--image-size"):
        train(pretrained="file.pth", image_size=64, **VIT, **ONE_STEP)
    assert train(pretrained="file.pth", image_size="32x48", **VIT, **ONE_STEP).status == "finished"


def test_timms_vit_takes_every_size_of_a_run(capsys):
    sizes = {"start_image_size": 32, "image_size": 96, "eval_image_size": 48}

    assert train(**VIT, **sizes, **ONE_STEP | {"steps": 4}).status == "finished"
    assert evaluate(capsys, "run", "--image-size", 80)[0]["count"] == 2


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"image_size": 32, "eval_image_size": 40}, r"last 8 of 40.*--eval-image-size"),
        ({"image_size": 64, "start_image_size": 32}, r"3x40x40.*--start-image-size"),
    ],
)
def test_a_size_that_a_vit_cannot_take_is_refused_before_training(sizes, message):
    with pytest.raises(UserError, match=message):
        train(**VIT, **sizes, **ONE_STEP | {"steps": 20})
    assert not Path("run/summary.json").exists()


def test_a_given_model_has_only_the_latest_runs_stochastic_depth():
    model = torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1, 1, 1, 1], 10, width_per_group=2)
    model.layer3 = model.layer4 = torch.nn.Identity()
    model.fc = torch.nn.Linear(512, 10)

    for rate, hooks in [(0.2, 1), (0.3, 1), (0.0, 0)]:
        train({"model": model}, out=f"run-{rate}", drop_path=rate, **ONE_STEP)
        assert len(model.layer2[0].bn3._forward_hooks) == hooks


def test_a_regression_export_predicts_what_its_run_does(tmp_path):
    write_folder(tmp_path / "d", 4, ["x"])
    Path("m.csv").write_text("path,age\n" + "".join(f"d/x/00{n}.jpg,{n}.5\n" for n in range(4)))
    train(data="m.csv", model="resnet9", model_args=["width=4"], image_size=24, **ONE_STEP)
    main.run(["export", "run", "--out", "model.safetensors"])

    words = ["--data", "d", "--workers", "0", "--precision", "fp32"]
    main.run(["predict", "run", "--out", "run.csv", *words])
    main.run(["predict", "--pretrained", "model.safetensors", "--out", "export.csv", *words])

    assert Path("export.csv").read_text() == Path("run.csv").read_text()


def test_a_hub_folder_is_fine_tuned():
    model = timm.create_model("test_resnet")
    Path("hub").mkdir()
    timm.models._hub.save_for_hf(model, "hub", safe_serialization=True)

    train(model=None, pretrained="hub", lr=0.0, **ONE_STEP)

    assert torch.equal(saved()["model"]["conv1.0.weight"], model.state_dict()["conv1.0.weight"])


def test_no_pretrained_starts_from_random_weights():
    assert main.run(["train", "--pretrained", "absent.pt", "--no-pretrained", *tiny_flags(**ONE_STEP)]) == 0
