"""A train step of your own: cross-entropy, plus a loss on the model's features.

    python examples/feature_loss.py
    torchrun --nproc_per_node=2 examples/feature_loss.py

The extra term pulls each image's features towards the head's weights for its class. Its curve is
`train/feature_loss`. Kill the run and start it again, and it ends with the same weights as an unbroken one.
"""

import torch
import torch.nn.functional as F
from torch import nn

import dtrain


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        layers = []
        for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
            layers += [nn.Conv2d(inputs, outputs, 3, stride=2, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(64, num_classes)

    def forward_features(self, images):
        return self.body(images).mean(dim=(2, 3))

    def forward(self, images):  # evaluation calls this, and never the train step
        return self.head(self.forward_features(images))


def train_step(model, batch):
    """`model` is the bare model. dtrain does the autocast, the backward pass, accumulation and the all-reduce."""
    features = model.forward_features(batch.images)
    logits = model.head(features)
    feature_loss = (1 - F.cosine_similarity(features, model.head.weight[batch.labels])).mean()
    loss = F.cross_entropy(logits, batch.targets) + 0.5 * feature_loss
    return {"loss": loss, "logits": logits, "feature_loss": feature_loss}


if __name__ == "__main__":
    torch.manual_seed(0)  # the model is built here, so its first weights are this script's to seed
    config = dtrain.Config(data="shapes", epochs=3, batch_size=64, out="runs/feature-loss")
    dtrain.train(config, model=Net(num_classes=10), train_step=train_step)
