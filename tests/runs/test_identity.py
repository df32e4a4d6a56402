"""A changed experiment is a new run, and an unchanged one continues."""

import functools
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from support.memory import SETTINGS, write_images
from support.runs import run, saved
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import dtrain
from dtrain.cli import main
from dtrain.cluster.planning import plan_runs
from dtrain.config import recipes
from dtrain.data.store import first_pass
from dtrain.errors import UserError
from dtrain.runs import provenance
from dtrain.runs.identity import experiment_key

STOP = {"time_budget": 0.001}  # after one step
SCALE = 1
LAUNCHED_AT = 0.0


@pytest.fixture(autouse=True)
def images(own_folder):
    write_images("d", range(1, 17))


def train(parts=None, **settings):
    return dtrain.train(dtrain.Config(**SETTINGS | {"data": "d"} | settings), **parts or {})


def assert_continues(first, second):
    assert (second.out, second.steps_now) == (first.out, second.step - first.step)


def assert_is_new(first, second):
    assert second.out != first.out
    assert second.steps_now == second.step


def set_global(monkeypatch, name, value):
    monkeypatch.setattr(sys.modules[__name__], name, value)


def make_focal(gamma):
    def focal(outputs, targets):
        losses = cross_entropy(outputs, targets, reduction="none")
        return (1 - (-losses).exp()) ** gamma * losses

    return focal


def scaled(outputs, targets, scale):
    return scale * cross_entropy(outputs, targets)


def make_step(options):
    return lambda model, batch: {"loss": options["scale"] * cross_entropy(model(batch.images), batch.targets)}


def step_by_global(model, batch):
    return {"loss": SCALE * cross_entropy(model(batch.images), batch.targets), "age": time.time() - LAUNCHED_AT}


def net(seed=0, dropout=0.0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(48, 2))


def net_and_optimizer(value):
    model = net()
    return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=value / 10)}


PARTS = {
    "a closure": lambda value: {"loss": make_focal(value)},
    "a partial": lambda value: {"loss": functools.partial(scaled, scale=value)},
    "a tensor": lambda value: {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, value]))},
    "a dict in a step": lambda value: {"train_step": make_step({"scale": value})},
    "a list in a schedule": lambda value: {"schedule": lambda step, total, rates=[value]: 1 / rates[0]},
    "a layer of a model": lambda value: {"model": net(dropout=value / 10)},
    "an optimizer": net_and_optimizer,
    "a transform": lambda value: {"transform": transforms.Compose([transforms.ColorJitter(value / 10)])},
    "a fold": lambda value: {"data": Subset(ImageFolder("d"), range(value, value + 8))},
}


@pytest.mark.parametrize("kind", PARTS)
def test_an_object_continues_its_run_only_with_the_same_values(kind):
    first = train(PARTS[kind](2), **STOP)
    assert_is_new(first, train(PARTS[kind](5), **STOP))
    assert_continues(first, train(PARTS[kind](2)))


@pytest.mark.parametrize("kind", ["a tensor", "a list in a schedule", "a layer of a model", "a transform"])
def test_only_the_seeds_of_the_same_objects_are_one_experiment(kind):
    first, reseeded, other = (
        experiment_key(saved(train(PARTS[kind](value), seed=seed, **STOP).out))
        for value, seed in ((2, 0), (2, 1), (5, 1))
    )
    assert first == reseeded != other


def forget_the_objects(result):
    """Leave the run with no more of a record than an older release kept."""
    for path in (result.out / "checkpoints").glob("*.pt"):
        unrecorded = {"code": {}, "behaviour": {}, "trial_losses": [], "platform": {}, "starting_weights": {}}
        torch.save(torch.load(path) | unrecorded, path)


def test_runs_that_nothing_tells_apart_are_in_doubt():
    runs = [train({"loss": make_focal(gamma)}, **STOP) for gamma in (1, 5)]
    for result in runs:
        forget_the_objects(result)
    with pytest.raises(UserError, match=r"not recorded.*--out"):
        train({"loss": make_focal(5)})
    assert_continues(runs[1], train({"loss": make_focal(5)}, out=runs[1].out))


def test_runs_without_a_record_are_told_apart_by_their_models_structure():
    def parts(width):
        return {"model": nn.Sequential(nn.Flatten(), nn.Linear(48, width), nn.Linear(width, 2))}

    runs = {width: train(parts(width), **STOP) for width in (3, 4)}
    for result in runs.values():
        forget_the_objects(result)
    for width in (4, 3):
        assert_continues(runs[width], train(parts(width)))


