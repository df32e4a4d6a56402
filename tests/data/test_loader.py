import os
import random
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from support.images import numbered, numbers_in, write_folder
from support.runs import assert_same_batches, global_batches
from torchvision import datasets, transforms

import dtrain
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.errors import UserError

EVERYTHING = {
    "policy": "timm-randaugment", "color_jitter": [0.3, 0.3, 0.3, 0.1], "rotate": 10, "translate": 0.1, "cutout": 5,
    "random_erase": 0.5, "mixup": 0.4, "cutmix": 1.0, "repeats": 2, "balance_classes": True,
    "start_image_size": 16, "epochs": 3,
}  # fmt: skip


@pytest.mark.parametrize("extra", [{}, {"augment": "padded-crop"}, EVERYTHING], ids=["crop", "pad", "everything"])
def test_global_batches_are_the_same_on_any_ranks_and_workers_and_after_a_seek(photos, extra):
    settings = {"batch_size": 11, "image_size": 32} | extra
    expected = global_batches(photos, epoch=1, workers=0, **settings)
    for world, workers, kind in [(1, 2, "threads"), (2, 2, "processes"), (4, 0, "auto")]:
        assert_same_batches(global_batches(photos, world, 1, workers=workers, worker_type=kind, **settings), expected)
    loader = dtrain.Loader(photos, rank=1, world_size=2, **settings)
    loader.set_epoch(1)
    next(iter(loader))
    assert_same_batches(global_batches(photos, 3, state=loader.state_dict(), **settings), expected[1:])
    for other in (global_batches(photos, epoch=2, **settings), global_batches(photos, epoch=0, seed=1, **settings)):
        assert not torch.equal(other[0][0], expected[0][0])


@pytest.mark.parametrize(("cache", "place"), [("encoded", "disk"), ("decoded", "ram")])
def test_a_cache_keeps_the_bytes_even_of_large_photos(tmp_path, cache, place):
    write_folder(tmp_path / "d", 3)
    write_folder(tmp_path / "d", 1, classes=["large"], size=(1000, 1300))
    for train in (True, False):
        settings = {"batch_size": 5, "image_size": 40, "train": train}
        assert_same_batches(
            global_batches("d", cache=cache, cache_in=place, **settings), global_batches("d", cache="none", **settings)
        )


@pytest.mark.parametrize("augment", ["padded-crop", "none"])
def test_small_images_are_cut_a_batch_at_a_time_to_the_same_bytes(tmp_path, augment, monkeypatch):
    write_folder(tmp_path / "d", 8, size=(16, 20))
    settings = {"batch_size": 8, "augment": augment, "flip": True, "cutout": 4}
    expected = global_batches("d", cache="none", **settings)
    assert_same_batches(global_batches("d", 3, cache="decoded", **settings), expected)

    loader = dtrain.Loader("d", dtype=torch.uint8, device="cpu", workers=1, **settings)
    assert_same_batches(list(loader), expected)
    second_epoch = global_batches("d", epoch=1, cache="none", **settings)
    for path in Path("d").rglob("*.jpg"):
        path.unlink()
    batches, render_batch = [], Pipeline.render_batch
    monkeypatch.setattr(Pipeline, "render_batch", lambda *args: batches.append(args) or render_batch(*args))
    assert_same_batches(list(loader), second_epoch)
    assert len(batches) == 3


