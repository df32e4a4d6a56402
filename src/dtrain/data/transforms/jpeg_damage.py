"""Telling a JPEG that has lost some of its picture from one that is merely odd.

libjpeg only warns of either, and paints what is missing grey. A file that lacks its middle still has a header and
an end marker, so it takes a whole decode to see the loss.
"""

import math
import re
import struct
from typing import NamedTuple

import simplejpeg

from dtrain.errors import BadImage

# libjpeg's warnings that always mean a loss. That of "extraneous bytes" may, but some cameras pad every file.
_LOSS = re.compile(r"premature end|bad (Huffman|arithmetic) code|instead of RST|Inconsistent progression", re.I)

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # that starts a segment or ends the image
_RESTART_MARKER = re.compile(rb"\xff[\xd0-\xd7]")  # these divide a scan into intervals of equally many blocks
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2
_HUFFMAN_TABLE = 0xC4
_END_OF_IMAGE = 0xD9
_START_OF_SCAN = 0xDA
_RESTART_INTERVAL = 0xDD
_FIRST_METADATA_MARKER = 0xE0
_WHOLE_SPECTRUM = b"\x00\x3f\x00"  # how a sequential scan's header should end. Some cameras write zeros.
_COEFFICIENTS = 64  # of a block of 8x8 pixels


class _Segment(NamedTuple):
    marker: int
    content: bytes  # without the marker and the length
    following: bytes  # all that lies before the next marker. After a scan's header, that is the picture's data.


def refuse_loss(data: bytes) -> None:
    """Raise `BadImage` if `find_loss` finds something missing."""
    if loss := find_loss(data):
        raise BadImage(f"it has lost some of its picture ({loss})")


def find_loss(data: bytes) -> str | None:
    """Decode a readable file, and say what it has lost. Return None if it is whole, or is no JPEG."""
    if not data.startswith(b"\xff\xd8"):
        return None
    segments = _segments_of(data)
    if segments and segments[-1].marker == _HUFFMAN_TABLE and _lacks_scans(segments):
        return "it ends with the table of a scan that it lacks"  # of which libjpeg does not warn
    try:
        # At the smallest scale, all of the data is still read.
        simplejpeg.decode_jpeg(_plain_file(segments), "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as warning:
        if _LOSS.search(str(warning)):
            return str(warning)
        if _lacks_scans(segments):
            return "it lacks some of its progressive scans"
        if _lacks_restart_intervals(segments):
            return "it lacks some of its restart intervals"
    return None


def _segments_of(data: bytes) -> list[_Segment]:
    """Split a file up to its end marker, after which a phone may have put more images."""
    segments = []
    found = _MARKER.search(data)
    while found and found[0][1] != _END_OF_IMAGE:
        marker, start = found[0][1], found.end()
        end = start + int.from_bytes(data[start : start + 2])
        found = _MARKER.search(data, end)
        next_start = found.start() if found else len(data)
        segments.append(_Segment(marker, content=data[start + 2 : end], following=data[end:next_start]))
    return segments


def _plain_file(segments: list[_Segment]) -> bytes:
    """The file without metadata or stray bytes. libjpeg reports only its first warning, so those would hide a loss."""
    is_sequential = bool(_contents(segments, *_SEQUENTIAL_FRAMES))
    parts = [b"\xff\xd8"]
    for marker, content, following in segments:
        if marker >= _FIRST_METADATA_MARKER:
            continue
        if marker == _START_OF_SCAN and is_sequential:
            content = content[:-3] + _WHOLE_SPECTRUM
        parts.append(struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content)
        if marker == _START_OF_SCAN:
            parts.append(following)
    return b"".join([*parts, b"\xff\xd9"])


def _contents(segments: list[_Segment], *markers: int) -> list[bytes]:
    return [segment.content for segment in segments if segment.marker in markers]


def _frames(segments: list[_Segment], *markers: int) -> list[bytes]:
    """The frame headers of these kinds, without any damage that only looks like one."""
    frames = _contents(segments, *markers)
    return [frame for frame in frames if len(frame) >= 9 and all(byte >> 4 and byte & 0x0F for byte in frame[7::3])]


def _lacks_scans(segments: list[_Segment]) -> bool:
    """Whether a progressive file never gives the last bit of some coefficient of some colour component."""
    frames = _frames(segments, _PROGRESSIVE_FRAME)
    if not frames:
        return False
    finished: set[tuple[int, int]] = set()
    for header in _contents(segments, _START_OF_SCAN):
        if len(header) < 6:  # it is no header, but damage that looks like one
            return True
        components, (first, last, bits) = header[1:-3:2], header[-3:]
        if bits & 0x0F == 0:  # the lowest bit that this scan gives
            finished.update((component, number) for component in components for number in range(first, last + 1))
    component_count = frames[0][5]
    return len(finished) < component_count * _COEFFICIENTS


def _lacks_restart_intervals(segments: list[_Segment]) -> bool:
    """Whether a file with one scan has fewer restart intervals than its size calls for."""
    frames = _frames(segments, *_SEQUENTIAL_FRAMES)
    scans = [segment for segment in segments if segment.marker == _START_OF_SCAN]
    intervals = _contents(segments, _RESTART_INTERVAL)
    if not frames or len(scans) != 1 or not intervals or not any(intervals[0]):
        return False
    height, width = struct.unpack_from(">HH", frames[0], 1)

    # The interval is counted in units that hold a block of every component, which subsampling makes larger.
    samplings = frames[0][7::3]
    unit_height, unit_width = 8, 8
    if len(samplings) > 1:
        unit_height *= max(sampling & 0x0F for sampling in samplings)
        unit_width *= max(sampling >> 4 for sampling in samplings)
    units = math.ceil(height / unit_height) * math.ceil(width / unit_width)
    expected = math.ceil(units / int.from_bytes(intervals[0]))
    return len(_RESTART_MARKER.findall(scans[0].following)) + 1 < expected