def test_a_named_folder_says_which_captured_value_differs():
    train({"loss": make_focal(0)}, out="run", **STOP)
    with pytest.raises(UserError, match=r"loss\.gamma, as passed in from Python"):
        train({"loss": make_focal(5)}, out="run")


def test_a_global_counts_only_if_the_loss_depends_on_it(monkeypatch):
    first = train({"train_step": step_by_global}, **STOP)
    set_global(monkeypatch, "LAUNCHED_AT", time.time())
    assert_continues(first, train({"train_step": step_by_global}))
    set_global(monkeypatch, "SCALE", 1.01)
    assert_is_new(first, train({"train_step": step_by_global}, **STOP))


def test_a_generator_that_is_not_seeded_does_not_make_a_new_run():
    def parts():
        generator = np.random.default_rng()
        return {
            "loss": lambda outputs, targets: generator.random() * cross_entropy(outputs, targets),
            "transform": lambda image: ImageOps.mirror(image) if generator.random() < 0.5 else image,
        }

    assert_continues(train(parts(), **STOP), train(parts()))


@pytest.mark.parametrize("has_moved", [False, True])
def test_other_behaviour_is_only_a_doubt_on_other_hardware(monkeypatch, has_moved):
    first = train({"train_step": step_by_global}, **STOP)
    set_global(monkeypatch, "SCALE", 2)
    if not has_moved:
        with pytest.raises(UserError, match=r"(?s)a different run.*the loss on a fixed batch"):
            train({"train_step": step_by_global}, out=first.out)
        return
    monkeypatch.setattr(provenance, "_device_name", lambda device: "another")
    with pytest.raises(UserError, match=r"on other hardware.*--out.*--fresh"):
        train({"train_step": step_by_global})
    assert_continues(first, train({"train_step": step_by_global}, out=first.out))


def test_other_starting_weights_are_not_the_finished_run_and_stay_as_they_are():
    first = train({"model": net(0)})
    assert_continues(first, train({"model": net(0)}))
    assert_continues(first, train({"model": first.model}))
    frozen = net(1)
    frozen[2].weight.requires_grad_(False)
    for model in (net(1), frozen):
        assert_is_new(first, train({"model": model}))
    assert torch.equal(frozen[2].weight, net(1)[2].weight)


def test_other_starting_weights_continue_an_unfinished_run_only_by_name():
    first, model = train({"model": net(0)}, **STOP), net(1)
    with pytest.raises(UserError, match=r"starting weights.*--out.*--fresh"):
        train({"model": model})
    assert torch.equal(model[2].weight, net(1)[2].weight)
    second = train({"model": model}, out=first.out, **STOP)
    assert_continues(first, second)
    anew = train({"model": net(2)}, fresh=True, **STOP)
    assert (anew.out, anew.step) == (first.out, 1)


def test_a_requeued_job_continues_with_an_unseeded_model_but_its_next_call_is_another_run(monkeypatch):
    monkeypatch.setattr(provenance, "slurm_job", lambda: "7")
    first = train({"model": net(0)}, **STOP)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert_continues(first, train({"model": net(1)}))
    assert_is_new(first, train({"model": net(2)}))


def test_a_requeued_job_that_no_longer_matches_its_run_does_not_start_from_nothing(monkeypatch):
    monkeypatch.setattr(provenance, "slurm_job", lambda: "7")
    train({"loss": make_focal(0)}, **STOP)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(UserError, match=r"loss\.gamma"):
        train({"loss": make_focal(5)})


@pytest.mark.processes
def test_a_run_from_python_continues_on_other_ranks():
    Path("script.py").write_text(
        "import os, sys, torch, dtrain\n"
        "def make_loss(rank): return lambda o, t: torch.nn.functional.cross_entropy(o, t) + 0 * rank\n"
        f"config = dtrain.Config(**{SETTINGS!r}, data='d', time_budget=sys.argv[1])\n"
        "dtrain.train(config, loss=make_loss(int(os.environ.get('RANK', 0))))\n"
    )
    run(0, "0.001", target=["script.py"])
    assert "Resuming at step 1" in run(2, "none", target=["script.py"]).stdout


