"""JPEG through libjpeg-turbo, decoding no more of the file than a crop needs."""

import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from dtrain.errors import BadImage

# From this many pixels on, a crop is decoded at a reduced DCT scale. Part of the stored format.
LARGE_PIXELS = 1_000_000
_OVERSAMPLING = 1.4  # decoded pixels left per output pixel, which keeps the result within 40 dB
_BLOCK_ROWS = 16


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Jpeg(NamedTuple):
    data: bytes
    stored_height: int
    stored_width: int
    height_offset: int  # of the height in the frame header; 0 if the file is progressive
    orientation: int

    @property
    def shape(self) -> tuple[int, int, int]:
        """As it is shown: upright."""
        height, width = self.stored_height, self.stored_width
        return (width, height, 3) if self.orientation > 4 else (height, width, 3)

    @property
    def is_large(self) -> bool:
        return self.stored_height * self.stored_width >= LARGE_PIXELS

    def stored_box(self, box: Box) -> Box:
        """Where an upright box lies in the stored pixels."""
        top, left, height, width = (box.left, box.top, box.width, box.height) if self.orientation > 4 else box
        if self.orientation in (3, 4, 6, 7):
            top = self.stored_height - top - height
        if self.orientation in (2, 3, 7, 8):
            left = self.stored_width - left - width
        return Box(top, left, height, width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        if self.orientation == 1:
            return pixels
        pixels = pixels[::-1] if self.orientation in (3, 4, 6, 7) else pixels
        pixels = pixels[:, ::-1] if self.orientation in (2, 3, 7, 8) else pixels
        return (pixels.swapaxes(0, 1) if self.orientation > 4 else pixels).copy()

    def reduction(self, box: Box, size: tuple[int, int]) -> int:
        """1, 2, 4 or 8: how much smaller the decoder may make an image whose `box` is to become `size`."""
        spare = min(box.height / size[0], box.width / size[1]) / _OVERSAMPLING
        return next((factor for factor in (8, 4, 2) if self.is_large and factor <= spare), 1)

    def decode(self, rows: int | None = None, reduction: int = 1) -> np.ndarray:
        """The stored pixels, [H, W, 3], correct at least down to `rows`."""
        data, height = self.data, self.stored_height
        # Entropy decoding is most of the work and runs top to bottom, so a header that claims a
        # shorter image saves the rest. The spare block keeps chroma upsampling exact at the edge.
        needed = (rows or height) // _BLOCK_ROWS * _BLOCK_ROWS + 2 * _BLOCK_ROWS
        if self.height_offset and needed < height:
            height, view, at = needed, memoryview(data), self.height_offset
            data = b"".join((view[:at], height.to_bytes(2), view[at + 2 :]))
        least = (-(-height // reduction), -(-self.stored_width // reduction)) if reduction > 1 else (0, 0)
        try:
            return simplejpeg.decode_jpeg(data, min_height=least[0], min_width=least[1], strict=False)
        except ValueError as error:
            raise BadImage(str(error)) from None


def parse(data: bytes) -> Jpeg | None:
    """The header of a complete, ordinary, grey or colour JPEG. None leaves the file to Pillow."""
    if not data.startswith(b"\xff\xd8"):
        return None
    at, frame, orientation = 2, None, 1
    while at + 10 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        if marker == 0xDA:
            # Without its end marker the file was cut short, which a partial decode would not notice.
            return Jpeg(data, *frame, orientation) if frame and data.rfind(b"\xff\xd9", end) > 0 else None
        if marker in (0xC0, 0xC1, 0xC2):
            bits, height, width, components = struct.unpack_from(">BHHB", data, at + 4)
            sampling = data[at + 11 : end : 3]
            if bits != 8 or components not in (1, 3) or not height * width or sampling not in _SAMPLINGS:
                return None
            frame = (height, width, 0 if marker == 0xC2 else at + 5)
        elif marker == 0xE1 and data.startswith(b"Exif\0\0", at + 4):
            orientation = _orientation(data[at + 10 : end])
        at = end
    return None


# Those that the TurboJPEG interface has a name for; it refuses the others.
_SAMPLINGS = {b"\x11", b"\x22", *(bytes([luma, 0x11, 0x11]) for luma in (0x11, 0x12, 0x21, 0x22, 0x41))}


def _orientation(tiff: bytes) -> int:
    endian = "<" if tiff.startswith(b"II") else ">"
    try:
        (start,) = struct.unpack_from(endian + "I", tiff, 4)
        (count,) = struct.unpack_from(endian + "H", tiff, start)
        for entry in range(count):
            tag, _, _, value = struct.unpack_from(endian + "HHIH", tiff, start + 2 + 12 * entry)
            if tag == 0x0112 and 1 <= value <= 8:
                return value
    except struct.error:
        pass
    return 1
