"""The padded crop and the flip of a whole batch at once, for a data set that is one array, such as CIFAR.

Small images that need no resizing would spend most of their time in Python if they went one by one. The work
is written twice. On the host it is NumPy's, which copies whole rows where torch goes byte by byte, and which
has no thread pool to wait for when the cores are busy.
"""

import numpy as np
import torch


def crop_and_flip(
    pixels: torch.Tensor, indices: np.ndarray, padding: int, offsets: np.ndarray, flipped: np.ndarray
) -> torch.Tensor:
    """Gather a batch from a data set, then pad, crop and flip it. Return new uint8 [N, H, W, C] on the same device.

    Args:
        pixels: The whole data set, uint8 [samples, H, W, C].
        indices: int64 [N], the samples to gather.
        padding: The width of the black border. With 0 there is no crop.
        offsets: int64 [2, N], each crop's top and left in the padded image.
        flipped: int64, the rows of the batch to mirror.
    """
    if pixels.device.type == "cpu":
        return torch.from_numpy(crop_and_flip_array(pixels.numpy(), indices, padding, offsets, flipped))
    return crop_and_flip_tensor(pixels, indices, padding, offsets, flipped)


def crop_and_flip_array(
    pixels: np.ndarray, indices: np.ndarray, padding: int, offsets: np.ndarray, flipped: np.ndarray
) -> np.ndarray:
    """`crop_and_flip` in NumPy."""
    batch = pixels[indices]
    count, height, width, channels = batch.shape
    if padding:
        padded = np.zeros((count, height + 2 * padding, width + 2 * padding, channels), np.uint8)
        padded[:, padding:-padding, padding:-padding] = batch
        crops = _all_crops(torch.from_numpy(padded), height, width).numpy()
        batch = crops[np.arange(count), offsets[0], offsets[1]]
    batch = np.ascontiguousarray(batch)
    whole_pixels = batch.view(f"V{channels}")  # a pixel's channels as one item, which moves in one copy
    whole_pixels[flipped] = whole_pixels[flipped, :, ::-1]
    return batch


def crop_and_flip_tensor(
    pixels: torch.Tensor, indices: np.ndarray, padding: int, offsets: np.ndarray, flipped: np.ndarray
) -> torch.Tensor:
    """`crop_and_flip` in torch, without waiting for the device."""

    def to_device(array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(pixels.device, non_blocking=True)

    batch = pixels[to_device(indices)]
    count, height, width, channels = batch.shape
    if padding:
        padded = pixels.new_zeros((count, height + 2 * padding, width + 2 * padding, channels))
        padded[:, padding:-padding, padding:-padding] = batch
        crops = _all_crops(padded, height, width)
        batch = crops[to_device(np.arange(count)), to_device(offsets[0]), to_device(offsets[1])]
    rows = to_device(flipped)
    batch[rows] = batch[rows].flip(2)
    return batch


def _all_crops(padded: torch.Tensor, height: int, width: int) -> torch.Tensor:
    """View every possible crop of each image, without a copy: [N, top, left, H, W, C]."""
    return padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
