"""`--teacher`: the loss against plain PyTorch, each kind of teacher, and what is refused."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import nets
from support.images import picture, write_folder
from support.runs import NETS, assert_same_run, cue, metrics, saved, train
from torch.distributions import Bernoulli, Categorical, kl_divergence

import dtrain
from dtrain.cli import main
from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.weights import Weights
from dtrain.runs.teacher import check_for_new_student
from dtrain.runs.teacher_classes import matching_outputs
from dtrain.runtime.seeding import key, seed_global_rng
from dtrain.tasks.classification import Classification

SMALL = {"max_samples": None, "batch_size": 6, "steps": 2, "log_every": 1, "workers": 0, "cache": "none"}
ANIMALS = ("ant", "bee", "cow")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It holds `data`, with the classes ant and cow; and `teacher`, a run that also knows bees, on other input."""
    root = tmp_path_factory.mktemp("distillation")
    write_folder(root / "data", per_class=6, classes=("ant", "cow"), size=(16, 16), seed=1)
    write_folder(root / "more", per_class=4, classes=ANIMALS, size=(16, 16))
    other_input = {"image_size": 24, "mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25), "eval_flip": True}
    train(**SMALL | other_input, data=root / "more", out=root / "teacher")
    return root


@pytest.fixture
def student(root):
    """A function that trains a student of `root`'s teacher."""
    return lambda parts=None, **settings: train(
        parts, **SMALL | {"data": root / "data", "teacher": root / "teacher"} | settings
    )


def recording(batches):
    """A train step that notes each real batch with the student's logits. Its own loss is the mean square of those."""

    def step(model, batch):
        logits = model(batch.images)
        if len(batch.images) == SMALL["batch_size"]:  # the trials on noise have another size
            batches.append((batch.images.clone(), logits.detach()))
        return {"loss": logits.square().mean(), "logits": logits}

    return step


def curve(tag):
    return [report[f"train/{tag}"] for report in metrics()]


def as_input(images, size, mean, std, mode="bilinear"):
    """From the student's input, which has ImageNet's mean and std, to another model's."""
    pixels = images * torch.tensor([0.229, 0.224, 0.225])[:, None, None]
    pixels += torch.tensor([0.485, 0.456, 0.406])[:, None, None]
    pixels = F.interpolate(pixels, size, mode=mode, antialias=True).clamp(0, 1)
    return (pixels - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


def divergence(teacher_logits, logits, temperature, kind=Categorical):
    soft_teacher, soft_student = kind(logits=teacher_logits / temperature), kind(logits=logits / temperature)
    return temperature**2 * kl_divergence(soft_teacher, soft_student).mean()


@pytest.mark.parametrize(("weight", "micro_batch_size"), [(0.7, None), (1, 4)])
def test_the_losses_and_the_weights_equal_a_plain_pytorch_loops(root, student, weight, micro_batch_size):
    views = {"mixup": 1.0, "cutmix": 1.0, "augment": "padded-crop"}
    settings = {"model": f"{NETS}:plain", "schedule": "constant", "label_smoothing": 0.1, "temperature": 3}
    student(**views, **settings, distill_weight=weight, micro_batch_size=micro_batch_size)

    teacher = nets.Tiny(3).eval()
    teacher.load_state_dict(saved(root / "teacher")["model"])
    seed_global_rng(key("initial weights", 0))
    model = nets.plain(2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=1e-4)
    expected = {"loss": [], "label_loss": [], "distill_loss": []}
    loader = dtrain.Loader(str(root / "data"), 6, device="cpu", workers=0, **views)
    for images, labels in loader:
        own_share, one_hot = loader.mix.weight[:, None], F.one_hot(labels, 2)
        targets = own_share * one_hot + (1 - own_share) * one_hot[torch.arange(6) ^ 1]
        with torch.no_grad():
            answers = teacher(as_input(images, 24, (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)))[:, [0, 2]]
        logits = model(images)
        losses = {"label_loss": F.cross_entropy(logits, targets, label_smoothing=0.1)}
        losses["distill_loss"] = divergence(answers, logits, 3)
        losses["loss"] = (1 - weight) * losses["label_loss"] + weight * losses["distill_loss"]
        optimizer.zero_grad()
        losses["loss"].backward()
        optimizer.step()
        for name, value in losses.items():
            expected[name].append(value.item())

    for name, values in expected.items():
        assert curve(name) == pytest.approx(values, abs=3e-6)
    torch.testing.assert_close(saved()["model"], model.state_dict(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("task", ["multi-label", "regression"])
def test_tags_and_values_are_distilled(task):
    labels = np.random.default_rng(0).integers(-1, 2, (12, 3)).astype(np.float32)
    data = [(picture(number, 16, 16), label) for number, label in enumerate(labels)]
    train({"data": data}, **SMALL, task=task, out="teacher")
    batches = []
    train({"data": data, "train_step": recording(batches)}, **SMALL, task=task, teacher="teacher")

    teacher = dtrain.load_model("teacher").model
    if task == "regression":
        expected = [F.huber_loss(logits, teacher(images)).item() for images, logits in batches]
    else:
        expected = [divergence(teacher(images), logits, 2, Bernoulli).item() for images, logits in batches]
    assert curve("distill_loss") == pytest.approx(expected, abs=3e-6)
    assert curve("label_loss") == pytest.approx([logits.square().mean().item() for _, logits in batches])

    other = {"task": "regression"} if task == "multi-label" else {"task": task, "temperature": 4}
    with pytest.raises(UserError, match=r"was trained for multi-label|a regression has none"):
        train({"data": data}, **SMALL | other, teacher="teacher", out="other")


@pytest.mark.slow
def test_models_of_the_hub_teach_at_their_own_size_and_a_backbone_is_refused(student):
    from support.hub_models import MEAN, STD, save_timm, save_transformers

    vit = save_transformers("vit", "vit")
    teachers = {"vit": (lambda images: vit(images).logits, "bilinear"), "timm-vit": (save_timm("timm-vit"), "bicubic")}
    for folder, (teacher, mode) in teachers.items():
        batches = []
        student({"train_step": recording(batches)}, teacher=folder, fresh=True)
        answers = [teacher(as_input(images, 32, MEAN, STD, mode))[:, [0, 2]] for images, _ in batches]
        expected = [divergence(one, logits, 2).item() for one, (_, logits) in zip(answers, batches, strict=True)]
        assert curve("distill_loss") == pytest.approx(expected, abs=3e-6)

    save_transformers("dinov2", "backbone")
    with pytest.raises(UserError, match=r"is a backbone without a head.*Fine-tune it"):
        student(teacher="backbone", out="other")


def test_an_export_teaches_as_its_run_does_and_a_grey_student_learns_from_colour(root, student):
    train(**SMALL, data=root / "more", model="resnet9", model_args="width=2", out="teacher")
    assert main.run(["export", "teacher", "--format", "safetensors", "--out", "teacher.safetensors"]) == 0
    student(teacher="teacher", channels=1, out="reference")
    student(teacher="teacher.safetensors", channels=1)
    assert metrics() == metrics("reference")
    assert min(curve("distill_loss")) > 0


def test_the_teacher_is_in_the_identity_by_content_and_not_in_the_checkpoint(root, student, monkeypatch):
    write_folder(Path("val"), per_class=2, classes=("ant", "cow"), size=(16, 16), seed=2)
    settings = {"val_data": "val", "steps": 4, "mixup": 1.0}
    student(**settings, out="unbroken")
    cue(monkeypatch, [1, 0, "SIGUSR1"])
    assert student(**settings, out=None).status == "interrupted"
    shutil.copytree(root / "teacher", "moved")
    continued = student(**settings, teacher="moved", out=None)
    assert continued.steps_now < 4
    assert_same_run(continued.out, "unbroken")
    assert saved("unbroken")["model"].keys() == nets.Tiny(2).state_dict().keys()

    train(**SMALL, data=root / "more", image_size=24, lr=0.01, out="moved", fresh=True)
    with pytest.raises(UserError, match="the teacher's weights"):
        student(**settings, teacher="moved", out="unbroken")
    shutil.rmtree("moved")
    assert main.run(["eval", str(continued.out)]) == 0


def test_the_teachers_outputs_can_be_named(student):
    Path("same.txt").write_text("ant\r\nwasp\r\ncow\r\n")
    Path("swapped.txt").write_text("cow\nbee\nant\n")
    student(out="reference")
    student(teacher_classes="same.txt")
    assert metrics() == metrics("reference")
    with pytest.raises(UserError, match="the teacher's weights, classes or input"):
        student(teacher_classes="swapped.txt")


@given(st.permutations("abcdefg"), st.lists(st.sampled_from("abcdefg"), min_size=1, unique=True))
def test_each_class_is_matched_with_the_output_of_its_name(offered, wanted):
    outputs = matching_outputs(dtrain.Config(), offered, len(offered), Classification(len(wanted), wanted))
    assert [offered[number] for number in outputs] == wanted


@pytest.mark.parametrize("names", [["0", "1"], ["n01440764", "n01443537"]])
def test_unnamed_outputs_fit_classes_that_have_only_one_order(names):
    assert matching_outputs(dtrain.Config(), None, 2, Classification(2, names)) == [0, 1]


@pytest.mark.parametrize(
    ("offered", "count", "wanted", "message"),
    [
        (None, 2, ["cat", "dog"], "each of cat, dog, and its 2 are unnamed"),
        (None, 3, ["n01440764", "n01443537"], "its 3 are unnamed"),
        (["cat", "cow"], 2, ["cat", "dog"], "one output for each of dog, and its 2 are cat, cow"),
        (["crane", "cat", "crane"], 3, ["cat", "crane"], "one output for each of crane, and its 3"),
    ],
)
def test_classes_that_cannot_be_matched_are_refused(offered, count, wanted, message):
    with pytest.raises(UserError, match=f"{message}.*--teacher-classes"):
        matching_outputs(dtrain.Config(), offered, count, Classification(len(wanted), wanted))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"teacher": "resnet5O"}, "no such run, file or published model"),
        ({"teacher": "resnet18"}, "both a published model and a run's folder"),
        ({"teacher": "bare.pt"}, "does not say how to build its model"),
        ({"teacher": "two.txt"}, "--teacher .*two.txt cannot be loaded.*damaged"),
        ({"teacher": None, "temperature": 4}, "--temperature is for distillation"),
        ({"teacher_classes": "two.txt"}, "has 2 names, and the teacher has 3 outputs"),
        ({"teacher_image_size": 2}, "Check --teacher-image-size"),
        ({"channels": 4}, r"takes images with 3 channel\(s\)"),
    ],
)
def test_a_mistake_is_refused_before_the_folder_is_made(student, settings, message):
    Path("two.txt").write_text("ant\ncow\n")
    Path("resnet18/checkpoints").mkdir(parents=True)
    torch.save(nets.plain(2).state_dict(), "bare.pt")
    with pytest.raises(UserError, match=message):
        student(**settings)
    assert not Path("run").exists()