@pytest.fixture
def project(monkeypatch):
    """`own.py` imports a module and a package at its top, and one in its step. A callback imports another."""
    Path("edited_parts").mkdir()
    Path("edited_parts/__init__.py").write_text("from . import sizes\n")
    for name in ("edited_parts/sizes", "edited_width", "edited_late", "edited_plots", "unrelated"):
        Path(f"{name}.py").write_text("SIZE = 1\n")
    Path("own.py").write_text(
        "import edited_parts, edited_width\n"
        "def step(model, batch):\n"
        "    import edited_late\n"
        "    return {'loss': model(batch.images).square().mean()}\n"
    )
    Path("watch.py").write_text("import edited_plots\ndef watch(report): pass\n")
    yield {"train_step": "own.py:step", "callback": "watch.py:watch"}
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]


def test_the_modules_that_a_file_has_imported_count_and_no_others(project):
    first = train(**project, **STOP)
    for name in ("edited_width.py", "edited_parts/sizes.py", "edited_late.py"):
        Path(name).write_text("SIZE = 2\n")
        with pytest.raises(UserError, match=f"the module {name}, which --train-step imports"):
            train(**project, out=first.out)
        Path(name).write_text("SIZE = 1\n")
    for name in ("unrelated.py", "edited_plots.py", "watch.py"):
        Path(name).write_text(Path(name).read_text() + "# edited\n")
    assert_continues(first, train(**project))


def test_a_metric_counts_only_if_it_picks_the_best_weights():
    def parts(scale):
        return {"metric": {"size": lambda outputs, labels: scale * outputs.mean()}}

    settings = {"val_fraction": 0.25, **STOP}
    assert_continues(train(parts(1), **settings), train(parts(2), **settings))
    settings |= {"best_by": "size", "best_mode": "max"}
    assert_is_new(train(parts(1), **settings), train(parts(2), **settings))


@pytest.mark.parametrize("change", ["the recipe changes", "the recipe goes", "a default changes"])
def test_a_stored_run_keeps_its_values_when_a_release_changes_them(monkeypatch, change):
    monkeypatch.setattr(recipes, "BUILT_IN", Path("built-in").absolute())
    recipe = recipes.BUILT_IN / "quick.toml"
    recipe.parent.mkdir()
    recipe.write_text(f"lr = 0.3\nsteps = 6\nclip_grad = 1\ndata = '{Path('d').absolute()}'\n")

    def train_quick(**settings):
        given = {name: value for name, value in SETTINGS.items() if name != "epochs"}
        return dtrain.train(dtrain.Config(recipe="quick", **given, **settings))

    train_quick(out="unbroken")
    first = train_quick(**STOP)
    if change == "the recipe changes":
        recipe.write_text("lr = 0.01\nsteps = 2\nmax_samples = 8\nval_fraction = 0.5\n")
    elif change == "the recipe goes":
        recipe.unlink()
        with pytest.raises(UserError, match="no such file or built-in recipe"):
            train_quick(seed=1)
    else:
        monkeypatch.setattr(dtrain.Config.__dataclass_fields__["momentum"], "default", 0.5)
        assert saved(train_quick(out="new", **STOP).out)["config"]["momentum"] == 0.5
    assert_continues(first, train_quick())
    torch.testing.assert_close(saved(first.out)["model"], saved("unbroken")["model"], rtol=0, atol=0)


def test_a_mistyped_recipe_does_not_find_the_run_that_has_none():
    train(**STOP)
    with pytest.raises(UserError, match="Did you mean cifar10-quick"):
        train(recipe="cifar10-quik")


def test_a_recipe_of_the_users_own_is_a_part_of_the_command():
    Path("mine.toml").write_text("lr = 0.3\n")
    first = train(recipe="mine.toml", **STOP)
    assert_continues(first, train(lr=0.3, **STOP))
    Path("mine.toml").write_text("lr = 0.2\n")
    assert_is_new(first, train(recipe="mine.toml", **STOP))


def test_a_flag_that_only_repeats_a_value_is_the_same_run_and_one_that_is_dropped_is_not():
    first = train(lr=0.1, momentum=0.9, **STOP)
    assert_continues(first, train(**STOP))
    for flag in ({"mixup": 0.2}, {"image_size": 8}):
        with_flag = train(seed=1, out="run", fresh=True, **flag, **STOP)
        with pytest.raises(UserError, match=r"(?s)a different run.*--(mixup|image-size)"):
            train(seed=1, out=with_flag.out)


