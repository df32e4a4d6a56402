"""The speed part of `make test-gpu`: ResNet-50 with dtrain, with timm's loader, and in a step loop without data."""

import itertools
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from measuring import compared, interleaved
from PIL import Image
from timm.data import ImageDataset, create_loader
from trainer import CUDA, TAIL, WARM_UP, loop, timed, with_dtrain

from dtrain.runtime.resources import cores

CLASSES = 4
MOST_WORKERS = 16  # for timm's loader, as for dtrain's


class Scale(NamedTuple):
    model: str
    distinct_photos: int
    image_size: int
    local_batch_sizes: tuple[int, ...]
    steps: int
    rounds: int


SCALE = Scale("resnet50", distinct_photos=128, image_size=224, local_batch_sizes=(32, 128), steps=60, rounds=2)
if not CUDA:
    SCALE = Scale("resnet18", distinct_photos=4, image_size=32, local_batch_sizes=(2,), steps=1, rounds=1)


def write_photos(folder, count):
    """`count` JPEGs like ImageNet's: 500x375 and about 100 kB. All but the first few are links to those."""
    generator = np.random.default_rng(0)
    paths = [folder / f"class{number % CLASSES}" / f"{number}.jpg" for number in range(count)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number >= SCALE.distinct_photos:
            path.hardlink_to(paths[number % SCALE.distinct_photos])
            continue
        patches = Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8))
        smooth = np.array(patches.resize((500, 375), Image.Resampling.BICUBIC))
        grain = generator.integers(-16, 17, (375, 500, 1))
        Image.fromarray((smooth + grain).clip(0, 255).astype(np.uint8)).save(path, quality=92)


def contest(folder, local_batch_size):
    ranks, size = dist.get_world_size(), SCALE.image_size
    batch_size = local_batch_size * ranks
    device = torch.device("cuda", torch.cuda.current_device()) if CUDA else torch.device("cpu")
    timms_loader = create_loader(
        ImageDataset(str(folder)),
        input_size=(3, size, size),
        batch_size=local_batch_size,
        is_training=True,
        color_jitter=None,
        interpolation="bilinear",
        distributed=True,
        num_workers=max(1, min(MOST_WORKERS, cores(ranks, ranks) - 1)),
        pin_memory=CUDA,
        device=device,
    )
    images = torch.randn(local_batch_size, 3, size, size).to(device, memory_format=torch.channels_last)
    labels = torch.randint(CLASSES, (local_batch_size,), device=device)
    trainers = {
        "dtrain": partial(with_dtrain, folder, size, batch_size, threads=1),
        "a bare step loop": partial(loop, lambda: itertools.repeat((images, labels)), tuned=True),
        "timm's loader": partial(loop, lambda: timms_loader, tuned=True),
    }
    contenders = {
        name: partial(timed, train, SCALE.model, CLASSES, batch_size, SCALE.steps) for name, train in trainers.items()
    }
    speeds = interleaved(contenders, SCALE.rounds)
    ours = speeds.pop("dtrain")
    work = f"{SCALE.model} at {size} px, {local_batch_size} images a rank"
    return [compared(work, peer, ours, theirs) for peer, theirs in speeds.items()]


def measure(folder):
    """Every rank must call this. It makes its own JPEGs in `folder`, enough that no run reaches a second epoch."""
    if dist.get_rank() == 0:
        write_photos(folder, (WARM_UP + SCALE.steps + TAIL) * max(SCALE.local_batch_sizes) * dist.get_world_size())
    dist.barrier()
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):  # which dtrain turns on for itself
        speeds = [row for size in SCALE.local_batch_sizes for row in contest(folder, size)]
    finding = f"{SCALE.rounds} round(s) of {SCALE.steps} step(s), on generated JPEGs. The speeds are below."
    return {"finding": finding, "speeds": speeds}
