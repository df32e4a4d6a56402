"""Decoding crops of a JPEG as a function of its bytes, for fuzzing, and some files to start from."""

import random
import zlib
from contextlib import suppress

import numpy as np
import simplejpeg

from dtrain.data.transforms import geometry, jpeg, jpeg_regions
from dtrain.data.transforms.resampling import Box
from dtrain.errors import BadImage
from support.images import encoded, picture


def resized_crop(opened, box, size, interpolation):
    out = np.empty((1, *size, opened.shape[2]), np.uint8)
    return next(geometry.resized_crops([opened], [box], interpolation, out))


def _is_flawless(data):
    try:
        simplejpeg.decode_jpeg(data, strict=True)
    except ValueError:
        return False
    return True


def decode_crops(data):
    """A crop must have a whole decode's pixels, at any scale. The bytes choose the boxes."""
    opened = jpeg.parse(data)
    if opened is None or not opened.layout.interval:
        return
    if opened.stored_width < 17 or opened.stored_height * opened.stored_width > 100_000:
        return
    choices = random.Random(zlib.crc32(data))
    reduction = choices.choice([1, 1, 2, 4, 8])
    with suppress(BadImage):
        whole = opened.decode(reduction=reduction)
        height, width, _ = whole.shape
        for _ in range(3):
            top, left = choices.randrange(height), choices.randrange(width)
            box = Box(top, left, choices.randint(1, height - top), choices.randint(1, width - left))
            crop = opened.cut(box, reduction).decode()
            assert crop.shape == box.of(whole).shape
            # Damage that looks like a marker can derail a whole decode, where an index leads a crop past it.
            if not opened.layout.index_span or _is_flawless(data):
                assert np.array_equal(crop, box.of(whole))


def _seeds():
    image = picture(0, 150, 190, detail=60)
    files = [
        encoded(image, "JPEG", quality=30, optimize=True, subsampling=subsampling, restart_marker_blocks=interval)
        for subsampling, interval in ((0, 4), (1, 3), (2, 2), (2, 12), (2, 8))
    ]
    files.append(encoded(image.convert("L"), "JPEG", quality=30, restart_marker_blocks=6))
    return files + [jpeg_regions.with_index(file, jpeg.parse(file).layout) for file in files[::2]]


SEEDS = _seeds()
