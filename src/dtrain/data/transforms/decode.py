"""Any image as upright uint8 pixels, [H, W, C]. The bytes decide the format, never the file's name.

Decoding has two steps, so that a crop can be chosen between them:

    picture = open_picture(path.read_bytes(), channels=3)   # of a JPEG, this reads only the header
    height, width, _ = picture.shape
    pixels = pixels_of(picture)
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from dtrain.data.transforms import bit_depth, jpeg
from dtrain.data.transforms.bit_depth import PixelRange, to_uint8
from dtrain.data.transforms.jpeg_damage import refuse_loss
from dtrain.errors import BadImage, UserError

MAX_PIXELS = 178_000_000  # of an image. Pillow has about the same limit.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs", b"mif1", b"msf1")
_MOST_COLOURS = 4  # grey, RGB or RGBA
_NPY_MAGIC = b"\x93NUMPY"
_PILLOW_MODES = {1: "L", 3: "RGB", 4: "RGBA"}  # by the number of channels
_ENDINGS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}  # where that is not Pillow's name for the format

Stored = bytes | np.ndarray  # an image as a source holds it: a file's bytes, or [H, W, C], usually of uint8
Picture = jpeg.Jpeg | np.ndarray  # an image whose `shape` is known, and that may not be decoded yet


def open_picture(image: Stored, channels: int | None, pixel_range: PixelRange | None = None) -> Picture:
    """Open an image far enough to know its shape. Raise `BadImage` if it is unreadable.

    Args:
        image: A file's bytes, or an array, [H, W, C].
        channels: How many channels to convert it to. With None, image files give RGB and arrays stay as they are.
        pixel_range: The values of a 16-bit, 32-bit or float image that become 0 and 255. See `bit_depth`.
    """
    if isinstance(image, bytes):
        header = jpeg.parse(image) if channels in (3, None) else None
        if header is not None:
            _check_size(header.stored_height, header.stored_width)
            return header
        image = _decode_file(image, channels, pixel_range)
    else:
        image = to_uint8(image, pixel_range)
    own_channels = image.shape[2]
    if channels is None or channels == own_channels:
        return image
    if own_channels == 1:
        return image.repeat(channels, axis=2)
    if own_channels in (3, 4) and channels in _PILLOW_MODES:
        return from_pillow(Image.fromarray(image), channels)
    raise BadImage(f"it has {own_channels} channels, not {channels} (--channels)")


def pixels_of(picture: Picture, *, temporary: bool = False) -> np.ndarray:
    """Return all of a picture's pixels, uint8 [H, W, C]. See `Jpeg.decode` for `temporary`."""
    if isinstance(picture, jpeg.Jpeg):
        return picture.upright(picture.decode(temporary=temporary))
    return picture


def decode(image: Stored, channels: int | None = None, pixel_range: PixelRange | None = None) -> np.ndarray:
    """Open and decode an image in one call, to uint8 [H, W, C]. The arguments are those of `open_picture`."""
    return pixels_of(open_picture(image, channels, pixel_range))


def shape_and_deep_values(image: Stored) -> tuple[tuple[int, ...], np.ndarray | None]:
    """Return an image's upright [H, W, C], and its values without alpha if it has 16 bits, 32 bits or floats.

    Of a file of 8 bits only the header is read. A `.npy` file's axes stay in the order that it has them.
    """
    if not isinstance(image, bytes) or is_npy(image):
        array = read_npy(image) if isinstance(image, bytes) else image
        return array.shape, None if array.dtype == np.uint8 else array
    header = jpeg.parse(image)
    if header is not None:
        return header.shape, None
    with _as_bad_image(), _open_with_pillow(image) as file:
        shape = (file.height, file.width, 3)
        # A PNG's own `getexif` would decode it. Pillow gives a TIFF's size upright already.
        if file.format != "TIFF" and Image.Image.getexif(file).get(ExifTags.Base.Orientation) in jpeg.TRANSPOSED:
            shape = (file.width, file.height, 3)
        values = None
        with suppress(BadImage):  # of some 16-bit TIFFs only the high bytes can be read
            values = bit_depth.file_values(file, image)
        return shape, None if values is None else _split_alpha(values)[0]


def file_ending(data: bytes) -> str:
    """Return the usual ending, without its dot, of the name of a file with these bytes."""
    if is_npy(data):
        return "npy"
    with _open_with_pillow(data) as image:
        name = image.format or ""
    return _ENDINGS.get(name, name.lower())


def is_npy(data: bytes) -> bool:
    return data.startswith(_NPY_MAGIC)


