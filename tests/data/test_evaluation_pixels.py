"""Evaluation gives Pillow's pixels, and the same ones again from the batches that it keeps."""

import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support.runs import saved, summary, train
from torchvision import transforms

import dtrain
from dtrain.data.loading import batch_loader
from dtrain.data.transforms import geometry, resampling
from dtrain.data.transforms.resampling import Box
from dtrain.runtime import resources

GB = 10**9


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(100, 330), st.integers(100, 330), st.sampled_from([1, 3])),
    size=st.tuples(st.integers(1, 400), st.integers(1, 400)),
    interpolation=st.sampled_from(["bilinear", "bicubic"]),
    levels=st.sampled_from([2, 256]),  # black and white alone give ties to round, and overshoots to clip
    seed=st.integers(0, 2**32),
)
def test_any_part_of_a_resized_image_is_pillows(shape, size, interpolation, levels, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.integers(0, levels, shape, np.uint8) * (255 // (levels - 1))
    if not resampling.suits(pixels, size, interpolation):
        pixels, size = pixels.swapaxes(0, 1), size[::-1]
    if not resampling.suits(pixels, size, interpolation):
        return
    top, left = (int(rng.integers(side)) for side in size)
    part = Box(top, left, int(rng.integers(size[0] - top)) + 1, int(rng.integers(size[1] - left)) + 1)
    whole = Image.fromarray(pixels.squeeze()).resize(size[::-1], Image.Resampling[interpolation.upper()])
    expected = np.atleast_3d(whole)[top : top + part.height, left : left + part.width]
    assert np.array_equal(resampling.resize_part(pixels, size, part, interpolation), expected)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (900, 300), (120, 700), (256, 256), (60, 80)])
def test_the_centre_crop_is_torchvisions(shape, interpolation):
    pixels = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    resized = transforms.Resize(256, transforms.InterpolationMode(interpolation))(Image.fromarray(pixels))
    ours = geometry.fit(pixels, (224, 224), 0.875, "center", interpolation, np.zeros(3, np.uint8))
    assert np.array_equal(ours, transforms.CenterCrop(224)(resized))


@pytest.fixture
def val(photos):
    return Path(shutil.copytree(photos / "val", "val"))


def val_loader(folder, **settings):
    return dtrain.Loader(folder, 4, train=False, image_size=32, dtype=torch.uint8, device="cpu", **settings)


def one_pass(loader):
    return [(images.tolist(), labels.tolist(), loader.keys) for images, labels in loader]


def paint_black(folder):
    for path in folder.glob("*/*.jpg"):
        Image.new("RGB", (120, 120)).save(path)


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_second_pass_reads_no_file_and_needs_no_worker(val, workers):
    others = set(multiprocessing.active_children())
    expected = one_pass(val_loader(val, cache="none", workers=0))
    loader = val_loader(val, workers=workers)
    assert one_pass(loader) == expected
    shutil.rmtree(val)
    assert one_pass(loader) == expected
    assert set(multiprocessing.active_children()) <= others


def test_a_pass_that_was_broken_off_and_batches_that_were_changed_leave_no_trace(val):
    expected = one_pass(val_loader(val, cache="none", workers=0))
    loader = val_loader(val, workers=2)
    for batches in (2, 3, 4, 4):
        for _, (images, labels) in zip(range(batches), loader, strict=False):
            images.zero_()
            labels.zero_()
    assert one_pass(loader) == expected


def test_an_unreadable_image_is_tried_again_in_each_pass(val):
    broken = val / "bee" / "001.jpg"
    whole = broken.read_bytes()
    broken.write_bytes(b"no image")
    loader = val_loader(val, workers=0, max_bad_samples=1)
    assert sum(len(labels) for _, labels in loader) == 14
    broken.write_bytes(whole)
    assert sum(len(labels) for _, labels in loader) == 15


@pytest.mark.parametrize(
    ("settings", "free"), [({"cache": "none"}, GB), ({"transform": lambda image: image}, GB), ({}, 150_000)]
)
def test_nothing_is_kept_without_a_cache_or_with_own_code_or_little_memory(val, monkeypatch, settings, free):
    monkeypatch.setattr(resources, "free_memory", lambda: free)
    loader = val_loader(val, workers=0, **settings)
    one_pass(loader)
    paint_black(val)
    assert not any(images.any() for images, _ in loader)


def test_nothing_is_kept_once_other_runs_have_taken_the_memory_that_was_free(val, monkeypatch):
    loader = val_loader(val, workers=0)
    monkeypatch.setattr(resources, "free_memory", lambda: resources.total_memory() // 5)
    one_pass(loader)
    paint_black(val)
    assert not any(images.any() for images, _ in loader)


def test_a_run_ends_the_same_with_and_without_keeping(photos, monkeypatch):
    rendered = []
    resize_part = resampling.resize_part
    monkeypatch.setattr(resampling, "resize_part", lambda *given: rendered.append(1) or resize_part(*given))
    settings = {"data": str(photos), "image_size": 16, "batch_size": 8, "steps": 6, "val_every": 2, "workers": 0}
    train(out="kept", **settings)
    rendered_with_keeping = len(rendered)
    train(out="read", cache="none", **settings)
    assert 0 < 2 * rendered_with_keeping < len(rendered) - rendered_with_keeping
    assert summary("kept")["val"] == summary("read")["val"]
    assert saved("kept")["progress"]["best"] == saved("read")["progress"]["best"]


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": [str(GB), "max"], "memory.stat": ["anon 700000000\nfile 250000000\nshmem 100000000"] * 2},
        {"memory.limit_in_bytes": [str(GB)], "memory.stat": ["rss 1\ntotal_rss 700000000\ntotal_shmem 100000000"]},
    ],
)
def test_all_ranks_of_a_node_must_fit_into_what_their_cgroup_has_left(monkeypatch, files):
    own_controller = "" if "memory.max" in files else "memory"
    monkeypatch.setattr(
        resources, "_read_cgroups", lambda controller, name: files.get(name, []) if controller == own_controller else []
    )
    monkeypatch.setattr(resources.psutil.Process, "memory_info", lambda self: type("Info", (), {"rss": 10**8}))
    assert resources.free_memory() == 200_000_000
    assert batch_loader.fits_easily(10_000_000, ranks_on_node=4)
    assert not batch_loader.fits_easily(10_000_000, ranks_on_node=8)
