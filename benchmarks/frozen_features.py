"""The script that fine-tuning must beat: frozen DINOv2 features, and scikit-learn's logistic regression.

    python benchmarks/frozen_features.py TRAIN_FOLDER TEST_FOLDER

It prints the top-1 accuracy in per cent.
"""

import sys

import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": 224})


@torch.inference_mode()
def features_and_labels(folder: str) -> tuple[torch.Tensor, list[int]]:
    photos = ImageFolder(folder, transform)
    return torch.cat([model(images) for images, _ in DataLoader(photos, batch_size=16)]), photos.targets


head = LogisticRegression(max_iter=1000).fit(*features_and_labels(sys.argv[1]))
print(100 * head.score(*features_and_labels(sys.argv[2])))
