"""A nine-layer residual network for small images, after David Page's "How to Train Your ResNet"."""

from torch import Tensor, nn
from torchvision.ops import StochasticDepth

# The maxima of normalised features are large. Unscaled, they make a high learning rate diverge.
_FEATURE_SCALE = 0.125


class ResNet9(nn.Module):
    """Eight convolutions, global max pooling and a linear head, for images of about 32x32 pixels.

    Args:
        num_classes: The number of outputs.
        width: The first convolution's output channels. They double at each of the three poolings.
    """

    def __init__(self, num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _conv_block(3, width),
            _conv_block(width, 2 * width, pool=True),
            _Residual(2 * width),
            _conv_block(2 * width, 4 * width, pool=True),
            _conv_block(4 * width, 8 * width, pool=True),
            _Residual(8 * width),
        )
        self.head = nn.Linear(8 * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        """Map images, [batch, channels, height, width], to logits, [batch, num_classes]."""
        pooled = self.features(x).amax(dim=(2, 3))
        return self.head(pooled * _FEATURE_SCALE)


class _Residual(nn.Module):
    """Two convolutions whose result is added to their input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _conv_block(width, width),
            _conv_block(width, width),
            StochasticDepth(p=0, mode="row"),  # does nothing unless --drop-path sets its probability
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


def _conv_block(in_channels: int, out_channels: int, pool: bool = False) -> nn.Sequential:
    """A 3x3 convolution, batch norm and ReLU. With `pool`, the height and width are halved."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size=3, padding=1, bias=False),
        # Pooling here, rather than last, leaves batch norm and ReLU a quarter of the work.
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
        nn.BatchNorm2d(out_channels),
        nn.ReLU(inplace=True),
    )
