"""Samples are rendered in groups, which must never show in a batch."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support.images import encoded, picture, write_folder

import dtrain
from dtrain.data.transforms import geometry
from dtrain.data.transforms.resampling import Box


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 7])
def test_crops_that_are_written_into_a_batch_have_the_pixels_of_interpolate(interpolation, channels):
    pixels = np.random.default_rng(0).integers(0, 256, (60, 70, channels), np.uint8)
    boxes = [Box(0, 0, 60, 70), Box(3, 5, 9, 11), Box(7, 2, 24, 32), Box(1, 9, 24, 50), Box(4, 4, 1, 1)]
    out = np.zeros((len(boxes), 24, 32, channels), np.uint8)
    list(geometry.resized_crops([pixels] * len(boxes), boxes, interpolation, out))
    options = {"mode": "nearest-exact"} if interpolation == "nearest" else {"mode": interpolation, "antialias": True}
    for box, row in zip(boxes, out, strict=True):
        crop = torch.from_numpy(box.of(pixels).copy()).unsqueeze(0).permute(0, 3, 1, 2)
        assert np.array_equal(row, F.interpolate(crop, (24, 32), **options)[0].permute(1, 2, 0))


def test_unreadable_images_change_no_other_row_of_their_batch(tmp_path):
    def batch():
        settings = {"image_size": 16, "color_jitter": [0.4], "max_bad_samples": 2, "cache": "none", "workers": 0}
        loader = dtrain.Loader(tmp_path / "data", 42, dtype=torch.uint8, **settings)
        images, _ = next(iter(loader))
        return images, loader.keys

    write_folder(tmp_path / "data", 14, size=(40, 40))
    before, keys = batch()
    (tmp_path / "data/ant/003.jpg").write_bytes(b"")  # this one fails as it is opened, and the next as it is decoded
    whole = encoded(picture(0, 200, 200), "JPEG")
    (tmp_path / "data/bee/005.jpg").write_bytes(whole[: whole.index(b"\xff\xda") + 20] + b"\xff\xd9")
    after, new_keys = batch()
    stand_ins = {"ant/003.jpg": "ant/004.jpg", "bee/005.jpg": "bee/006.jpg"}
    assert new_keys == [stand_ins.get(key, key) for key in keys]
    assert (before != after).flatten(1).any(1).tolist() == [key in stand_ins for key in keys]


def test_a_batch_of_large_images_is_not_decoded_all_at_once(tmp_path):
    file = encoded(Image.new("RGB", (1500, 1500)), "PNG")
    for name in ("ant", "bee"):
        (tmp_path / "data" / name).mkdir(parents=True)
        for number in range(8):
            (tmp_path / "data" / name / f"{number}.png").write_bytes(file)
    loader = dtrain.Loader(tmp_path / "data", 16, image_size=8, cache="none", workers=0)
    tracemalloc.start()
    try:
        next(iter(loader))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 10 * 1500 * 1500 * 3
