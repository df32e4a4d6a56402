"""Cutting the part under a crop out of a JPEG, as a smaller JPEG, without decoding anything.

This only saves time: the pixels are exactly those of a whole decode, so a reader may skip this file.

A JPEG codes its picture in *MCUs* (minimum coded units, 8 or 16 pixels a side), row after row. Their codes have no
fixed length, so decoding must start at the top, unless the file has *restart markers*. These divide the data into
*intervals* of equally many MCUs, each of which can be decoded alone. They are numbered from 0 to 7, over and over.
Here a row has four intervals, and the crop lies over the four in brackets:

    ....0  ....1  ....2  ....3
    ....4 [....5  ....6] ....7                 ....0  ....1
    ....0 [....1  ....2] ....3       ->        ....2  ....end
    ....4  ....5  ....6  ....end

The smaller file is the old header with a new size, and one slice of bytes for each row, with its markers renumbered.

Many cameras write restart markers, and `seekable` adds them to other files. Searching for them is most of the work of
a cut, so `seekable` also adds an *index*: a segment of metadata, which other programs skip, with each interval's
length as a little-endian uint16. An index that does not match the file is ignored.
"""

import math
import struct
from typing import NamedTuple

import numpy as np

from dtrain.data.transforms.resampling import Box

INDEX_SEGMENT = 0xE9  # APP9
INDEX_SIGNATURE = b"dtrain\0\1"  # the last byte is the format's version

_RESTART_MARKERS = bytes(range(0xD0, 0xD8))
_END_OF_IMAGE = b"\xd9"
_BLOCK_SIDE = 8
# libjpeg upsamples the colour of an image that is only a few pixels wide in another way, even if scaling made it so.
_NARROWEST = 40


class Layout(NamedTuple):
    """How a JPEG arranges its picture. A *tile* is the smallest rectangle that can be cut out of it."""

    height: int
    width: int
    mcu_height: int
    mcu_width: int
    interval: int  # the MCUs from one restart marker to the next; 0 if there are none, or if there are several scans
    size_offset: int  # where in the file the height is written, and then the width
    data_offset: int  # where the header ends
    index_span: range  # where the index has its lengths; empty if there is none

    @property
    def mcus_in_row(self) -> int:
        return math.ceil(self.width / self.mcu_width)

    @property
    def intervals(self) -> int:
        """How many the whole image has. Only for a file with restart markers."""
        return math.ceil(self.mcus_in_row * math.ceil(self.height / self.mcu_height) / self.interval)

    @property
    def tile(self) -> tuple[int, int]:
        """The height and width, in pixels, of the smallest rectangle that is made of whole intervals."""
        if self.mcus_in_row % self.interval == 0:
            return self.mcu_height, self.interval * self.mcu_width
        # Intervals run on from one row into the next, and only every few rows does one start at the left edge.
        rows = self.interval // math.gcd(self.interval, self.mcus_in_row)
        return rows * self.mcu_height, self.mcus_in_row * self.mcu_width

    def needed_for(self, box: Box, reduction: int) -> Box:
        """Return the part of the image that the pixels of `box` depend on, when they are decoded at 1 / `reduction`.

        An MCU that is larger than a block has fewer colour samples than pixels. The decoder interpolates between
        them, so a pixel then depends on its neighbours.
        """
        reach_y = reduction if self.mcu_height > _BLOCK_SIDE else 0
        reach_x = reduction if self.mcu_width > _BLOCK_SIDE else 0
        top, left = max(0, box.top - reach_y), max(0, box.left - reach_x)
        bottom = min(self.height, box.top + box.height + reach_y)
        right = min(self.width, box.left + box.width + reach_x)
        return Box(top, left, bottom - top, right - left)

    def tiles_under(self, box: Box) -> Box:
        """Return `box`, grown to the edges of tiles or of the image."""
        tile_height, tile_width = self.tile
        bottom = min(self.height, math.ceil((box.top + box.height) / tile_height) * tile_height)
        right = min(self.width, math.ceil(max(box.left + box.width, _NARROWEST) / tile_width) * tile_width)
        top = box.top // tile_height * tile_height
        left = max(0, min(box.left, right - _NARROWEST)) // tile_width * tile_width
        return Box(top, left, bottom - top, right - left)


