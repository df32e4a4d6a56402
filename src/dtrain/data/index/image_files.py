"""Which files are images, by their names."""

EXTENSIONS = (
    *("jpg", "jpeg", "jfif", "png", "webp", "tif", "tiff", "bmp", "gif", "ppm", "pgm", "avif", "npy"),
    *("heic", "heif"),  # decoding these takes pillow-heif
)
_ENDINGS = tuple(f".{extension}" for extension in EXTENSIONS)


def is_image_name(name: str) -> bool:
    """Whether `name` ends in one of `EXTENSIONS`, in any case."""
    return name.lower().endswith(_ENDINGS)


def is_heif_name(name: str) -> bool:
    """Whether `name` is that of a HEIC or HEIF photo."""
    return name.lower().endswith((".heic", ".heif"))
