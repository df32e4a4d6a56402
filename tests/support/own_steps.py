"""Train steps and a callback, with a plain PyTorch loop to hold them against."""

import torch
import torch.nn.functional as F
from torch import nn

import dtrain

# 19 samples do not divide evenly among 3 ranks, nor a rank's part into micro-batches of 4.
SETTINGS = {
    "max_samples": 192,
    "batch_size": 19,
    "steps": 6,
    "log_every": 1,
    "schedule": "constant",
    "augment": "padded-crop",
    "workers": 0,
    "threads": 1,
    "precision": "fp32",
    "device": "cpu",
    "out": "run",
}


class TwoHeads(nn.Module):
    """Without batch norm or dropout, so that any number of ranks computes the same gradient."""

    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(3, 6, kernel_size=3, stride=4)
        self.side = nn.Linear(24, 1)
        self.head = nn.Linear(24, 10)

    def forward_features(self, images):
        return F.adaptive_avg_pool2d(self.convolution(images).tanh(), 2).flatten(1)

    def forward(self, images):
        return self.head(self.forward_features(images))


def new_model():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return TwoHeads()


def train_with(train_step, callbacks=(), **settings):
    config = dtrain.Config(**SETTINGS | settings)
    return dtrain.train(config, model=new_model(), train_step=train_step, callbacks=callbacks)


def losses(model, images, targets, with_side=True):
    features = model.forward_features(images)
    logits = model.head(features)
    if not with_side:
        return {"loss": F.cross_entropy(logits, targets), "logits": logits}
    penalty = (model.side(features) - 1).square().mean()
    return {"loss": F.cross_entropy(logits, targets) + 0.3 * penalty, "logits": logits, "penalty": penalty}


def with_penalty(model, batch):
    return losses(model, batch.images, batch.targets)


def with_penalty_in_even_steps(model, batch):
    return losses(model, batch.images, batch.targets, with_side=batch.step % 2 == 0)


def plain_loop(with_side=lambda step: True, skipped=()):
    """The weights after the run's steps, and what `losses` gave in each."""
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    loader = dtrain.Loader("shapes", 19, augment="padded-crop", max_samples=192, device="cpu")
    history = []
    for step, (images, labels) in zip(range(SETTINGS["steps"]), loader, strict=False):
        history.append(losses(model, images, labels, with_side(step)))
        if step not in skipped:
            optimizer.zero_grad()
            history[-1]["loss"].backward()
            optimizer.step()
    return model.state_dict(), history


def meddle(report):
    """A callback that does all that looking at a model can involve, and worse."""
    report.model.train()
    report.model(torch.randn(4, 3, 32, 32)).square().sum().backward()
    torch.optim.SGD(report.model.parameters(), lr=1).step()
    report.model.requires_grad_(False)
    report.values.clear()
