"""The operations that a policy chooses from, under the names that the papers give them."""

from collections.abc import Callable

from dtrain.data.transforms import kernels
from dtrain.data.transforms.kernels import Colour, Image

# Each is called as operation(image, magnitude, fill), where `fill` is the colour of what a move uncovers. The policies
# choose by position in this table, so its order is part of the stored format.
OPERATIONS: dict[str, Callable[[Image, float, Colour], Image]] = {
    "Identity": lambda image, _, fill: image,
    "ShearX": lambda image, slope, fill: kernels.shear(image, slope, 0, fill),
    "ShearY": lambda image, slope, fill: kernels.shear(image, 0, slope, fill),
    "TranslateX": lambda image, pixels, fill: kernels.translate(image, int(pixels), 0, fill),
    "TranslateY": lambda image, pixels, fill: kernels.translate(image, 0, int(pixels), fill),
    "Rotate": lambda image, degrees, fill: kernels.rotate(image, -degrees, fill),
    "Brightness": lambda image, change, fill: kernels.adjust_brightness(image, 1 + change),
    "Color": lambda image, change, fill: kernels.adjust_saturation(image, 1 + change),
    "Contrast": lambda image, change, fill: kernels.adjust_contrast(image, 1 + change),
    "Sharpness": lambda image, change, fill: kernels.adjust_sharpness(image, 1 + change),
    "Posterize": lambda image, bits, fill: kernels.posterize(image, int(bits)),
    "Solarize": lambda image, threshold, fill: kernels.solarize(image, threshold),
    "AutoContrast": lambda image, _, fill: kernels.autocontrast(image),
    "Equalize": lambda image, _, fill: kernels.equalize(image),
    "Invert": lambda image, _, fill: kernels.invert(image),
    "SolarizeAdd": lambda image, amount, fill: kernels.solarize_add(image, int(amount)),
}
