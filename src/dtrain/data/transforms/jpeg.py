"""JPEG through libjpeg-turbo, decoding no more of the file than a crop needs.

`parse` reads only the header, so that a crop can be chosen before any pixel is decoded. `Jpeg.cut` then makes a
file that ends below the crop's last row. If there are restart markers, it also leaves out what lies above the crop and
beside it, with the help of `jpeg_regions`. A large photo is decoded at a half, a quarter or an eighth of its size.

    pixels = parse(data).cut(Box(top=40, left=100, height=200, width=150)).decode()

A camera that is held on its side writes the pixels on their side too, and notes the turn in the EXIF
*orientation*. Here *stored* means as the file holds the image, and *upright* means as a viewer shows it.
"""

import io
import math
import struct
import threading
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from dtrain.data.transforms import jpeg_regions
from dtrain.data.transforms.jpeg_damage import refuse_loss
from dtrain.data.transforms.jpeg_regions import INDEX_SEGMENT, INDEX_SIGNATURE, Layout
from dtrain.data.transforms.resampling import Box
from dtrain.errors import BadImage

# From this many pixels on, a crop is decoded at a reduced scale. Part of the stored format.
LARGE_PIXELS = 1_000_000
_OVERSAMPLING = 1.4  # decoded pixels left per output pixel, which keeps the result within 40 dB
_PIXELS_WORTH_A_CUT = 6_000  # cutting out a region takes about as long as decoding this many
_UNWRITTEN = bytes([3, 251, 129])  # an image that really ends in this colour only takes the slower path, by Pillow
_MAX_SCRATCH_BYTES = 2**26  # a thread keeps no larger buffer between images

# The EXIF orientations that call for each step towards an upright image, in the order of the steps.
_UPSIDE_DOWN = (3, 4, 6, 7)
_MIRRORED = (2, 3, 7, 8)
TRANSPOSED = (5, 6, 7, 8)
_UPRIGHT = 1
_ORIENTATION_TAG = 0x0112

# A JPEG is a series of segments. Each starts with 0xFF, a marker byte and a two-byte length.
_START_OF_IMAGE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_PROGRESSIVE_FRAME = 0xC2
_FRAMES = (0xC0, 0xC1, _PROGRESSIVE_FRAME)
_RESTART_INTERVAL = 0xDD
_EXIF_SEGMENT = 0xE1

# The chroma subsamplings that the TurboJPEG interface accepts, a byte for each component, and the height and width
# of the units (MCUs) that each is coded in.
_MCU_SIZES = {
    b"\x11": (8, 8),  # grey
    b"\x22": (8, 8),  # grey too
    b"\x11\x11\x11": (8, 8),  # 4:4:4
    b"\x21\x11\x11": (8, 16),  # 4:2:2
    b"\x12\x11\x11": (16, 8),  # 4:4:0
    b"\x22\x11\x11": (16, 16),  # 4:2:0
    b"\x41\x11\x11": (8, 32),  # 4:1:1
}


