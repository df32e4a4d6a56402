"""Made-up images and archives."""

import io
import tarfile

import numpy as np
from PIL import Image

CLASSES = ("ant", "bee", "cat")


def picture(seed, height, width, detail=6):
    """A Pillow image of random patches about `detail` pixels wide. They are smooth, so that JPEG keeps them."""
    shape = (height // detail + 2, width // detail + 2, 3)
    coarse = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def encoded(image, format="PNG", **options):
    """The bytes of a Pillow image's file. `options` go to `Image.save`."""
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def write_folder(root, per_class, classes=CLASSES, seed=0, size=None):
    """Write root/CLASS/000.jpg and so on, and return `root`. Without a `size` (height, width), the sizes vary."""
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(per_class):
            height, width = size or (100 + 7 * (number % 5), 130 - 9 * (number % 4))
            picture([seed, label, number], height, width).save(root / name / f"{number:03}.jpg", quality=90)
    return root


def numbered(number, side=8):
    """The bytes of a PNG whose every pixel spells `number`, so that it is recognised after any crop or resize."""
    return encoded(Image.new("RGB", (side, side), (number % 256, number // 256, 7)))


def numbers_in(images):
    """The numbers of a uint8 batch [N, 3, H, W] of `numbered` images, as a list."""
    red, green = images[:, 0, 0, 0].long(), images[:, 1, 0, 0].long()
    return (red + 256 * green).tolist()


def write_tar(path, members, mode="w"):
    """Write an archive of (name, bytes) pairs, in their order, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def write_shards(folder, sizes, name="s-{:03}.tar", label=lambda n: n % 3):
    """Write a shard of `numbered` images for each of `sizes`, and return `folder`. Numbers run on across shards."""
    first = 0
    for shard, size in enumerate(sizes):
        members = []
        for number in range(first, first + size):
            members.append((f"{number}.png", numbered(number)))
            members.append((f"{number}.cls", str(label(number)).encode()))
        write_tar(folder / name.format(shard), members)
        first += size
    return folder
