"""A model that remembers every image that it was trained on, and a folder of images that say who they are."""

from pathlib import Path

import torch
from PIL import Image
from torch import nn

SETTINGS = {
    "model": f"{Path(__file__)}:Remembering", "batch_size": 4, "epochs": 2, "schedule": "constant", "augment": "none",
    "normalize": False, "workers": 0, "threads": 1, "precision": "fp32", "device": "cpu", "cache": "none",
}  # fmt: skip


class Remembering(nn.Module):
    """`seen` is a buffer, so it travels with the weights through checkpoints, branches and `--pretrained`."""

    def __init__(self, num_classes):
        super().__init__()
        self.head = nn.Linear(3, num_classes)
        self.register_buffer("seen", torch.zeros(256))

    def forward(self, images):
        colours = images.mean((2, 3))
        if self.training:
            self.seen[(colours[:, 0] * 255).round().long().clamp(0, 255)] = 1
        return self.head(colours)


def add_image(folder, number):
    """Its red channel spells `number`, and so does its name."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (4, 4), (number, 7 * number % 256, 9)).save(Path(folder, f"{number}.png"))


def write_images(root, numbers):
    for number in numbers:
        add_image(Path(root, "ant" if number % 2 else "bee"), number)


def numbers_seen(run):
    """The images that the run's latest weights were trained on."""
    state = torch.load(Path(run, "checkpoints", "last.pt"), weights_only=True)
    return set(state["model"]["seen"].nonzero().flatten().tolist())


def numbers_in_table(path):
    """The images that a table of predictions lists."""
    rows = Path(path).read_text().splitlines()[1:]
    return {int(Path(row.split(",")[0]).stem) for row in rows}
