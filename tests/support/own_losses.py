"""Losses and steps that learn something of their own, for `--loss` and `--train-step`."""

import torch
import torch.nn.functional as F
from torch import nn


class Calibrated(nn.Module):
    """It has a scale and a matrix to train, a running mean that it replaces at each step, and constant weights."""

    def __init__(self, first_weight=2.0, momentum=0.0):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.mixing = nn.Parameter(torch.eye(10))
        self.register_buffer("centre", torch.zeros(10))
        self.register_buffer("weights", torch.tensor([first_weight] + [1.0] * 9))
        self.momentum = momentum

    def forward(self, outputs, targets):
        logits = self.scale * outputs @ self.mixing - self.centre
        if self.training:
            self.centre = self.centre.lerp(outputs.detach().mean(0), self.momentum)
        return F.cross_entropy(logits, targets, self.weights, reduction="none")


class CalibratedStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = Calibrated()

    def forward(self, model, batch):
        return {"loss": self.loss(model(batch.images), batch.targets)}