def cut(data: bytes, layout: Layout, region: Box) -> bytearray | None:
    """Return a JPEG of `region`, which `tiles_under` gave, or None if the file's markers are not all in order."""
    lengths = _listed_lengths(data, layout)
    ends = _checked_ends(data, layout, lengths)
    if ends is None:
        lengths = _searched_lengths(data, layout)
        ends = _checked_ends(data, layout, lengths)
    if ends is None:
        return None

    # Keep the intervals under the region, with a row of the arrays for each run that lies together in the file.
    mcus_in_row, interval = layout.mcus_in_row, layout.interval
    top = region.top // layout.mcu_height
    bottom = math.ceil((region.top + region.height) / layout.mcu_height)
    if region.width == layout.width:  # whole rows of the image follow one another, and so are a single run
        shape = (1, -1)
        kept = np.s_[0:1, top * mcus_in_row // interval : math.ceil(bottom * mcus_in_row / interval)]
    else:  # each row of MCUs has a run of its own
        tile_width = interval * layout.mcu_width
        shape = (-1, mcus_in_row // interval)
        kept = np.s_[top:bottom, region.left // tile_width : math.ceil((region.left + region.width) / tile_width)]
    lengths, ends = lengths.reshape(shape)[kept], ends.reshape(shape)[kept]

    view = memoryview(data)
    header, picture = view[: layout.data_offset], view[layout.data_offset :]
    run_starts, run_ends = (ends[:, 0] - lengths[:, 0]).tolist(), ends[:, -1].tolist()
    file = bytearray().join([header, *[picture[start:end] for start, end in zip(run_starts, run_ends, strict=True)]])
    struct.pack_into(">HH", file, layout.size_offset, region.height, region.width)
    # Renumber the markers. An interval's last byte is its marker's number, and lies one before the interval's end.
    # So the ends index those bytes in a view that starts one byte before the picture.
    numbers = np.frombuffer(_markers_for(lengths.size), np.uint8)
    np.frombuffer(file, np.uint8, offset=layout.data_offset - 1)[lengths.cumsum()] = numbers
    return file


def with_index(data: bytes, layout: Layout) -> bytes:
    """Return the file with an index of its intervals, or as it is if the index would not fit into a segment."""
    lengths = _searched_lengths(data, layout)
    size = 2 + len(INDEX_SIGNATURE) + 2 * len(lengths)
    if max(size, lengths.max(initial=0)) > 0xFFFF:
        return data
    segment = struct.pack(">BBH", 0xFF, INDEX_SEGMENT, size) + INDEX_SIGNATURE + lengths.astype("<u2").tobytes()
    frame_start = layout.size_offset - 5
    return data[:frame_start] + segment + data[frame_start:]


def _listed_lengths(data: bytes, layout: Layout) -> np.ndarray:
    """Return the bytes of each interval, with its marker, as the file's index has them. It is empty without one."""
    return np.frombuffer(data, "<u2", len(layout.index_span) // 2, layout.index_span.start).astype(np.intp)


def _searched_lengths(data: bytes, layout: Layout) -> np.ndarray:
    """Return the same from a search for the markers.

    A marker is the byte 0xFF and then its number. Before a zero, 0xFF is data, and before another 0xFF it is padding.
    """
    values = np.frombuffer(data, np.uint8, offset=layout.data_offset)
    escapes = (values[:-1] == 0xFF).nonzero()[0]
    following = values[1:].take(escapes)
    markers = escapes.compress((following != 0) & (following != 0xFF))[: layout.intervals]  # more images may follow
    lengths = markers + 2
    lengths[1:] -= markers[:-1] + 2
    return lengths


def _checked_ends(data: bytes, layout: Layout, lengths: np.ndarray) -> np.ndarray | None:
    """Return where the intervals end, counted from the header's end. Return None unless each has its marker there."""
    if len(lengths) != layout.intervals:
        return None
    ends = lengths.cumsum()
    last_bytes = np.frombuffer(data, np.uint8, offset=layout.data_offset - 1)
    if ends[-1] >= len(last_bytes) or last_bytes.take(ends).tobytes() != _markers_for(len(ends)):
        return None
    return ends


def _markers_for(intervals: int) -> bytes:
    """Return the number of the marker that follows each interval of a file with so many."""
    return (_RESTART_MARKERS * (intervals // 8 + 1))[: intervals - 1] + _END_OF_IMAGE
