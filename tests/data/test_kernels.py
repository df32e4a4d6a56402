"""The uint8 kernels against torchvision's, and OpenCV as a guest in the process."""

import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
import torch
from support.images import picture
from support.torchvision_kernels import as_pixels, as_tensor, psnr
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

import dtrain
from dtrain.data.transforms import kernels, policies
from dtrain.data.transforms.kernels import Image
from dtrain.errors import UserError

FILL = (102, 128, 153)
LOWEST_PSNR = 40
PICTURES = {
    "patches": np.array(picture(0, 61, 90)),
    "noise": np.random.default_rng(0).integers(0, 256, (48, 37, 3), np.uint8),
    "dull": np.array(picture(1, 40, 40)) // 4 + 70,
    "grey": np.array(picture(2, 50, 33))[..., :1].copy(),
    "grey as RGB": np.array(picture(2, 50, 33).convert("L").convert("RGB")),
    "flat": np.full((20, 20, 3), (9, 200, 77), np.uint8),
    "one pixel": np.array([[[9, 200, 77]]], np.uint8),
    "one row": np.array(picture(3, 1, 30)),
}


@pytest.fixture(params=PICTURES)
def pixels(request):
    """Read-only, so that a kernel which changed its argument would fail."""
    pixels = PICTURES[request.param]
    pixels.flags.writeable = False
    return pixels


def assert_close_but_for_the_edge(ours, pixels, torchvisions):
    """`torchvisions` transforms a tensor, with a fill. A pixel that is partly image and partly fill is left out."""
    expected = as_pixels(torchvisions(as_tensor(pixels), list(FILL[: pixels.shape[2]])))
    covered = torchvisions(torch.ones(1, *pixels.shape[:2]), [0])[0].numpy()
    is_whole = (covered < 1e-4) | (covered > 1 - 1e-4)
    assert ours.shape == expected.shape
    assert ours.dtype == np.uint8
    assert psnr(ours[is_whole], expected[is_whole]) >= LOWEST_PSNR


@pytest.mark.parametrize(
    ("policy", "reference"), [("randaugment", v2.RandAugment), ("trivialaugment", v2.TrivialAugmentWide)]
)
def test_each_operation_of_a_policy_is_within_40_db_of_torchvisions(policy, reference, pixels):
    theirs = reference()
    assert list(theirs._AUGMENTATION_SPACE) == policies.TORCHVISION_OPS
    for name, (table, is_signed) in theirs._AUGMENTATION_SPACE.items():
        magnitudes = table(31, *pixels.shape[:2])
        for level, sign in ((0, 1), (9, -1), (23, 1), (30, -1), (30, 1)):
            magnitude = 0.0 if magnitudes is None else float(magnitudes[level]) * (sign if is_signed else 1)

            def torchvisions(image, fill, name=name, magnitude=magnitude):
                bilinear = InterpolationMode.BILINEAR
                return theirs._apply_image_or_video_transform(image, name, magnitude, bilinear, {"others": fill})

            own_magnitude = policies.magnitude(policy, name, level / 30, sign, pixels.shape[:2])
            ours = policies.OPERATIONS[name](Image(pixels), own_magnitude, FILL).pixels()
            if name.startswith(("Shear", "Rotate")):
                assert_close_but_for_the_edge(ours, pixels, torchvisions)
                continue
            expected = as_pixels(torchvisions(as_tensor(pixels), list(FILL[: pixels.shape[2]])))
            if name in ("Color", "Contrast", "Sharpness", "Solarize", "Brightness"):
                assert psnr(ours, expected) >= LOWEST_PSNR, (name, level, sign)
            else:
                assert np.array_equal(ours, expected), (name, level, sign)


@pytest.mark.parametrize("turns", [-0.5, -0.13, 0, 0.01, 0.3, 0.5])
def test_the_hue_is_within_40_db_of_torchvisions(pixels, turns):
    expected = as_pixels(F.adjust_hue(as_tensor(pixels), turns))
    assert psnr(kernels.adjust_hue(Image(pixels), turns).pixels(), expected) >= LOWEST_PSNR


@pytest.mark.parametrize(("degrees", "right", "down"), [(10, 0, 0), (-170, 5, -9), (0, -7, 3), (0, 0, 61), (45, 99, 0)])
def test_a_rotation_with_a_shift_is_within_40_db_of_torchvisions(pixels, degrees, right, down):
    def torchvisions(image, fill):
        return F.affine(image, degrees, [right, down], 1.0, [0, 0], InterpolationMode.BILINEAR, fill=fill)

    ours = kernels.rotate(Image(pixels), degrees, FILL, right, down).pixels()
    assert_close_but_for_the_edge(ours, pixels, torchvisions)