class Jpeg(NamedTuple):
    """A JPEG file whose header has been read, and whose pixels have not."""

    data: bytes
    layout: Layout
    is_progressive: bool
    orientation: int  # from 1 to 8

    @property
    def stored_height(self) -> int:
        return self.layout.height

    @property
    def stored_width(self) -> int:
        return self.layout.width

    @property
    def is_transposed(self) -> bool:
        """Whether the stored rows are the upright image's columns."""
        return self.orientation in TRANSPOSED

    @property
    def shape(self) -> tuple[int, int, int]:
        """The upright image's (H, W, 3)."""
        if self.is_transposed:
            return self.stored_width, self.stored_height, 3
        return self.stored_height, self.stored_width, 3

    @property
    def is_large(self) -> bool:
        """Whether its crops may be decoded at a reduced scale."""
        return self.stored_height * self.stored_width >= LARGE_PIXELS

    def stored_box(self, box: Box) -> Box:
        """Return where a box of the upright image lies in the stored pixels."""
        top, left, height, width = box
        if self.is_transposed:
            top, left, height, width = left, top, width, height
        if self.orientation in _UPSIDE_DOWN:
            top = self.stored_height - top - height
        if self.orientation in _MIRRORED:
            left = self.stored_width - left - width
        return Box(top, left, height, width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Turn stored pixels, uint8 [H, W, 3], upright. They may be the whole image or a crop of it."""
        if self.orientation == _UPRIGHT:
            return pixels
        if self.orientation in _UPSIDE_DOWN:
            pixels = pixels[::-1]
        if self.orientation in _MIRRORED:
            pixels = pixels[:, ::-1]
        if self.is_transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels.copy()

    def reduction(self, box: Box, size: tuple[int, int]) -> int:
        """Return 1, 2, 4 or 8: how much the decoder may shrink an image whose `box` is to be resized to `size`."""
        if self.is_large:
            largest = min(box.height / size[0], box.width / size[1]) / _OVERSAMPLING
            for factor in (8, 4, 2):
                if factor <= largest:
                    return factor
        return 1

    def decode(self, reduction: int = 1, *, temporary: bool = False) -> np.ndarray:
        """Return the stored pixels, uint8 [H, W, 3]. Raise `BadImage` if the decoder finds a part of them missing.

        Args:
            reduction: 1, 2, 4 or 8, by which both sides are divided.
            temporary: Decode into a buffer that this thread's next temporary decode overwrites. That saves
                the page faults of fresh memory, for a caller that copies what it needs at once.
        """
        size = (self.stored_height, self.stored_width)
        pixels = _decode_file(self.data, size, reduction, temporary)
        if pixels is not None:
            return pixels
        refuse_loss(self.data)  # libjpeg gives only its first warning, and a harmless one may hide a loss
        pixels = _decode_file(self.data, size, reduction, temporary, strict=False)
        return self._decode_with_pillow(reduction) if pixels is None else pixels

    def cut(self, box: Box, reduction: int = 1) -> "Cut":
        """Prepare to decode `box.of(self.decode(reduction))`, skipping all that can be skipped.

        So `box` is of the stored pixels after their reduction. It may reach beyond their bottom and their right edge.
        """
        layout = self.layout
        needed = layout.needed_for(Box(*(side * reduction for side in box)), reduction)
        rows = math.ceil((needed.top + needed.height) / layout.mcu_height) * layout.mcu_height
        if layout.interval:
            region = layout.tiles_under(needed)
            if region.height * region.width + _PIXELS_WORTH_A_CUT < rows * layout.width:
                if file := jpeg_regions.cut(self.data, layout, region):
                    return Cut(self, box, reduction, file, region)
                refuse_loss(self.data)  # a marker is missing or wrong
        if rows >= layout.height or self.is_progressive:  # a progressive file passes over the image several times
            return Cut(self, box, reduction)
        # Entropy decoding is most of the work and runs from top to bottom, so a header that claims fewer rows saves
        # the rest of it.
        view, at = memoryview(self.data), layout.size_offset
        upper_part = b"".join((view[:at], rows.to_bytes(2), view[at + 2 :]))
        return Cut(self, box, reduction, upper_part, Box(0, 0, rows, layout.width), has_more=True)

    def _decode_with_pillow(self, reduction: int) -> np.ndarray:
        """TurboJPEG refuses a file if libjpeg has any warning about its header, such as an unknown JFIF version."""
        try:
            with Image.open(io.BytesIO(self.data), formats=["JPEG"]) as image:
                if reduction > 1:
                    image.draft(None, (self.stored_width // reduction, self.stored_height // reduction))
                return np.array(image.convert("RGB"))
        except (OSError, ValueError, SyntaxError) as error:
            raise BadImage(str(error)) from None


class Cut(NamedTuple):
    """A box of a JPEG, with the least of the file that holds it."""

    whole: Jpeg
    box: Box
    reduction: int
    file: bytes | bytearray | None = None  # a JPEG of `region`; None if the whole one is needed
    region: Box = Box(0, 0, 0, 0)  # of the stored pixels, at full scale
    has_more: bool = False  # whether data follows the rows that `file` claims

    def decode(self) -> np.ndarray:
        """Return the box's stored pixels, uint8 [H, W, 3], in an array of their own. It may raise `BadImage`."""
        whole, box, reduction, file, region, has_more = self
        pixels = None
        if file is not None:
            pixels = _decode_file(file, region[2:], reduction, temporary=True, may_have_more=has_more)
        if pixels is None:  # only the whole file tells damage from an oddity
            return box.of(whole.decode(reduction, temporary=True)).copy()
        top, left = box.top - region.top // reduction, box.left - region.left // reduction
        return pixels[top : top + box.height, left : left + box.width].copy()


def _decode_file(
    data: bytes | bytearray,
    size: tuple[int, int],
    reduction: int,
    temporary: bool,
    *,
    strict: bool = True,
    may_have_more: bool = False,
) -> np.ndarray | None:
    """Decode a file or a cut of one, whose header claims `size`. Return None if TurboJPEG refuses it.

    With `strict` it refuses whatever libjpeg warns of, which costs nothing and shows damage. With `may_have_more`, the
    data that follows the rows which the header claims is no cause for that.
    """
    height, width = math.ceil(size[0] / reduction), math.ceil(size[1] / reduction)
    length = height * width * 3
    buffer = _scratch.at_least(length) if temporary else np.empty(length, np.uint8)
    # An error may leave the buffer as it was. So the last pixel is marked, and must have been overwritten.
    last_pixel = buffer.data[length - 3 : length]
    last_pixel[:] = _UNWRITTEN
    least = (0, 0) if reduction == 1 else (height, width)  # or a tiny image may get a scale that rounds up to its size
    try:
        pixels = simplejpeg.decode_jpeg(data, min_height=least[0], min_width=least[1], buffer=buffer, strict=strict)
    except ValueError as warning:
        if not (may_have_more and "extraneous bytes" in str(warning)):
            return None
        pixels = buffer[:length].reshape(height, width, 3)
    return None if last_pixel == _UNWRITTEN else pixels


class _Scratch(threading.local):
    """Each thread's buffer for temporary decodes."""

    def __init__(self) -> None:
        self._buffer = np.empty(0, np.uint8)

    def at_least(self, size: int) -> np.ndarray:
        """Return the buffer, grown to `size` bytes if need be, or a new one if that is too much to keep."""
        if size > _MAX_SCRATCH_BYTES:
            return np.empty(size, np.uint8)
        if size > len(self._buffer):
            # It starts at an odd address, because libjpeg-turbo writes aligned rows past the CPU's caches.
            self._buffer = np.empty(size + 1, np.uint8)[1:]
        return self._buffer


_scratch = _Scratch()


def parse(data: bytes) -> Jpeg | None:
    """Read the header of a complete, 8-bit, grey or colour JPEG. Return None for any other file."""
    if not data.startswith(_START_OF_IMAGE):
        return None
    frame = None
    is_progressive = False
    interval = 0
    index = range(0)
    orientation = _UPRIGHT
    start = len(_START_OF_IMAGE)
    while start + 10 <= len(data) and data[start] == 0xFF:
        marker = data[start + 1]
        end = start + 2 + (data[start + 2] << 8 | data[start + 3])
        if marker == _START_OF_SCAN:
            # Without its end marker the file was cut short, which a partial decode would not notice.
            if frame is None or data.rfind(_END_OF_IMAGE, end) < 0:
                return None
            height, width, sampling, size_offset = frame
            if is_progressive or data[start + 4] != len(sampling):  # it has several scans
                interval = 0
            layout = Layout(height, width, *_MCU_SIZES[sampling], interval, size_offset, end, index)
            return Jpeg(data, layout, is_progressive, orientation)
        if marker in _FRAMES:
            bits, height, width, components = struct.unpack_from(">BHHB", data, start + 4)
            sampling = data[start + 11 : end : 3]
            if bits != 8 or components != len(sampling) or height == 0 or width == 0 or sampling not in _MCU_SIZES:
                return None
            frame = (height, width, sampling, start + 5)
            is_progressive = marker == _PROGRESSIVE_FRAME
        elif marker == _RESTART_INTERVAL:
            interval = int.from_bytes(data[start + 4 : start + 6])
        elif marker == INDEX_SEGMENT and data.startswith(INDEX_SIGNATURE, start + 4):
            index = range(start + 4 + len(INDEX_SIGNATURE), end)
        elif marker == _EXIF_SEGMENT and data.startswith(b"Exif\0\0", start + 4):
            orientation = _read_orientation(data[start + 10 : end])
        start = end
    return None


def _read_orientation(exif: bytes) -> int:
    """Find the orientation among the EXIF tags, which are laid out as a TIFF directory."""
    endian = "<" if exif.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(endian + "I", exif, 4)
        (entries,) = struct.unpack_from(endian + "H", exif, directory)
        for entry in range(entries):
            tag, _, _, value = struct.unpack_from(endian + "HHIH", exif, directory + 2 + 12 * entry)
            if tag == _ORIENTATION_TAG and 1 <= value <= 8:
                return value
    except struct.error:
        pass  # damaged metadata does not make the image unreadable
    return _UPRIGHT
