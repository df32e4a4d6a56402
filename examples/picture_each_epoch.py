"""A callback that saves a picture each epoch: the filters of the model's first convolution.

    python examples/picture_each_epoch.py
    torchrun --nproc_per_node=2 examples/picture_each_epoch.py

The pictures appear in runs/picture-each-epoch/pictures/. The same function also serves on the command line:

    dtrain --callback examples/picture_each_epoch.py:save_filters
"""

import torch.nn.functional as F
from torch import nn
from torchvision.utils import save_image

import dtrain


def save_filters(report):
    """Rank 0 alone calls this, after each report. There is always a report at the end of an epoch."""
    if not report.ends_epoch:
        return
    first_convolution = next(module for module in report.model.modules() if isinstance(module, nn.Conv2d))
    filters = F.interpolate(first_convolution.weight.detach(), size=48)  # [filters, 3, 48, 48]

    # A resumed run may repeat an epoch. With the epoch in its name, the picture then replaces the earlier one.
    path = report.out / "pictures" / f"epoch-{report.epoch + 1:03}.png"
    path.parent.mkdir(exist_ok=True)
    save_image(filters, path, nrow=4, normalize=True)
    print(f"Saved {path}, at a training loss of {report.values['train/loss']:.3f}")


if __name__ == "__main__":
    config = dtrain.Config(
        data="shapes",
        max_samples=1024,
        model_args={"width": 8},
        epochs=3,
        batch_size=32,
        out="runs/picture-each-epoch",
    )
    dtrain.train(config, callbacks=[save_filters])
