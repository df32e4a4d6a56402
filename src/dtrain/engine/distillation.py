"""Distillation (Hinton et al., 2015), as a train step that wraps another."""

from typing import Any

import torch
from torch import nn

from dtrain.distributed.launch import autocast
from dtrain.engine.train_step import TrainBatch, TrainStep, checked_output
from dtrain.errors import UserError
from dtrain.runs.teacher import Teacher
from dtrain.tasks import Task


def with_teacher(train_step: TrainStep, teacher: Teacher, task: Task, weight: float) -> TrainStep:
    """A step whose loss is `(1 - weight) * the loss of train_step + weight * the distance from the teacher's answers`.

    Both terms are means over samples, so the sum is the same however ranks and micro-batches divide a batch.
    """

    def distilling_step(model: nn.Module, batch: TrainBatch) -> dict[str, Any]:
        answers = teacher.model(batch.images)  # first, so that its memory is free again before the student needs it
        returned = train_step(model, batch)
        label_loss = checked_output(returned).loss
        logits = returned.get("logits")
        if logits is None or not logits.requires_grad or logits.numel() != answers.numel():
            raise UserError(
                "With --teacher, --train-step must also return the model's 'logits': a row for each image, "
                "without .detach()."
            )
        with autocast(logits.device, torch.float32):
            distill_loss = teacher.loss(task.outputs_from(logits), task.outputs_from(answers))
        loss = (1 - weight) * label_loss + weight * distill_loss
        return {**returned, "loss": loss, "label_loss": label_loss, "distill_loss": distill_loss}

    return distilling_step
