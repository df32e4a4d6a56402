"""What the shortest command does: which commands fine-tune, and what is fitted to the data."""

import math
import os
import subprocess

import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import runs
from support.hub_models import MEAN, STD, save_timm, save_transformers
from support.hub_server import hub
from support.images import write_folder
from support.runs import saved

import dtrain
from dtrain import Config
from dtrain.config.config import FineTuningConfig
from dtrain.errors import UserError
from dtrain.runs import fitting
from dtrain.runs.dataset import val_fraction
from dtrain.runs.parts import Objects
from dtrain.runs.resolve import completed
from dtrain.tasks.classification import Classification

DINOV2 = "timm/vit_small_patch14_dinov2.lvd142m"
COMMIT = "a" * 40


@pytest.mark.parametrize(
    ("settings", "model", "optimizer"),
    [
        ({"data": "photos"}, DINOV2, "adamw"),
        ({"data": "photos", "lr": 0.01}, DINOV2, "adamw"),
        ({"data": "photos", "optimizer": "sgd"}, DINOV2, "sgd"),
        ({"data": "photos", "model": "resnet50", "pretrained": True}, "resnet50", "adamw"),
        ({"data": "photos", "model": "timm/resnet18.a1_in1k"}, "timm/resnet18.a1_in1k", "adamw"),
        ({"data": "photos", "pretrained": "runs/parent"}, None, "adamw"),
        ({"data": "cifar10", "pretrained": True}, DINOV2, "adamw"),
    ],
)
def test_own_images_and_pretrained_weights_imply_fine_tuning(settings, model, optimizer):
    command = completed(Config(**settings), Objects())
    assert (command.follows, command.model, command.optimizer, command.probe) == ("finetune", model, optimizer, True)
    assert command.recipe is None
    assert command.given.keys() == settings.keys()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"data": "cifar10"},
        {"data": "mnist:/data"},
        {"data": "photos", "model": "resnet50"},
        {"data": "photos", "pretrained": False},
        {"data": "photos", "model": "resnet50", "pretrained": True, "lr": 0.01},
        {"data": "photos", "model": "timm/resnet18.a1_in1k", "optimizer": "sgd"},
    ],
)
def test_other_commands_get_no_recipe(settings):
    command = completed(Config(**settings), Objects())
    assert (command.follows, command.optimizer, command.probe, command.val_fraction) == (None, "sgd", None, 0)


