"""A nine-layer residual network for small images, after David Page's "How to Train Your ResNet"."""

from torch import Tensor, nn
from torchvision.ops import StochasticDepth


def _convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    # Pooling first leaves batch norm and ReLU a quarter of the work.
    shrink = nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity()
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, shrink, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_convolution(width, width), _convolution(width, width), StochasticDepth(0, "row"))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class ResNet9(nn.Module):
    def __init__(self, num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.features = nn.Sequential(
            _convolution(3, width),
            _convolution(width, 2 * width, pool=True),
            _Residual(2 * width),
            _convolution(2 * width, 4 * width, pool=True),
            _convolution(4 * width, 8 * width, pool=True),
            _Residual(8 * width),
        )
        self.head = nn.Linear(8 * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        # Maxima of normalised features are large; unscaled, they make a high learning rate diverge.
        return self.head(self.features(x).amax((2, 3)) * 0.125)