def test_a_padded_crop_is_a_shifted_window_on_black():
    Path("d/a").mkdir(parents=True)
    pixels = np.arange(1, 49, dtype=np.uint8).reshape(4, 4, 3)
    for n in range(400):
        Image.fromarray(pixels).save(f"d/a/{n}.png")
    padded = np.pad(pixels, ((1, 1), (1, 1), (0, 0)))
    windows = [padded[y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    ((images, _),) = global_batches("d", batch_size=400, augment="padded-crop", crop_padding=1)
    seen = {image.permute(1, 2, 0).numpy().tobytes() for image in images}
    assert seen == {window[:, ::side].tobytes() for window in windows for side in (1, -1)}


@pytest.mark.parametrize("place", ["ram", "disk"])
def test_a_cache_is_built_once_and_again_when_an_image_changes(tmp_path, place, capsys):
    write_folder(tmp_path / "d", 2)
    loaders = [dtrain.Loader("d", 6, False, cache="decoded", cache_in=place, dtype=torch.uint8) for _ in range(2)]
    assert "".join(capsys.readouterr()).count("Caching d") == 1
    Image.new("RGB", (50, 50), "red").save("d/ant/000.jpg")
    changed = dtrain.Loader("d", 6, False, cache="decoded", cache_in=place, dtype=torch.uint8)
    assert next(iter(changed))[0][0, 1].max() < 5 < next(iter(loaders[1]))[0][0, 1].max()


def test_a_cache_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(UserError, match=r"needs about 72\d.*GB"):
        dtrain.Loader("fake", cache="decoded")


def test_evaluation_gives_torchvisions_tensors(photos):
    resize = transforms.Resize(50, transforms.InterpolationMode.BICUBIC)
    steps = [
        resize,
        transforms.CenterCrop(48),
        transforms.ToTensor(),
        transforms.Normalize((0.5, 0.4, 0.3), (0.2,) * 3),
    ]
    reference = datasets.ImageFolder(photos / "val", transforms.Compose(steps))
    settings = {"image_size": 48, "crop_pct": 0.95, "interpolation": "bicubic", "mean": (0.5, 0.4, 0.3), "std": 0.2}
    loaders = [dtrain.Loader(photos, 8, False, rank=rank, world_size=7, device="cpu", **settings) for rank in range(7)]
    images, labels = map(torch.cat, zip(*(batch for loader in loaders for batch in loader), strict=True))
    torch.testing.assert_close(images, torch.stack([image for image, _ in reference]))
    assert labels.tolist() == reference.targets
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_the_usual_resume_loop_continues_mid_epoch(photos):
    def loader():
        return dtrain.Loader(photos, 12, image_size=16)

    first, second = loader(), loader()
    first.set_epoch(2)
    expected = [labels.tolist() for _, labels in first]
    first.set_epoch(2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    second.set_epoch(2)
    assert [labels.tolist() for _, labels in second] == expected[1:]
    assert second.state_dict() | {"epoch": 3, "step": 0} == second.state_dict()
    with pytest.raises(UserError, match="another batch_size"):
        dtrain.Loader(photos, 8, image_size=16).load_state_dict(first.state_dict())


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        colour = random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))
        return Image.new("RGB", (8, 8), colour), index % 3


def test_a_users_randomness_is_keyed_by_position_too(photos):
    before = torch.get_rng_state()
    for data, settings in ((Noisy(), {}), (photos, {"transform": transforms.RandomResizedCrop(16), "image_size": 16})):
        expected = global_batches(data, batch_size=12, workers=0, **settings)
        assert len({image.numpy().tobytes() for image in expected[0][0]}) == 12
        assert_same_batches(global_batches(data, 3, batch_size=12, workers=2, **settings), expected)
    assert torch.equal(torch.get_rng_state(), before)


def test_workers_persist_use_no_dev_shm_and_go_when_closed(photos):
    def children():
        return {child.pid for child in psutil.Process().children()}

    before, shm = children(), set(os.listdir("/dev/shm"))
    loader = dtrain.Loader(photos, 12, image_size=16, workers=2, worker_type="processes")
    workers = children() - before
    assert len(list(loader)) == len(list(loader)) == 4
    assert len(workers) == 2 and children() - before == workers
    assert not any("/dev/shm" in m.path and m.size > 8192 for pid in workers for m in psutil.Process(pid).memory_maps())
    loader.close()
    assert not children() & workers and set(os.listdir("/dev/shm")) <= shm


def test_an_unreadable_image_stops_or_is_replaced_alike_on_all_ranks():
    Path("d/a").mkdir(parents=True)
    for n in range(12):
        Path(f"d/a/{n:02}.png").write_bytes(numbered(n)[: 40 if n == 5 else None])
    with pytest.raises(UserError, match=r"d/a/05\.png.*--max-bad-samples"):
        global_batches("d", batch_size=12)
    settings = {"batch_size": 12, "max_bad_samples": 1, "augment": "none"}
    expected = global_batches("d", cache="none", **settings)
    assert sorted(numbers_in(expected[0][0])) == [0, 1, 2, 3, 4, 6, 6, 7, 8, 9, 10, 11]
    assert_same_batches(global_batches("d", 3, **settings), expected)
    assert numbers_in(global_batches("d", train=False, **settings)[0][0]) == [0, 1, 2, 3, 4, 6, 7, 8, 9, 10, 11]


def test_progressive_resizing_grows_in_stages(photos):
    loader = dtrain.Loader(photos, 12, start_image_size=16, image_size=40, epochs=2)
    assert [images.shape[-1] for _ in range(2) for images, _ in loader] == [16, 16, 24, 24, 32, 32, 40, 40]


@pytest.mark.parametrize(("given", "expected"), [([0.5], [0.5] * 6), ([0.1, 0.2, 0.3], [0.1, 0.2, 0.3] * 2)])
def test_stacked_images_share_their_geometry_and_the_mean_adapts(photos, given, expected):
    pairs = [((image, image.copy()), label) for image, label in datasets.ImageFolder(photos / "val")]
    settings = {"image_size": 16, "rotate": 20, "color_jitter": 0.4, "mean": 0.5}
    images = global_batches(pairs, batch_size=15, **settings)[0][0]
    assert images.shape[1] == 6 and torch.equal(images[:, :3], images[:, 3:])
    raw, shifted = (next(iter(dtrain.Loader(pairs, 2, image_size=8, mean=mean, std=1)))[0] for mean in (0, given))
    assert (raw - shifted)[0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    with pytest.raises(ValueError, match="--mean has 2 values for 6"):
        dtrain.Loader(pairs, 2, image_size=8, mean=[0.1, 0.3])