def test_a_flag_that_may_change_does_not_outlast_its_start():
    first = train(keep_last=5, **STOP)
    assert saved(train().out)["config"]["keep_last"] == 2
    assert os.listdir("runs") == [first.out.name]


def test_a_run_is_found_without_its_config_file():
    first = train(**STOP)
    (first.out / "config.toml").write_text("")
    assert_continues(first, train())


def test_other_images_under_the_same_names_are_another_run_and_moved_ones_are_not():
    shutil.copytree("d", "painted")
    Image.new("RGB", (4, 4)).save("painted/ant/1.png")
    first, second = train(**STOP), train(data="painted", **STOP)
    assert_is_new(first, second)
    with pytest.raises(UserError, match=r"the content of 1 image\(s\)"):
        train(data="painted", out=first.out)
    os.rename("painted", "moved")
    assert_continues(second, train(data="moved"))
    assert_continues(first, train())


def test_planning_reads_no_digests_and_names_the_folder_that_train_does(monkeypatch):
    config = dtrain.Config(**SETTINGS, data="d", val_fraction=0.25)

    def planned():
        with monkeypatch.context() as patch:
            patch.setattr(first_pass, "find_facts", lambda *_: pytest.fail("it computed digests"))
            return plan_runs({"": config}, ranks=1, on_meta=True)[1][""]

    before = planned()
    assert (before.folder, before.is_finished) == (dtrain.train(config).out.absolute(), False)
    assert (planned().folder, planned().is_finished) == (before.folder, True)


def test_shards_packed_again_with_corrected_labels_are_a_new_run():
    def pack_and_train(labels):
        rows = [f"d/{'ant' if number % 2 else 'bee'}/{number}.png,{labels[number % 2]}" for number in range(1, 17)]
        Path("labels.csv").write_text("\n".join(["path,label", *rows]))
        shutil.rmtree("shards", ignore_errors=True)
        main.run(["pack", "labels.csv", "shards", "--workers", "1"])
        return train(data="shards", **STOP)

    first = pack_and_train("01")
    assert_continues(first, pack_and_train("01"))
    assert_is_new(first, pack_and_train("10"))


@pytest.mark.parametrize("setting", ["pretrained", "resume_from"])
def test_an_unfinished_child_continues_after_its_parent_has_moved_on_and_a_finished_one_starts_anew(setting):
    child = {setting: "parent", "epochs": 4, "lr": 0.01}
    train(out="parent", **STOP)
    began = train(**child, **STOP)
    train(out="parent")
    continued = train(**child)
    assert continued.out == began.out
    assert continued.steps_now == 16 - began.step
    anew = train(**child)
    assert anew.out != began.out
    assert train(**child).steps_now == 0


@pytest.mark.parametrize("out", [None, "child"])
def test_a_child_of_another_experiment_in_the_same_place_does_not_continue(out):
    train(out="parent")
    began = train(pretrained="parent", out=out, **STOP)
    train(out="parent", lr=0.5, fresh=True)
    if out:
        with pytest.raises(UserError, match="the pretrained weights"):
            train(pretrained="parent", out=out)
    else:
        assert train(pretrained="parent").out != began.out


@pytest.mark.parametrize("out", [None, "child"])
@pytest.mark.parametrize("setting", ["pretrained", "resume_from"])
def test_a_child_outlives_the_relative_checkpoint_that_it_came_from(setting, out):
    train(out="parent", keep_every=2)
    child = {setting: "parent/checkpoints/milestone-00000002.pt", "lr": 0.01}
    train(**child, out="unbroken")
    began = train(**child, out=out, **STOP)
    os.remove(child[setting])
    continued = train(**child, out=out)
    assert continued.out == began.out
    torch.testing.assert_close(saved(continued.out)["model"], saved("unbroken")["model"], rtol=0, atol=0)
    assert train(**child, out=out).steps_now == 0
    with pytest.raises(UserError, match=r"milestone|weights"):
        train(**child, out=out, fresh=True)
    assert saved(continued.out)["step"] == 8


def test_a_finished_child_can_be_extended_after_its_parent_has_moved_on():
    train(out="parent", **STOP)
    train(pretrained="parent", out="child")
    train(out="parent")
    assert train(pretrained="parent", out="child", epochs=3).steps_now == 4
