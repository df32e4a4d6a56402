"""The idx files that MNIST and Fashion-MNIST come in."""

import gzip
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from dtrain.errors import UserError

_GZIP_MAGIC = b"\x1f\x8b"
_BYTES_MAGIC = 0x800  # an idx file of bytes starts with this number plus its count of dimensions


def read_mnist(torchvision_class: Any, root: Path) -> dict[str, tuple[np.ndarray, np.ndarray, list[str]]]:
    """For the train and test splits under `root`: pixels [N, 28, 28, 1], labels [N] and the class names."""
    folders = [root, root / "raw", root / torchvision_class.__name__ / "raw"]
    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        pixels = read_idx(_find_file(folders, f"{prefix}-images", "idx3-ubyte"), dimensions=3)
        labels = read_idx(_find_file(folders, f"{prefix}-labels", "idx1-ubyte"), dimensions=1)
        if len(pixels) != len(labels):
            raise UserError(f"{root}: {prefix} has {len(pixels)} images but {len(labels)} labels. Fetch it again.")
        splits[split] = pixels[..., None], labels, torchvision_class.classes
    return splits


def _find_file(folders: list[Path], stem: str, kind: str) -> Path:
    """The file `train-images-idx3-ubyte.gz`, say, which some mirrors unpack, or spell with a dot."""
    names = [f"{stem}-{kind}.gz", f"{stem}.{kind}.gz", f"{stem}-{kind}", f"{stem}.{kind}"]
    for folder in folders:
        for name in names:
            if (folder / name).is_file():
                return folder / name
    raise FileNotFoundError(names[0])


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """The uint8 array in an idx file, gzipped or not. Its header is a magic number, then the shape."""
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
        magic, *shape = header.unpack_from(data)
        if magic != _BYTES_MAGIC + dimensions:
            raise ValueError("not an idx file of bytes")
        return np.frombuffer(data, np.uint8, offset=header.size).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and fetch it again.") from None
