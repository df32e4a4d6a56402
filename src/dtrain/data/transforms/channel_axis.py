"""Which axis of an array or a tensor holds the channels.

By convention an array is [H, W, C] and a tensor is [C, H, W]. But `torch.from_numpy(photo)` and rasterio's arrays
have their channels on the other side. Taken by the convention, a [3, 32, 32] array would be an image of 3 rows and
32 channels, and would train without an error.
"""

from dtrain.errors import UserError

_MOST_COLOURS = 4  # grey, RGB or RGBA


def is_on_the_other_side(shape: tuple[int, ...], usual_axis: int, channels: int | None) -> bool:
    """Return whether an image has its channels at the other end of its shape than the convention says.

    Args:
        shape: The image's three sides.
        usual_axis: Where the convention has the channels: 0 for a tensor, and 2 for an array.
        channels: How many channels the user says that the image has, or None.

    Raises:
        UserError: If it could be either, and `channels` does not tell.
    """
    usual, middle, other = shape[usual_axis], shape[1], shape[2 - usual_axis]
    if usual <= _MOST_COLOURS or usual == channels:
        return False
    if other == channels:
        return True
    if usual <= other or other == middle:  # a multispectral image, or a square patch with many bands
        return False
    if other <= _MOST_COLOURS:
        return True
    first, _, last = shape
    raise UserError(
        f"An image of the shape {list(shape)} has two readings: {first} channels of {middle}x{last}, or {last} "
        f"channels of {first}x{middle}. Say which with --channels {first} or --channels {last}."
    )
