"""Runs whose model gives outputs that a test chose.

Each image spells its number, and the model looks its output up in a table. So no rank, batch or weight can change an
output, and any difference in a score is the metric's own.
"""

import torch
from PIL import Image
from torch import nn

import dtrain

CLASSES = ["ant", "bee", "cat", "dog", "eel", "fox"]
OF_CLASSES = ["balanced-accuracy", "precision", "recall", "f1", "auroc", "average-precision", "ece"]
OF_TAGS = ["auroc", "precision", "recall", "f1"]
OF_VALUES = ["rmse", "r2"]


class Lookup(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.register_buffer("outputs", outputs.reshape(len(outputs), -1))
        self.idle = nn.Parameter(torch.zeros(1))  # a run needs something to train

    def forward(self, images):
        numbers = (images[:, 0, 0, 0] * 255).round().long() % len(self.outputs)
        return self.outputs[numbers] + 0 * self.idle


class Numbered:
    """The samples `numbers` of a table of labels. Each `split` has other pixels, so that none holds copies."""

    def __init__(self, numbers, labels, split=0):
        self.split = split
        self.numbers = list(numbers)
        self.targets = labels[self.numbers].numpy()
        self.classes = None if labels.is_floating_point() else CLASSES

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return Image.new("RGB", (4, 4), (self.numbers[index], self.split, 0)), self.targets[index]


def classification(count=53, seed=0):
    """Logits and labels, in uneven classes. No sample is a dog, though some are taken for one. Two are tied."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor([8.0, 4, 2, 0, 2, 1]), count, replacement=True, generator=generator)
    labels[:2] = torch.tensor([0, 1])
    logits = 2 * torch.randn(count, len(CLASSES), generator=generator) + 2 * nn.functional.one_hot(labels, len(CLASSES))
    logits[-1] = logits[0]
    return logits, labels


def tags(count=53, seed=0):
    """Logits and labels, a fifth of them unknown. No sample has a dog, and none lacks a fox. Many logits are tied."""
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(count, len(CLASSES), generator=generator) < torch.tensor([0.5, 0.3, 0.1, 0, 0.8, 1])).long()
    logits = (2 * torch.randn(labels.shape, generator=generator) + 2 * labels - 1).round()
    logits[:, 0] = 30 + logits[:, 0]  # a float32 sigmoid would round all of these to 1
    labels[torch.rand(labels.shape, generator=generator) < 0.2] = -1
    labels[:2, :2] = torch.tensor([[1, 0], [0, 1]])
    return logits, labels


def regression(scale, count=53, seed=0, width=()):
    """Outputs and targets of about the size `scale`, shaped [count, *width]."""
    generator = torch.Generator().manual_seed(seed)
    targets = 3 + torch.randn(count, *width, generator=generator)
    outputs = targets + 0.5 * torch.randn(count, *width, generator=generator)
    return outputs * scale, targets * scale


def train_on(outputs, labels, parts=None, **settings):
    """Take two steps. The validation set is the whole table, and the test set is its first two samples."""
    everything = range(len(labels))
    data = tuple(Numbered(numbers, labels, split) for split, numbers in enumerate([everything, everything, range(2)]))
    fixed = {"augment": "none", "normalize": False, "workers": 0, "threads": 1, "device": "cpu", "precision": "fp32"}
    config = dtrain.Config(**{"steps": 2, "batch_size": 14, "out": "run"} | fixed | settings)
    return dtrain.train(config, model=Lookup(outputs), data=data, **(parts or {}))
