"""Manifests: a table of image files with their labels, and perhaps their splits."""

import itertools
import os
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.text_files import read_text
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.sources.class_list import read_classes
from dtrain.data.sources.image_files import ImageFiles, is_image_name
from dtrain.data.sources.manifest.columns import find_columns
from dtrain.data.sources.manifest.labels import read_labels
from dtrain.data.sources.manifest.paths import Finder
from dtrain.data.sources.manifest.tables import read_table
from dtrain.data.sources.spelling import nfc, split_name
from dtrain.data.sources.strings import Strings
from dtrain.errors import UserError
from dtrain.runtime.logs import log

MAX_BYTES = 1_000_000_000
_NOT_TEXT = (".zip", ".xlsx", ".xls", ".ods", ".parquet", ".gz", ".pkl", ".pt", ".npz", ".h5")


def open_manifest(path: Path, config: DataConfig, labelled: bool = True) -> dict[str, Source]:
    name = str(path)
    if is_image_name(name) and not labelled:
        return {WHOLE: ImageFiles(str(path.parent), [Strings.of([path.name])], np.zeros(1, np.int64), None)}
    if is_image_name(name) or path.suffix.lower() in _NOT_TEXT:
        raise UserError(f"{path} is no manifest that dtrain reads. Unpack an archive; save a table as CSV.")
    header, rows = read_table(read_text(path, MAX_BYTES, "manifest"), name)
    if not (head := list(itertools.islice(rows, 100))):
        raise UserError(f"{path} lists no images. It needs a row for each: a path, then a label.")
    columns = find_columns(header, [cells for _, cells in head], config, labelled, name)
    if len(columns.images) > 1:
        log.info(f"{path}: stacking {', '.join(columns.names[n] for n in columns.images)} as channels (--image-field).")
    root = os.path.expanduser(config.data_root or path.parent)
    finder, width = Finder(root), len(columns.names)
    needed = [n for n in (*columns.images, columns.label, columns.split) if n is not None]
    # split -> files, joined by NUL -> label. The collector would walk a million tuples again and again.
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    places: dict[str, str] = {}  # label -> where it first stands
    for place, cells in itertools.chain(head, rows):
        if any(cells[width:]):
            raise UserError(
                f"{path}, {place}: {len(cells)} cells where {width} are expected. Quote cells that hold a separator."
            )
        if (gap := next((n for n in needed if n >= len(cells) or not cells[n]), None)) is not None:
            raise UserError(f"{path}, {place}: column {columns.names[gap]!r} is empty. Fill it in, or remove the row.")
        split = WHOLE if columns.split is None or not labelled else split_name(cells[columns.split])
        if split is None:
            raise UserError(
                f"{path}, {place}: the split {cells[columns.split or 0][:80]!r} is not train, val or test. Rename it."
            )
        # A missing file counts against the budget of bad samples, where there is one.
        files = tuple(
            finder.find(cells[n]) or (cells[n].replace("\0", "") if config.max_bad_samples else "")
            for n in columns.images
        )
        if not all(files):
            missing = cells[columns.images[files.index("")]]
            raise UserError(
                f"{path}, {place}: there is no file {missing[:300]!r} under {root}. Correct the row, or set "
                "--data-root."
            )
        joined = "\0".join(files)
        if any(joined in listed for listed in samples.values()):
            raise UserError(f"{path}, {place}: {files[0]} is listed a second time. Keep one row.")
        samples[split][joined] = label = "0" if columns.label is None else sys.intern(nfc(cells[columns.label]))
        places.setdefault(label, place)
    numbers = read_labels(places, read_classes(config.classes), config.task == "regression", name)
    whole = numbers is None or all(number.is_integer() for number in numbers.values())
    if numbers and whole and not config.task and any("." in cell for cell in numbers):
        log.info(
            f"{path}: the labels are whole numbers, so they are taken as classes. --task regression makes them targets."
        )
    sources: dict[str, Source] = {}
    for split, listed in sorted(samples.items()):
        classes = sorted(set(listed.values())) if numbers is None else None
        lookup = numbers or {cell: number for number, cell in enumerate(classes or ())}
        labels = np.array([lookup[cell] for cell in listed.values()], np.int64 if whole else np.float64)
        paths = [Strings.of(joined.split("\0")[n] for joined in listed) for n in range(len(columns.images))]
        sources[split] = ImageFiles(root, paths, labels, classes)
        sources[split].name = name if split == WHOLE else f"{name} ({split})"
    return sources
