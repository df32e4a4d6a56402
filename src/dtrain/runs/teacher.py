"""The teacher of a distillation: a trained model that takes the student's batches, and answers in its classes.

A teacher is never trained. It is no part of the student's model, so DDP, the optimizer and the checkpoints do not
hold it, and every start of the run loads it again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn

from dtrain.config import Config, ResolvedConfig
from dtrain.config.values import height_width, is_placeholder
from dtrain.errors import UserError
from dtrain.models.head_and_stem import check_model, logits_of
from dtrain.models.hub import names
from dtrain.models.modes import to_device
from dtrain.models.weights import Weights
from dtrain.runs import run_files, trained
from dtrain.runs.teacher_classes import matching_outputs
from dtrain.runtime.seeding import digest
from dtrain.tasks import Task
from dtrain.tasks.base import Loss

_INPUT_SETTINGS = ("image_size", "interpolation", "mean", "std")


class TeacherModel(nn.Module):
    """A trained model, behind the conversions that fit it to the student's images and classes.

    Args:
        model: The trained model.
        own: Its settings.
        student: The settings with which the images were normalised.
        outputs: For each of the student's outputs, the number of the model's output that means the same.
    """

    def __init__(self, model: nn.Module, own: ResolvedConfig, student: ResolvedConfig, outputs: list[int]) -> None:
        super().__init__()
        self.model = model
        self._size = height_width(own.eval_image_size)
        self._filter = own.interpolation
        self.outputs = nn.Buffer(torch.tensor(outputs))
        self.mean, self.std = _per_channel(own.mean), _per_channel(own.std)
        self.student_mean, self.student_std = _per_channel(student.mean), _per_channel(student.std)

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """Map the student's input, [N, C, H, W], to the teacher's logits, [N, the student's outputs]."""
        pixels = self._resized(images * self.student_std + self.student_mean)  # on the 0-1 scale
        images = (pixels - self.mean) / self.std  # this also spreads one grey channel over three
        logits, _ = logits_of(self.model(images.contiguous(memory_format=torch.channels_last)))
        return logits.reshape(len(images), -1)[:, self.outputs]

    def _resized(self, pixels: Tensor) -> Tensor:
        if pixels.shape[2:] == self._size:
            return pixels
        if self._filter == "nearest":
            return F.interpolate(pixels, self._size, mode="nearest-exact")
        return F.interpolate(pixels, self._size, mode=self._filter, antialias=True).clamp(0, 1)  # bicubic overshoots


def _per_channel(values: tuple[float, ...]) -> Tensor:
    return nn.Buffer(torch.tensor(values).view(-1, 1, 1))


@dataclass(frozen=True)
class Teacher:
    model: TeacherModel  # on the device, in evaluation mode
    loss: Loss  # of the student's outputs and the teacher's
    config: ResolvedConfig  # the teacher's own
    digest: str  # of all that decides its answers, except for the code of a user's model
    description: str  # for the lines that open a run


def find_teacher_weights(name: str) -> Weights:
    """What `--teacher` names: a run, a checkpoint, an export, a model's folder or a published model."""
    path = Path(name)
    is_published = name.startswith(("hf/", "timm/")) or name in torchvision.models.list_models(torchvision.models)
    is_run = (path / "checkpoints").is_dir()
    if is_published and is_run:
        raise UserError(
            f"--teacher {name} is both a published model and a run's folder. For the run, write ./{name}. For the "
            "published model, rename that folder."
        )
    if not is_published and not path.exists():
        raise UserError(
            f"--teacher {name}: there is no such run, file or published model. It takes a run's folder, "
            "a checkpoint, an export, a model's folder, a torchvision name, timm/NAME or hf/OWNER/NAME."
        )

    with _blaming_the_teacher(name):
        if is_published or (path / "config.json").is_file():
            weights = trained.find_weights(Config(model=name, pretrained=True))
            assert weights is not None
            return replace(weights, made_with={**weights.made_with, "model": name})
        weights = trained.find_weights(Config(pretrained=name))
    assert weights is not None
    model = (weights.settings or weights.made_with).get("model")
    if model is None or is_placeholder(model):
        raise UserError(
            f"--teacher {name} does not say how to build its model. Give a run whose --model is a name or a "
            "file.py:function, or call your teacher in a --train-step."
        )
    return weights


@contextmanager
def _blaming_the_teacher(name: str) -> Iterator[None]:
    """A teacher is loaded by the code of `--model` and `--pretrained`, whose messages name those flags."""
    try:
        yield
    except UserError as error:
        raise UserError(f"--teacher {name} cannot be loaded. As a model of its own, it gives this: {error}") from error


def build_teacher(
    weights: Weights, student: ResolvedConfig, task: Task, label_loss: Loss, device: torch.device
) -> Teacher:
    """Build the teacher on `device`, and check that it can teach this student. It uses no collective.

    Args:
        weights: What `find_teacher_weights` returned.
        student: The run's settings.
        task: The run's task.
        label_loss: The loss with which the run compares outputs with labels.
        device: Where the student is.
    """
    name = str(student.teacher)
    loss = task.distillation_loss(label_loss, student.temperature)
    own = _settings_of_teacher(weights, student)
    _check_suits(name, weights, own, student)
    num_outputs = weights.outputs or task.num_outputs
    outputs = matching_outputs(student, weights.classes, num_outputs, task)

    with _blaming_the_teacher(name), torch.no_grad():
        model = trained.rebuild(own, weights, num_outputs)
        to_device(model, device)
        blank = torch.zeros(1, *own.eval_input_shape, device=device)
        check_model(model, own.model, blank, num_outputs, "Check --teacher-image-size.")
    fitted = TeacherModel(model, own, student, outputs).to(device).eval().requires_grad_(False)

    channels, height, width = own.eval_input_shape
    origin = name if name == own.model else f"{own.model} from {weights.name}"
    description = f"{origin}, on {channels}x{height}x{width} images"
    if len(outputs) < num_outputs:
        description += f", with {len(outputs):,} of its {num_outputs:,} outputs"
    # A published model's digest is only a tag, such as IMAGENET1K_V1. Any other is of a file, wherever that lies.
    source = name if weights.state is None and not names.is_repository(name) else ""
    answers = digest(source, weights.digest, outputs, height, width, own.interpolation, own.mean, own.std)
    return Teacher(fitted, loss, own, answers, description)


def _settings_of_teacher(weights: Weights, student: ResolvedConfig) -> ResolvedConfig:
    """Its `eval_image_size` is the size that it gets. By default that is the size at which it was trained."""
    settings = dict(weights.settings)
    if not settings:
        settings = {name: getattr(student, name) for name in _INPUT_SETTINGS}  # in case its repository states none
        settings |= {**weights.preprocessing, **weights.made_with, "pretrained": weights.state is None}
        if student.teacher_image_size and weights.state is None:  # published weights are fitted to any size
            settings["image_size"] = student.teacher_image_size
    settings["eval_image_size"] = student.teacher_image_size or settings["image_size"]
    settings |= {"drop_path": 0, "eval_flip": False, "eval_transform": None}
    return ResolvedConfig(**settings)


def _check_suits(name: str, weights: Weights, own: ResolvedConfig, student: ResolvedConfig) -> None:
    if weights.outputs == 0:
        raise UserError(
            f"--teacher {name} is a backbone without a head, so it has no answers to teach. Fine-tune it on your "
            f"data with --model {name}, and give that run as the teacher."
        )
    if len(student.mean) not in (1, len(own.mean)):
        raise UserError(
            f"--teacher {name} takes images with {len(own.mean)} channel(s), and this run's have "
            f"{len(student.mean)}. Choose another teacher, or give --channels {len(own.mean)}."
        )


def check_for_new_student(weights: Weights, student: ResolvedConfig) -> None:
    """Refuse a teacher whose answers would be for other pixels or another task, or may change while it teaches."""
    name, own = str(student.teacher), _settings_of_teacher(weights, student)
    if own.task not in (None, student.task):  # published weights do not state a task
        raise UserError(
            f"--teacher {name} was trained for {own.task}, and this run is for {student.task}. Choose a teacher of "
            "the same task."
        )
    if not weights.preprocessing:
        raise UserError(f"--teacher {name} does not say what input it expects. Add its preprocessor_config.json.")
    if own.pixel_range and student.pixel_range and own.pixel_range != student.pixel_range:
        low, high = own.pixel_range
        raise UserError(f"--teacher {name} was trained with --pixel-range {low:g} {high:g}. Give this run the same.")
    if run_files.read_summary(Path(name)).get("status", "finished") != "finished":
        raise UserError(
            f"--teacher {name} has not finished, and this run could not continue once its weights change. Finish it, "
            f"or give --teacher a copy of {weights.name}."
        )
