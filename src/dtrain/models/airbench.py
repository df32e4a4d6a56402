"""A network that learns small images in a few epochs, after Keller Jordan's airbench (2024, arXiv:2404.00498).

Neighbouring pixels are nearly equal, and an ordinary first layer spends its early epochs on learning to look past
that. Here the first layer is computed from the training images and never trained: it *whitens* each 2x2 patch, which
gives every direction of variation the same variance. The later convolutions start as the identity, so that the
whitened signal reaches the head from the first step.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

_PATCH = 2
_VARIANCE_FLOOR = 5e-4  # or the directions in which patches hardly vary would be amplified without bound
_NORM_MOMENTUM = 0.4  # the weights move fast, so the running statistics must forget fast


class AirbenchNet(nn.Module):
    """A frozen whitening layer, blocks of two convolutions, global max pooling and a linear head.

    Call `whiten` before training it from scratch.

    Args:
        num_classes: The number of outputs.
        in_channels: The images' channels.
        widths: Each block's output channels. A block halves the height and the width.
        first_kernel: The kernel size of each block's first convolution, which comes before the pooling and so does
            most of the arithmetic. With 2, it does less than half as much.
    """

    def __init__(
        self, num_classes: int, in_channels: int = 3, widths: Sequence[int] = (64, 256, 256), first_kernel: int = 3
    ) -> None:
        super().__init__()
        # Grey images get as many filters as RGB, so that weights trained on either fit the other.
        filters = 2 * max(3, in_channels) * _PATCH**2
        self.whitening = nn.Conv2d(in_channels, filters, _PATCH, bias=False).requires_grad_(False)
        self.activation = nn.GELU()
        self.blocks = nn.Sequential(*(_block(*channels, first_kernel) for channels in pairwise((filters, *widths))))
        self.head = nn.Linear(widths[-1], num_classes)
        nn.init.normal_(self.head.weight, std=1 / widths[-1])
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [batch, channels, height, width], to logits, [batch, num_classes]."""
        features = self.blocks(self.activation(self.whitening(x)))
        return self.head(features.amax(dim=(2, 3)))

    def whiten(self, images: Iterable[np.ndarray]) -> None:
        """Compute the first layer from some normalised training images, each float64 [height, width, channels]."""
        variances, directions = np.linalg.eigh(np.mean([_patch_moments(image) for image in images], axis=0))
        strongest_first = (directions / np.sqrt(variances + _VARIANCE_FLOOR)).T[::-1]
        weight = self.whitening.weight
        filters = np.resize(strongest_first, (len(weight) // 2, *weight.shape[1:]))  # this repeats a grey image's
        # Each filter comes with its negative, so that the activation loses nothing.
        weight.copy_(torch.from_numpy(np.concatenate([filters, -filters])))


def _patch_moments(image: np.ndarray) -> np.ndarray:
    """The mean product of each two values of a patch, over all the patches of `image`."""
    windows = sliding_window_view(image, (_PATCH, _PATCH), axis=(0, 1))
    patches = windows.reshape(-1, image.shape[2] * _PATCH**2)
    return np.einsum("ni,nj->ij", patches, patches) / len(patches)  # unlike `@`, it rounds alike on any threads


def _block(in_channels: int, out_channels: int, first_kernel: int) -> nn.Sequential:
    return nn.Sequential(
        _identity_conv(in_channels, out_channels, first_kernel),
        nn.MaxPool2d(2),
        _norm(out_channels),
        nn.GELU(),
        _identity_conv(out_channels, out_channels, 3),
        _norm(out_channels),
        nn.GELU(),
    )


def _identity_conv(in_channels: int, out_channels: int, kernel: int) -> nn.Conv2d:
    """Its first filters each pass on one input channel. Any further ones are random."""
    conv = nn.Conv2d(in_channels, out_channels, kernel, padding=(kernel - 1) // 2, bias=False)
    nn.init.dirac_(conv.weight[:in_channels])
    return conv


def _norm(channels: int) -> nn.BatchNorm2d:
    """A batch norm that learns only its bias."""
    norm = nn.BatchNorm2d(channels, momentum=_NORM_MOMENTUM)
    norm.weight.requires_grad_(False)
    return norm
