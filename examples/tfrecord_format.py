"""A whole data format: TFRecord files, as `tensorflow_datasets` writes them. Train on one with

    python examples/tfrecord_format.py flowers.tfrecord

An indexer only says where each image's bytes are, and what its label is. Reading, digests, copies across splits,
shuffling, caching and resuming then work as for any format. To build it into dtrain, put this file in
`src/dtrain/data/index/`, and its row in `FORMATS`.
"""

import mmap
import sys
from collections.abc import Iterator

import numpy as np

import dtrain
from dtrain.data.index.formats import FORMATS, Format, Request
from dtrain.data.index.table import Strings, Table, places_in_one_file
from dtrain.data.sources.base import WHOLE
from dtrain.errors import UserError

Span = tuple[int, int]  # where some bytes of the file start and end
_HEADER_BYTES, _FOOTER_BYTES = 12, 4  # a record's length with its checksum, and the checksum of its data


def index(request: Request) -> dict[str, Table]:
    """The table of the file that `request` names. Its records are `tf.train.Example`s with an image and a label."""
    path = request.path.absolute()
    if not path.is_file():
        return {}  # so the next format is asked
    spans, labels = [], []
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for record in records(data):
                features = features_of(data, record)
                spans.append(features["image"])
                labels.append(read_number(data, features["label"][0])[0] if request.labelled else 0)
    except KeyError as error:
        raise UserError(f"{path}: the record {len(labels)} has no feature {error}. Write the file again.") from None
    except (ValueError, IndexError):
        raise UserError(f"{path} is cut short or damaged at the record {len(labels)}. Replace it.") from None

    starts, ends = np.array(spans, np.int64).T[..., None]  # [samples, 1], as a sample has one image
    table = Table(
        name=request.text,
        keys=(),  # records have no names, so they are known by their numbers
        containers=Strings.of([str(path)]),
        places=places_in_one_file(starts, ends - starts),
        labels=np.array(labels, np.int64),
    )
    return {WHOLE: table}


def records(data: mmap.mmap) -> Iterator[Span]:
    position = 0
    while position < len(data):
        start = position + _HEADER_BYTES
        end = start + int.from_bytes(data[position : position + 8], "little")
        position = end + _FOOTER_BYTES
        if position > len(data):
            raise ValueError("the file ends within a record")
        yield start, end


def features_of(data: mmap.mmap, example: Span) -> dict[str, Span]:
    """Each feature's first value, by its name. The nesting is Example, Features, entry, Feature, list, value."""
    (features,) = fields(data, example)
    found = {}
    for entry in fields(data, features):
        (name_start, name_end), feature = fields(data, entry)
        (values,) = fields(data, feature)
        for value in fields(data, values)[:1]:
            found[data[name_start:name_end].decode()] = value
    return found


def fields(data: mmap.mmap, message: Span) -> list[Span]:
    """The fields of a protocol buffer. In an Example, each is a tag, a length and that many bytes."""
    position, end = message
    spans = []
    while position < end:
        length, start = read_number(data, position + 1)
        position = start + length
        spans.append((start, position))
    return spans


def read_number(data: mmap.mmap, position: int) -> tuple[int, int]:
    """A number that is written with seven bits in a byte, lowest first; and the position after it."""
    number = shift = 0
    while True:
        byte = data[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position


if __name__ == "__main__":
    FORMATS.insert(0, Format(__name__, r"\.tfrecord"))
    dtrain.train(dtrain.Config(data=sys.argv[1], val_fraction=0.2, batch_size=16))
