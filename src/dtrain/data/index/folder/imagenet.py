"""The labels of ImageNet's validation images, from the development kit that is distributed with them.

The kit has a line for each image with its class's number. Those numbers are the kit's own, and are not the order of
any pretrained head, so its `meta.mat` is needed too: it gives each number's WordNet id.
"""

import io
import re
import tarfile
import zlib

from dtrain.config.text_files import decode_text
from dtrain.data.index.any_path import AnyPath, read_bytes
from dtrain.errors import UserError, require

DEVKIT = "ILSVRC2012_devkit_t12"
_GROUND_TRUTH = "data/ILSVRC2012_validation_ground_truth.txt"
_META = "data/meta.mat"
_MAX_BYTES = 100_000_000  # the real kit is a few megabytes
_VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_\d{8}\.\w+", re.IGNORECASE)


def is_validation_image(path: str) -> bool:
    """Whether `path` is such as `ILSVRC2012_val_00000001.JPEG`, with no folder."""
    return bool(_VALIDATION_IMAGE.fullmatch(path))


def devkit_in(folder: AnyPath) -> AnyPath | None:
    """The kit in `folder`, as it was downloaded or unpacked; or None."""
    for name in (f"{DEVKIT}.tar.gz", f"{DEVKIT}.tar"):  # some browsers decompress what they download
        if (folder / name).is_file():
            return folder / name
    if all((folder / DEVKIT / name).is_file() for name in (_GROUND_TRUTH, _META)):
        return folder / DEVKIT
    return None


def validation_classes(devkit: AnyPath) -> dict[str, str]:
    """The WordNet id of each validation image, by its name in lower case and without its extension."""
    matlab = require("scipy.io", f"Reading {devkit}")
    ground_truth, meta = _read_files(devkit)
    try:
        synsets = matlab.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
        wordnet_ids = {str(int(synset["ILSVRC2012_ID"])): str(synset["WNID"]) for synset in synsets}
    except Exception as error:  # SciPy raises many kinds
        raise _damaged(devkit, f"its meta.mat cannot be read: {error}") from None
    classes = {}
    for image, number in enumerate(decode_text(ground_truth, f"{devkit}/{_GROUND_TRUTH}").split(), start=1):
        if number not in wordnet_ids:
            raise _damaged(devkit, f"the label of image {image} is {number[:40]!r}, which its meta.mat lacks")
        classes[f"ilsvrc2012_val_{image:08}"] = wordnet_ids[number]
    return classes


def _read_files(devkit: AnyPath) -> list[bytes]:
    """The ground truth and `meta.mat`."""
    if devkit.is_dir():
        return [read_bytes(devkit / name, _MAX_BYTES, "label file") for name in (_GROUND_TRUTH, _META)]
    data = read_bytes(devkit, _MAX_BYTES, "development kit")
    try:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            files = [archive.extractfile(f"{DEVKIT}/{name}") for name in (_GROUND_TRUTH, _META)]
            return [file.read(_MAX_BYTES) if file else b"" for file in files]
    except (OSError, EOFError, KeyError, zlib.error, tarfile.TarError) as error:
        raise _damaged(devkit, error) from None


def _damaged(devkit: AnyPath, problem: object) -> UserError:
    return UserError(f"{devkit} is cut short or damaged: {problem}. Download it again.")