def test_a_teacher_of_other_pixels_or_one_that_still_trains_is_refused():
    def resolved_student(**settings):
        image = {"image_size": 8, "interpolation": "bilinear", "mean": 0.5, "std": 0.5}
        return ResolvedConfig(**image | {"teacher": "t"} | settings)

    with pytest.raises(UserError, match="--pixel-range 0 4095"):
        check_for_new_student(Weights("t", {"pixel_range": (0, 4095)}), resolved_student(pixel_range=(0, 255)))
    Path("busy").mkdir()
    Path("busy/summary.json").write_text('{"format": 1, "status": "interrupted", "starts": []}')
    with pytest.raises(UserError, match="has not finished"):
        check_for_new_student(Weights("t", {"mean": (0.5,)}), resolved_student(teacher="busy"))


def test_a_train_step_must_return_logits_to_distil(student):
    with pytest.raises(UserError, match="must also return the model's 'logits'"):
        student({"train_step": lambda model, batch: {"loss": model(batch.images).mean()}})


def test_a_students_config_trains_it_alone_without_the_teacher():
    Path("student.toml").write_text('teacher = "large"\ntemperature = 4\nlr = 0.3\n')
    assert dtrain.Config(recipe="student.toml", teacher="none") == dtrain.Config(lr=0.3)
