"""`dtrain.Loader` beside other loaders, in images/s."""

import time
from functools import partial

import peers
import samples
import torch
from measuring import compared, interleaved

import dtrain

SECONDS, DRAIN = 1.5, 6  # timed, after enough batches to empty whatever a loader had read ahead

FORKING = ("torchvision", "timm", "webdataset")

# work: our contender, then (peer's name, its contender, the target)
COMPARISONS = {
    "JPEG folders": (
        "folder",
        [
            ("torchvision", "torchvision", 2.4),
            ("timm", "timm", 1.6),
            ("DALI (CPU)", "dali", 1.15),
            ("dtrain on threads", "threads", None),
            ("decoding alone", "decoder", None),
        ],
    ),
    "JPEG shards": (
        "shards",
        [
            ("torchvision", "torchvision", 2.4),
            ("timm", "timm", 1.6),
            ("DALI (CPU)", "dali", 1.15),
            ("webdataset", "webdataset", 2),
        ],
    ),
    "packed to 500 px": ("packed 500", [("FFCV", "ffcv 500", 1.1)]),
    "packed to 256 px": ("packed 256", [("FFCV", "ffcv 256", 1.1)]),
    "12-megapixel photos": ("large", [("torchvision", "torchvision large", 4)]),
    "decoded cache": ("cache", [("torchvision", "torchvision", 5)]),
    "CIFAR-10": ("cifar", [("torchvision", "torchvision cifar", 20), ("FFCV", "ffcv cifar", 1)]),
}


def ours(data, batch, **settings):
    options = {"workers": peers.WORKERS, "dtype": torch.uint8, "device": "cpu", "image_size": peers.SIZE} | settings
    # Three batches are read ahead, as DRAIN assumes. More would be rendered while the clock is not running.
    return peers.forever(dtrain.Loader(data, batch, read_ahead=0, **options))


def speed(batches):
    for _ in range(DRAIN):
        next(batches)
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SECONDS:
        count += len(next(batches)) + len(next(batches))  # two, because two workers deliver in pairs
    time.sleep(0.5)  # lets it finish reading ahead before the next one starts
    return count / elapsed


def measure(data, work, rounds):
    photos, large, cifar = samples.photos(data, work), samples.large_photos(data, work), samples.cifar(data, work)
    shards = samples.shards(photos, work / "shards")
    makers = {
        "folder": partial(ours, photos, 64),
        "threads": partial(ours, photos, 64, worker_type="threads"),
        "torchvision": partial(peers.torchvision_folder, photos, 64),
        "timm": partial(peers.timm_folder, photos, 64),
        "dali": partial(peers.dali_folder, photos, 64),
        "decoder": partial(peers.decoder_alone, photos, 64),
        "shards": partial(ours, shards, 64),
        "webdataset": partial(peers.webdataset_shards, shards, 64),
        "cache": partial(ours, photos, 64, cache="decoded"),
        "large": partial(ours, large, 4),
        "torchvision large": partial(peers.torchvision_folder, large, 4),
        "cifar": partial(ours, cifar, 256, image_size=32, augment="padded-crop"),
        "torchvision cifar": partial(peers.torchvision_cifar, cifar, 256),
        "ffcv cifar": partial(peers.ffcv_cifar, cifar, 256),
    }
    for side in (500, 256):
        packed = samples.shards(photos, work / f"packed-{side}", "--max-side", str(side), "--quality", "90")
        makers |= {
            f"packed {side}": partial(ours, packed, 64),
            f"ffcv {side}": partial(peers.ffcv_packed, photos, 64, side),
        }
    contenders = {}
    # Those that fork come first: before FFCV's and DALI's threads exist, and before dtrain tunes malloc.
    for name in sorted(makers, key=lambda name: (not name.startswith(FORKING), name.startswith(("ffcv", "dali")))):
        try:
            next(batches := makers[name]())
            contenders[name] = partial(speed, batches)
        except ImportError as error:
            print(f"{name} is left out: {error}")
    time.sleep(2)
    results = interleaved({name: contenders[name] for name in makers if name in contenders}, rounds)
    return [
        compared(work, peer, results[own], results[theirs], target)
        for work, (own, others) in COMPARISONS.items()
        for peer, theirs, target in others
        if own in results and theirs in results
    ]