@given(st.integers(1, 20_000_000), st.integers(1, 200_000))
def test_the_fitted_run_fills_its_batches_and_draws_a_curve(samples, val_samples):
    fitted = fitting.for_fine_tuning(FineTuningConfig(), samples, val_samples)
    assert 1 <= fitted["batch_size"] <= min(samples, 512)
    steps = fitted["epochs"] * (samples // fitted["batch_size"])
    assert steps >= 100 or fitted["epochs"] == 20
    assert 4 <= math.ceil(steps / fitted["val_every"]) <= 20
    assert fitted["warmup_steps"] < steps


def test_adapters_learn_at_one_rate():
    assert (FineTuningConfig().layer_decay, FineTuningConfig(lora=8).layer_decay) == (0.8, 1)


def test_what_the_user_gives_is_not_fitted():
    config = FineTuningConfig(batch_size=8, lr=0.1, steps=7, warmup_epochs=1, val_every=2)
    assert fitting.for_fine_tuning(config, 1000, 100) == {}


@pytest.mark.parametrize(("samples", "classes", "expected"), [(300, 10, 60), (50_000, 10, 2000), (10**6, 1000, 10_000)])
def test_a_large_set_holds_out_a_smaller_part(samples, classes, expected):
    assert samples * val_fraction(Config(val_fraction="auto"), samples, Classification(classes)) == expected


def test_a_folder_without_splits_gets_a_validation_set_and_continues_as_it_was_fitted(tmp_path):
    save_timm("backbone")
    config = Config(data=write_folder(tmp_path / "photos", 10, size=(11, 11)), model="./backbone", epochs=2)
    result = dtrain.train(config)
    stored = saved(result.out)["config"]
    assert (stored["val_fraction"], result.best["count"], stored["batch_size"]) == (0.2, 6, 16)
    assert stored["image_size"] == 32
    assert dtrain.train(config).steps_now == 0
    assert dtrain.train(Config(recipe=result.out / "config.toml")).out == result.out
    assert dtrain.train(config.overridden(val_fraction=0)).best is None


def test_small_images_are_enlarged_to_a_multiple_of_the_patch(tmp_path):
    save_transformers("dinov2", "backbone")  # for 32 pixels, in patches of 8
    data = write_folder(tmp_path / "photos", 4, size=(7, 7))
    result = dtrain.train(Config(recipe="probe", data=data, model="./backbone"))
    assert saved(result.out)["config"]["image_size"] == 24
    with pytest.raises(UserError, match=r"never see the last 5 of 21\. Give --image-size a multiple, such as 24"):
        dtrain.train(Config(recipe="probe", data=data, model="./backbone", image_size=21))


def as_if_trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn_like(parameter)
    return model


def timm_object():
    return as_if_trained(save_timm("backbone"))


def transformers_object():
    save_transformers("vit", "backbone")
    return as_if_trained(transformers.AutoModelForImageClassification.from_pretrained("backbone"))


@pytest.mark.parametrize("make", [timm_object, transformers_object])
def test_a_pretrained_model_from_python_brings_its_preprocessing_and_is_fine_tuned(make, photos):
    result = dtrain.train(Config(data=photos, steps=1), model=make())
    stored = saved(result.out)["config"]
    assert (stored["image_size"], stored["mean"], stored["std"]) == (32, MEAN, STD)
    assert (stored["optimizer"], stored["probe"]) == ("adamw", True)


def test_a_model_that_a_run_has_trained_is_fine_tuned_further_on_the_input_of_that_run(photos):
    model = timm_object()
    dtrain.train(Config(recipe="probe", data=photos, mean=0.25), model=model)
    stored = saved(dtrain.train(Config(data=photos, steps=1), model=model).out)["config"]
    assert (stored["image_size"], stored["mean"], stored["std"]) == (32, [0.25] * 3, STD)
    assert stored["optimizer"] == "adamw"


def test_a_timm_model_with_random_weights_trains_as_any_other():
    model = timm.create_model("test_resnet", num_classes=10)
    stored = saved(runs.train({"model": model}, steps=1, num_classes=10).out)["config"]
    assert (stored["image_size"], stored["optimizer"]) == (32, "sgd")
    assert runs.train({"model": model}, steps=1, num_classes=10).steps_now == 0  # though it now looks pretrained


@pytest.mark.processes
def test_without_a_network_the_error_names_the_cures(photos, tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    command = runs.command(0, "--data", photos)
    done = subprocess.run(command, env=os.environ | offline, capture_output=True, text=True)
    assert done.returncode != 0
    for cure in (f"hf download {DINOV2}", "--model", "--no-pretrained"):
        assert cure in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.processes
def test_a_job_asks_the_hub_once_for_its_weights(photos, tmp_path, monkeypatch):
    save_timm("published")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    with hub(tmp_path / "published", monkeypatch, revision=COMMIT) as server:
        words = runs.flags(recipe="probe", model=f"hf/owner/name@{COMMIT}", data=photos)
        runs.run(2, *words, new_interpreters=True)
    assert sum(path.endswith("model.safetensors") for path in server.resolved) == 1


def test_only_a_run_that_has_weights_to_choose_holds_out_a_set_beside_the_test_set(photos):
    save_timm("backbone")
    settings = {"data": photos / "train", "test_data": photos / "val", "model": "./backbone"}
    assert dtrain.train(Config(**settings, steps=1)).best["count"] == 10
    assert dtrain.train(Config(**settings, recipe="probe")).best["count"] == 15


def test_nothing_is_held_out_of_images_that_the_parent_has_all_trained_on(photos, logged):
    runs.train(data=photos / "train", model=f"{runs.NETS}:plain", image_size=16, steps=1, out="parent")
    config = Config(data=photos / "train", pretrained="parent", steps=2)
    child = dtrain.train(config)
    assert (child.status, child.best) == ("finished", None)
    assert "Data: 48 train;" in logged() and "nothing is held out" in logged()
    assert dtrain.train(config).steps_now == 0


def test_a_branch_of_a_fine_tuned_run_keeps_its_recipe_model_and_input(photos):
    save_timm("backbone")
    parent = dtrain.train(Config(data=photos / "train", model="./backbone", image_size=48, steps=2))
    branch = dtrain.train(Config(data=photos / "train", resume_from=parent.out, steps=3, lr=1e-4))
    before, now = saved(parent.out), saved(branch.out)
    for name in ("model", "image_size", "mean", "optimizer", "val_fraction"):
        assert now["config"][name] == before["config"][name]
    assert (branch.steps_now, branch.best["count"]) == (1, parent.best["count"])
    scales = [min(group["lr_scale"] for group in state["optimizer"]["param_groups"]) for state in (before, now)]
    assert scales[1] == pytest.approx(scales[0], rel=0.02)


def test_a_runs_config_keeps_its_model_under_other_weights(tmp_path):
    (tmp_path / "own.toml").write_text('model = "resnet50"\npretrained = true')
    assert Config(recipe="own.toml", pretrained="file.pth").model == "resnet50"


def test_weights_with_a_rate_of_their_own_get_a_batch_that_the_data_fills(photos, logged):
    save_timm("backbone")
    result = dtrain.train(Config(data=photos, model="./backbone", lr=0.01, steps=1))
    assert [saved(result.out)["config"][name] for name in ("batch_size", "lr", "optimizer")] == [16, 0.01, "sgd"]
    assert "--recipe finetune" in logged()


def test_a_transformer_from_python_takes_the_runs_size_and_its_random_head_makes_no_other_run(photos):
    def with_new_head():
        torch.manual_seed(0)
        model = as_if_trained(timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1, embed_dim=12))
        torch.seed()
        model.reset_classifier(3)
        return model

    config = Config(data=photos, steps=1, image_size=48)
    assert dtrain.train(config, model=with_new_head()).model.pos_embed.shape[1] == 1 + 3 * 3
    assert dtrain.train(config, model=with_new_head()).steps_now == 0


def test_a_run_that_began_when_no_recipe_was_implied_continues_without_it(tmp_path, monkeypatch):
    data = write_folder(tmp_path / "photos", 6, size=(16, 16))
    config = Config(data=data, steps=3)
    with monkeypatch.context() as earlier:
        earlier.setattr("dtrain.runs.resolve._implies_fine_tuning", lambda *_: False)
        unbroken = dtrain.train(config.overridden(out="unbroken"))
        stopped = dtrain.train(config.overridden(time_budget=1e-3))
    continued = dtrain.train(config)
    assert (stopped.status, continued.out, continued.status) == ("interrupted", stopped.out, "finished")
    torch.testing.assert_close(continued.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