def read_npy(data: bytes) -> np.ndarray:
    """Return a `.npy` file's array as a read-only view of `data`, with three axes in the order that it has them."""
    with _as_bad_image():
        file = io.BytesIO(data)
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_column_major, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_column_major, dtype = np.lib.format.read_array_header_2_0(file)
        if len(shape) not in (2, 3) or min(shape) < 1 or dtype.kind not in "buif":
            raise BadImage(f"it holds {dtype} of the shape {list(shape)}, and an image is numbers on 2 or 3 axes")
        *_, shorter, longer = sorted(shape)  # whichever side the channels are on
        _check_size(shorter, longer)
        order = "F" if is_column_major else "C"
        return np.atleast_3d(np.ndarray(shape, dtype, data, offset=file.tell(), order=order))  # type: ignore[arg-type]


def _decode_file(data: bytes, channels: int | None, pixel_range: PixelRange | None) -> np.ndarray:
    """Decode a `.npy` file, or an image file that the `jpeg` module leaves to Pillow."""
    if is_npy(data):
        values = read_npy(data)
        if is_on_the_other_side(values.shape, usual_axis=2, channels=channels):
            values = values.transpose(1, 2, 0)
        with _as_bad_image():
            return np.require(to_uint8(values, pixel_range), requirements=["C", "W"])
    refuse_loss(data)  # Pillow would paint what is missing grey
    channels = channels if channels in (1, 4) else 3
    with _as_bad_image(), _open_with_pillow(data) as image:
        deep = bit_depth.file_values(image, data) if pixel_range else None
        if deep is None:
            ImageOps.exif_transpose(image, in_place=True)
            return from_pillow(image, channels)
        colour, alpha = _split_alpha(deep)
        pixels = to_uint8(colour, pixel_range)
        if alpha is not None:  # it has the whole 16 bits, whatever the colours use
            pixels = np.dstack([pixels, to_uint8(alpha, None)])
        return from_pillow(to_pillow(pixels), channels)


def _open_with_pillow(data: bytes) -> Image.Image:
    """Read a file's header, and check its size. Raise `BadImage` for an unknown format."""
    Image.init()
    try:
        image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        if data[4:8] != b"ftyp" or data[8:12] not in _HEIF_BRANDS:
            raise BadImage("it is in no known image format" if data else "it is empty") from None
        image = _open_heif(data)
    _check_size(image.height, image.width)
    return image


def _open_heif(data: bytes) -> Any:
    """pillow-heif's reader is used directly, because registering it would change `Image.open` for the whole process."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise BadImage("it is a HEIC photo, which needs the pillow-heif package: pip install pillow-heif") from None
    return HeifImageFile(io.BytesIO(data))


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise BadImage(f"it is {height}x{width}, and the limit is {MAX_PIXELS:,} pixels")


def _split_alpha(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Split a file's values, [H, W, C], into its colours and its alpha channel, if it has one."""
    if values.shape[2] in (2, 4):
        return values[..., :-1], values[..., -1:]
    return values, None


@contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's plug-ins raise nearly anything on a damaged file
        raise BadImage(str(error).rstrip(".") or type(error).__name__) from None


def from_pillow(image: Image.Image, channels: int = 3) -> np.ndarray:
    """Convert a Pillow image of any mode to uint8 [H, W, `channels`], where `channels` is 1, 3 or 4."""
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        high_bytes = np.asarray(image).clip(0, 65535) >> 8
        image = Image.fromarray(high_bytes.astype(np.uint8))
    elif image.mode == "F":
        image = Image.fromarray(to_uint8(np.asarray(image), None))
    if image.has_transparency_data and channels != 4:  # what lies under a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.atleast_3d(np.array(image.convert(_PILLOW_MODES[channels])))


def to_pillow(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 [H, W, C], with at most four channels, to a Pillow image."""
    if pixels.shape[2] == 1:
        return Image.fromarray(pixels[..., 0])
    return Image.fromarray(pixels)


def is_on_the_other_side(shape: tuple[int, ...], usual_axis: int, channels: int | None) -> bool:
    """Return whether an image has its channels at the other end of its shape than the convention says.

    By convention an array is [H, W, C] and a tensor is [C, H, W]. But `torch.from_numpy(photo)` and rasterio's arrays
    have their channels on the other side. Taken by the convention, a [3, 32, 32] array would be an image of 3 rows and
    32 channels, and would train without an error.

    Args:
        shape: The image's three sides.
        usual_axis: Where the convention has the channels: 0 for a tensor, and 2 for an array.
        channels: How many channels the user says that the image has, or None.

    Raises:
        UserError: If it could be either, and `channels` does not tell.
    """
    usual, middle, other = shape[usual_axis], shape[1], shape[2 - usual_axis]
    if usual <= _MOST_COLOURS or usual == channels:
        return False
    if other == channels:
        return True
    if usual <= other or other == middle:  # a multispectral image, or a square patch with many bands
        return False
    if other <= _MOST_COLOURS:
        return True
    first, _, last = shape
    raise UserError(
        f"An image of the shape {list(shape)} has two readings: {first} channels of {middle}x{last}, or {last} "
        f"channels of {first}x{middle}. Say which with --channels {first} or --channels {last}."
    )
