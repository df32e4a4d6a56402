"""JPEGs that are odd or damaged, HEIC photos, and `.npy` files that claim too much."""

import io
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.images import encoded, picture, write_folder
from support.jpeg_crops import resized_crop

import dtrain
from dtrain.cli.main import run
from dtrain.data.transforms.decode import decode, open_picture
from dtrain.data.transforms.jpeg_damage import find_loss
from dtrain.data.transforms.resampling import Box
from dtrain.errors import BadImage, UserError


def with_zeroed_scan_header(data):
    start = data.index(b"\xff\xda")
    return data[: start + 11] + bytes(3) + data[start + 14 :]


ODDITIES = {
    "none": lambda data: data,
    "an unknown JFIF version": lambda data: data.replace(b"JFIF\0\1", b"JFIF\0\7", 1),
    "a part of a colour profile": lambda data: data[:2] + b"\xff\xe2\0\x12ICC_PROFILE\0\1\3xy" + data[2:],
    "stray bytes in the header": lambda data: data.replace(b"\xff\xc4", b"\0\1\2\xff\xc4", 1),
    "stray bytes that look like a segment": lambda data: data.replace(b"\xff\xc4", b"\xff\0\0\2\xff\xc4", 1),
    "padding before the end": lambda data: data[:-2] + bytes(40) + data[-2:],
    "a zeroed scan header": with_zeroed_scan_header,
}


def without_middle(data):
    start = data.index(b"\xff\xda")
    quarter = (len(data) - start) // 4
    return data[: start + quarter] + data[-quarter:]


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_odd_jpeg_gives_pillows_pixels_and_is_not_called_damaged(oddity):
    data = ODDITIES[oddity](encoded(picture(0, 120, 80), "JPEG"))
    expected = np.array(Image.open(io.BytesIO(data)))
    assert np.array_equal(decode(data), expected)
    crop = resized_crop(open_picture(data, 3), Box(4, 8, 20, 30), (20, 30), "bilinear")
    assert np.array_equal(crop, expected[4:24, 8:38])
    assert find_loss(data) is None


def test_a_large_odd_jpeg_is_cropped_as_a_plain_one_is():
    plain = encoded(picture(0, 1001, 1203, detail=40), "JPEG")
    box = Box(100, 200, 700, 900)
    expected = resized_crop(open_picture(plain, 3), box, (64, 64), "bilinear")
    odd = ODDITIES["an unknown JFIF version"](plain)
    assert np.array_equal(resized_crop(open_picture(odd, 3), box, (64, 64), "bilinear"), expected)


@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_oddity_does_not_hide_a_missing_middle(oddity):
    assert find_loss(ODDITIES[oddity](without_middle(encoded(picture(0, 200, 200), "JPEG"))))


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"progressive": True}), ("RGB", {"restart_marker_rows": 1}), ("L", {}), ("CMYK", {})]
)
def test_a_missing_middle_is_found_in_every_kind_of_jpeg(mode, options):
    data = encoded(picture(0, 200, 200).convert(mode), "JPEG", **options)
    assert find_loss(data) is None
    assert find_loss(ODDITIES["padding before the end"](data)) is None
    assert find_loss(without_middle(data))


def test_missing_restart_intervals_are_found_even_if_the_rest_are_numbered_in_order():
    data = encoded(picture(0, 300, 100), "JPEG", restart_marker_rows=1)
    first = data.index(b"\xff\xd0")
    ninth = data.index(b"\xff\xd0", first + 1)
    padded = data[:first] + bytes(20) + data[first:]
    assert find_loss(padded) is None
    assert find_loss(data[:first] + bytes(20) + data[ninth:])


def test_a_progressive_jpeg_that_stops_before_a_scan_is_damaged():
    data = encoded(picture(0, 64, 64), "JPEG", progressive=True)
    assert find_loss(data[: data.rindex(b"\xff\xda")] + b"\xff\xd9")


def test_no_real_photo_is_called_damaged(shared):
    assert [path for path in shared.glob("photos/*/*") if find_loss(path.read_bytes())] == []


@pytest.fixture
def one_damaged():
    path = write_folder(Path("d"), 2, size=(64, 64)) / "bee" / "001.jpg"
    path.write_bytes(without_middle(path.read_bytes()))


def test_the_doctor_fails_on_a_jpeg_without_its_middle(one_damaged, capsys):
    assert run(["doctor", "--data", "d", "--only", "data"]) == 1
    assert "bee/001.jpg: it has lost some of its picture" in capsys.readouterr().out


@pytest.mark.parametrize("settings", [{"cache": "none"}, {"cache": "decoded"}, {"cache": "none", "channels": 1}])
def test_a_jpeg_without_its_middle_is_unreadable(one_damaged, settings):
    with pytest.raises(UserError, match=r"bee/001.jpg: it has lost some of its picture"):
        list(dtrain.Loader("d", 6, train=False, workers=0, **settings))
    loader = dtrain.Loader("d", 6, train=False, workers=0, max_bad_samples=1, **settings)
    assert [len(labels) for _, labels in loader] == [5]


@pytest.mark.parametrize("oddity", ODDITIES)
def test_a_crop_that_reaches_into_the_lost_part_is_refused_though_the_bottom_is_not_decoded(oddity):
    whole = encoded(picture(0, 400, 200), "JPEG")
    with pytest.raises(BadImage, match="lost some of its picture"):
        cut_short = open_picture(ODDITIES[oddity](whole[: len(whole) // 4] + b"\xff\xd9"), 3)
        resized_crop(cut_short, Box(100, 0, 100, 100), (8, 8), "bilinear")


@pytest.fixture
def heic():
    """A photo that is stored on its side. Upright, it is 64x32 with its red half on top."""
    pillow_heif = pytest.importorskip("pillow_heif")
    image = Image.new("RGB", (64, 32), (0, 0, 200))
    image.paste((200, 0, 0), (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    file = io.BytesIO()
    pillow_heif.from_pillow(image).save(file, quality=95, exif=exif.tobytes())
    return file.getvalue()


def test_a_heic_photo_is_read_upright_and_pillow_is_left_alone(heic):
    pixels = decode(heic)
    assert pixels.shape == (64, 32, 3)
    assert pixels[8, 16].tolist() == pytest.approx([200, 0, 0], abs=6)
    assert pixels[56, 16].tolist() == pytest.approx([0, 0, 200], abs=6)
    assert "HEIF" not in Image.OPEN


def test_packed_heic_photos_are_read_back(heic):
    for name in ("a", "b"):
        Path("d", name).mkdir(parents=True)
        Path("d", name, "photo.jpg").write_bytes(heic)  # as a phone's export may name it
    run(["pack", "d", "packed"])
    images, _ = next(iter(dtrain.Loader("packed", 2, train=False, workers=0, dtype=torch.uint8)))
    assert np.array_equal(images[0].permute(1, 2, 0).cpu(), decode(heic))


def test_a_heic_photo_names_the_package_that_it_lacks(heic, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(BadImage, match="pip install pillow-heif"):
        decode(heic)


@pytest.mark.parametrize(
    ("shape", "dtype", "problem"),
    [
        ((20000, 20000, 3), "|u1", "limit"),
        ((3, 20000, 20000), "|u1", "limit"),
        ((9000, 9000, 9000), "|u1", "too small"),
        ((4, 4), "|O", "an image is numbers"),
    ],
)
def test_a_npy_file_is_refused_from_its_header(shape, dtype, problem):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"shape": shape, "descr": dtype, "fortran_order": False})
    with pytest.raises(BadImage, match=problem):
        decode(file.getvalue() + bytes(1000))