def test_the_edge_of_a_fill_has_no_dark_seam():
    flat = np.full((30, 30, 3), FILL, np.uint8)
    assert np.array_equal(kernels.rotate(Image(flat), 20, FILL).pixels(), flat)


def test_successive_tables_make_one_pass_and_give_the_pixels_of_several(pixels):
    image = kernels.posterize(kernels.solarize_add(kernels.invert(kernels.equalize(Image(pixels))), 40), 3)
    assert image.base is pixels
    inverted = F.invert(F.equalize(as_tensor(pixels)))
    expected = F.posterize(torch.where(inverted < 128, inverted + 40, inverted), 3)
    assert np.array_equal(image.pixels(), as_pixels(expected))


def first_batch(data, **settings):
    loader = dtrain.Loader(data, len(data), dtype=torch.uint8, mean=0.5, std=1, **{"workers": 0} | settings)
    return next(iter(loader))[0].cpu()


@pytest.mark.parametrize("channels", [1, 3, 4, 6])
def test_vflip_and_rot90_turn_the_same_crops_each_way_equally_often(channels):
    data = [(np.random.default_rng(n).integers(0, 255, (12, 14, channels), np.uint8), 0) for n in range(200)]
    settings = {"image_size": 8, "channels": channels}
    plain = first_batch(data, **settings)

    def matches(images, expected):
        return (images == expected).flatten(1).all(1)

    flipped = first_batch(data, vflip=True, **settings)
    assert torch.equal(matches(flipped, plain.flip(2)), ~matches(flipped, plain))
    assert 80 < matches(flipped, plain).sum() < 120
    turned = first_batch(data, vflip=True, rot90=True, **settings)
    counts = [int(matches(turned, flipped.rot90(turns, (2, 3))).sum()) for turns in range(4)]
    assert sum(counts) == 200
    assert min(counts) > 35


def test_vflip_changes_no_draw_of_the_other_augmentations():
    stripes = [(np.array(picture(n, 1, 16)).repeat(16, axis=0), 0) for n in range(40)]  # the same upside down
    settings = {"image_size": 16, "policy": "trivialaugment", "color_jitter": 0.3, "rotate": 20, "cutout": 4}
    assert torch.equal(first_batch(stripes, vflip=True, **settings), first_batch(stripes, **settings))


def test_evaluation_ignores_vflip_and_rot90():
    data = [(np.array(picture(n, 16, 16)), 0) for n in range(20)]
    settings = {"image_size": 16, "train": False}
    assert torch.equal(first_batch(data, vflip=True, rot90=True, **settings), first_batch(data, **settings))


@pytest.mark.parametrize("sizes", [{"image_size": "16x24"}, {"image_size": 24, "start_image_size": "8x16"}])
def test_rot90_is_refused_for_images_that_are_not_square(photos, sizes):
    with pytest.raises(UserError, match="--rot90 needs square"):
        dtrain.Loader(photos, 4, rot90=True, **sizes)


def test_workers_forked_from_a_host_with_opencv_threads_give_the_same_bytes():
    data = [(np.array(picture(n, 64, 64)), 0) for n in range(12)]
    # Images this large are shared among OpenCV's threads.
    settings = {"image_size": 600, "policy": "timm-randaugment", "color_jitter": [0.4] * 4, "rotate": 30}
    threads_before = cv2.getNumThreads()
    cv2.setNumThreads(3)
    try:
        in_the_host = first_batch(data, **settings)
        in_workers = first_batch(data, workers=2, worker_type="processes", **settings)
        assert cv2.getNumThreads() == 3
    finally:
        cv2.setNumThreads(threads_before)
    assert torch.equal(in_workers, in_the_host)


@pytest.mark.processes
@pytest.mark.parametrize("broken", ["raise ImportError('libGL.so.1: cannot open shared object file')", ""])
def test_a_broken_opencv_is_named_with_its_cure(tmp_path, broken):
    (tmp_path / "cv2.py").write_text(broken)
    done = subprocess.run(
        [sys.executable, "-c", "import dtrain.data.transforms.kernels"], capture_output=True, text=True
    )
    assert "UserError: Cannot import OpenCV" in done.stderr
    assert "pip install opencv-python-headless" in done.stderr


@pytest.mark.processes
def test_importing_opencv_leaves_the_library_path_alone():
    program = "import os, dtrain.data.transforms.kernels; print(os.environ['LD_LIBRARY_PATH'])"
    environment = os.environ | {"LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", "/own")}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True)
    assert done.stdout.strip() == environment["LD_LIBRARY_PATH"]
