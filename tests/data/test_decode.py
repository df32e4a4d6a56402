import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.images import encoded, picture
from support.jpeg_crops import resized_crop

import dtrain
from dtrain.cli.main import run
from dtrain.data.transforms import geometry, jpeg
from dtrain.data.transforms.decode import decode, open_picture
from dtrain.data.transforms.resampling import Box
from dtrain.errors import BadImage

RED, GREY = (200, 40, 10), (100, 100, 100)


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def palette():
    image = flat("P", 1)
    image.putpalette([0, 0, 0, *RED])
    return image


def oriented(pixels, orientation, format="JPEG", **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(Image.fromarray(pixels), format, exif=exif, **options)


def halves():
    """Stored on its side: once upright, red is on top."""
    pixels = np.full((16, 16, 3), GREY, np.uint8)
    pixels[:, :8] = RED
    return pixels


FORMS = {
    "grey.jpg": (encoded(flat("L", 100), "JPEG"), GREY),
    "cmyk.jpg": (encoded(flat("CMYK", (55, 215, 245, 0)), "JPEG", quality=98), RED),
    "progressive.jpg": (encoded(flat("RGB", RED), "JPEG", progressive=True, quality=98), RED),
    "trailer.jpg": (encoded(flat("RGB", RED), "JPEG", quality=98) + b"a phone's own data", RED),
    "png.JPEG": (encoded(flat("RGB", RED)), RED),
    "palette.png": (encoded(palette()), RED),
    "palette.gif": (encoded(palette(), "GIF"), RED),
    "clear-palette.png": (encoded(palette(), transparency=1), (255, 255, 255)),
    "alpha.png": (encoded(flat("RGBA", (0, 0, 255, 51))), (204, 204, 255)),
    "grey-alpha.png": (encoded(flat("LA", (100, 255))), GREY),
    "bilevel.png": (encoded(flat("1", 1)), (255, 255, 255)),
    "16.png": (encoded(flat("I;16", 100 * 257)), GREY),
    "16.tif": (encoded(flat("I;16B", 100 * 257), "TIFF"), GREY),
    "a.webp": (encoded(flat("RGB", RED), "WEBP", lossless=True), RED),
    "a.tiff": (encoded(flat("RGB", RED), "TIFF"), RED),
    "a.bmp": (encoded(flat("RGB", RED), "BMP"), RED),
    "row.jpg": (encoded(Image.new("RGB", (9000, 1), RED), "JPEG", quality=98), RED),
    "column.png": (encoded(Image.new("RGB", (1, 50), RED)), RED),
    "dot.png": (encoded(Image.new("RGB", (1, 1), RED)), RED),
    "turned.jpg": (oriented(halves(), 6, quality=100, subsampling=0), None),
    "turned.png": (oriented(halves(), 6, "PNG"), None),
}


@pytest.mark.parametrize("way", ["none", "encoded", "decoded", "pack", "pack --quality 100"])
def test_every_form_of_image_gives_the_right_pixels(way):
    for name, (data, _) in FORMS.items():
        Path("d", name).mkdir(parents=True)
        Path("d", name, name).write_bytes(data)
    packed = way.startswith("pack") and run(["pack", "d", "packed", "--workers", "1", *way.split()[1:]]) == 0
    for train in (True, False):
        options = {"image_size": 16, "crop_pct": 1, "crop_scale": (1, 1), "crop_ratio": (1, 1), "dtype": torch.uint8}
        loader = dtrain.Loader(
            "packed" if packed else "d", len(FORMS), train, workers=0, cache="none" if packed else way, **options
        )
        images, labels = next(iter(loader))
        assert len(labels) == len(FORMS)
        for image, label in zip(images.cpu().int(), labels, strict=True):
            name = loader.classes[label]
            top, bottom = (FORMS[name][1] or RED), (FORMS[name][1] or GREY)
            assert (image[:, :5] - torch.tensor(top).view(3, 1, 1)).abs().max() <= 3, name
            assert (image[:, 11:] - torch.tensor(bottom).view(3, 1, 1)).abs().max() <= 3, name


@settings(max_examples=60)
@given(
    st.integers(1, 150),
    st.integers(1, 90),
    st.integers(0, 2),
    st.booleans(),
    st.integers(1, 8),
    st.integers(0, 3),
    st.data(),
)
def test_a_partial_decode_gives_pillows_pixels(height, width, subsampling, progressive, orientation, restart, data):
    options = {"subsampling": subsampling, "progressive": progressive, "restart_marker_rows": restart}
    file = oriented(np.array(picture(0, height, width, 2)), orientation, **options)
    expected = np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    found = open_picture(file, 3)
    assert isinstance(found, jpeg.Jpeg)
    assert found.shape == expected.shape
    top, left = (data.draw(st.integers(0, side - 1)) for side in expected.shape[:2])
    size = tuple(data.draw(st.integers(1, side - at)) for side, at in zip(expected.shape, (top, left), strict=False))
    crop = resized_crop(found, Box(top, left, *size), size, "bilinear")
    assert np.array_equal(crop, expected[top : top + size[0], left : left + size[1]])


def psnrs(files, crops):
    """For each interpolation, the PSNR over all crops and that of the worst."""
    rng, errors = np.random.default_rng(0), {"bilinear": [], "bicubic": []}
    for file in files:
        full = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        for _ in range(crops):
            box = geometry.random_box(full.height, full.width, (0.08, 1), (3 / 4, 4 / 3), rng.random(22))
            crop = full.crop((box.left, box.top, box.left + box.width, box.top + box.height))
            for interpolation, found in errors.items():
                ours = resized_crop(open_picture(file, 3), box, (224, 224), interpolation)
                theirs = np.array(crop.resize((224, 224), Image.Resampling[interpolation.upper()]), float)
                found.append(np.mean((ours - theirs) ** 2) + 1e-9)
    return [10 * np.log10(255**2 / np.array([np.mean(found), max(found)])) for found in errors.values()]


@pytest.mark.slow
def test_training_pixels_reach_40_db_on_real_photos_and_on_large_ones(shared):
    paths = sorted(shared.glob("photos/*/*"))
    # Mosaics at the photos' own scale: more fine detail than a camera's 12 megapixels hold.
    tiles = np.array([np.array(ImageOps.fit(Image.open(path).convert("RGB"), (400, 300))) for path in paths[:100]])
    mosaic = tiles.reshape(10, 10, 300, 400, 3).swapaxes(1, 2).reshape(3000, 4000, 3)
    large = [
        oriented(mosaic[:side, : side * 4 // 3], turn, quality=90) for side, turn in ((3000, 1), (2001, 6), (1100, 3))
    ]
    for files, crops in (([path.read_bytes() for path in paths], 1), (large, 8)):
        for pooled, worst in psnrs(files, crops):
            assert pooled > 40
            assert worst > 35


def test_a_cut_jpeg_is_unreadable_even_if_the_crop_lies_above_the_cut():
    with pytest.raises(BadImage, match="lost some of its picture"):
        open_picture(encoded(picture(0, 200, 64), "JPEG")[:-300], 3)


def test_too_many_pixels_are_refused_from_the_header():
    small = encoded(flat("RGB", RED), "JPEG")
    at = jpeg.parse(small).layout.size_offset
    header = b"IHDR" + struct.pack(">IIBBBBB", 60000, 60000, 8, 2, 0, 0, 0)
    png = encoded(flat("RGB", RED))
    for data in (
        small[:at] + b"\xf0\0\xf0\0" + small[at + 4 :],
        png[:12] + header + zlib.crc32(header).to_bytes(4) + png[33:],
    ):
        with pytest.raises(BadImage, match="limit"):
            decode(data)


@settings(max_examples=300)
@given(st.sampled_from(sorted(FORMS)), st.lists(st.tuples(st.integers(2, 700), st.integers(0, 255)), max_size=4))
def test_damage_gives_pixels_or_a_bad_image(name, changes):
    data = bytearray(FORMS[name][0])
    for at, byte in changes:
        data[at % len(data)] = byte
    try:
        found = open_picture(bytes(data), 3)
        assert np.prod(found.shape) > 1e7 or decode(bytes(data)).shape == found.shape
    except BadImage:
        pass


def test_decoded_pixels_are_not_overwritten_by_the_next_image():
    red, grey = (encoded(flat("RGB", colour), "JPEG", quality=98) for colour in (RED, GREY))
    whole = decode(red)
    crop = resized_crop(open_picture(red, 3), Box(0, 0, 16, 16), (16, 16), "bilinear")
    resized_crop(open_picture(grey, 3), Box(0, 0, 16, 16), (16, 16), "bilinear")
    assert whole[0, 0].tolist() == pytest.approx(RED, abs=3)
    assert crop[0, 0].tolist() == pytest.approx(RED, abs=3)
