"""Decoding only the part of a JPEG under a crop, and making JPEGs seekable."""

import io
import subprocess
from contextlib import suppress

import numpy as np
import pytest
import simplejpeg
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support.images import encoded, picture
from support.jpeg_crops import resized_crop

from dtrain.data.transforms import geometry, jpeg, jpeg_regions, seekable
from dtrain.data.transforms.resampling import Box
from dtrain.errors import BadImage

SAMPLINGS = ["444", "422", "420", "440", "411", "Gray"]


@pytest.fixture
def jpegtran(need):
    need(seekable.has_jpegtran(), "needs jpegtran")
    return lambda data, *flags: subprocess.run(["jpegtran", *flags], input=data, capture_output=True, check=True).stdout


@pytest.fixture
def decoded_sizes(monkeypatch):
    """The height and width of all that libjpeg-turbo has decoded."""
    sizes, decode = [], simplejpeg.decode_jpeg

    def noting(data, *args, **kwargs):
        sizes.append(simplejpeg.decode_jpeg_header(data, strict=False)[:2])
        return decode(data, *args, **kwargs)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", noting)
    return sizes


def photo(height, width, orientation=1, grey=False, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = picture(0, height, width, 2)
    return encoded(image.convert("L") if grey else image, "JPEG", exif=exif, **options)


def with_index(data):
    return jpeg_regions.with_index(data, jpeg.parse(data).layout)


def upright_by_pillow(data):
    return np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB"))


def draw_box(data, height, width):
    top, left = data.draw(st.integers(0, height - 1)), data.draw(st.integers(0, width - 1))
    return Box(top, left, data.draw(st.integers(1, height - top)), data.draw(st.integers(1, width - left)))


def draw_interval(data, mcus_in_row):
    """A divisor of a row, as dtrain writes; or whole rows or any other number, as cameras do."""
    divisors = [number for number in range(1, mcus_in_row + 1) if mcus_in_row % number == 0]
    return data.draw(st.sampled_from(divisors) | st.sampled_from([2 * mcus_in_row, 3, 4, 10]))


@pytest.fixture
def always_cutting(monkeypatch):
    """Small images keep the tests quick, but would not be worth a cut."""
    monkeypatch.setattr(jpeg, "_PIXELS_WORTH_A_CUT", -(10**9))


@settings(max_examples=100)
@given(st.integers(1, 120), st.integers(1, 200), st.integers(0, 3), st.booleans(), st.integers(1, 8), st.data())
def test_a_crop_has_the_pixels_of_pillows_whole_decode(
    always_cutting, height, width, subsampling, optimize, orientation, data
):
    grey = subsampling == 3
    interval = draw_interval(data, (width - 1) // (16 if subsampling in (1, 2) else 8) + 1)
    options = {"subsampling": subsampling % 3, "optimize": optimize, "restart_marker_blocks": interval}
    file = photo(height, width, orientation, grey, **options)
    expected = upright_by_pillow(file)
    for variant in (file, with_index(file), file + file):
        opened = jpeg.parse(variant)
        box = draw_box(data, *expected.shape[:2])
        crop = resized_crop(opened, box, box[2:], "bilinear")
        assert np.array_equal(crop, box.of(expected))


@settings(max_examples=50)
@given(st.integers(1, 150), st.integers(17, 300), st.sampled_from(SAMPLINGS), st.data())
def test_every_sampling_at_every_scale_gives_a_whole_decodes_pixels(
    jpegtran, always_cutting, height, width, sampling, data
):
    plain = simplejpeg.encode_jpeg(np.array(picture(1, height, width, 2)), 90, colorsubsampling=sampling)
    marked = jpegtran(plain, "-restart", f"{draw_interval(data, jpeg.parse(plain).layout.mcus_in_row)}B")
    for reduction in (1, 2, 4, 8):
        whole = jpeg.parse(plain).decode(reduction=reduction)
        for file in (plain, marked, with_index(marked)):
            box = draw_box(data, *whole.shape[:2])
            assert np.array_equal(jpeg.parse(file).cut(box, reduction).decode(), box.of(whole))


@pytest.mark.parametrize(
    ("markers", "size"),
    [
        ({}, (240, 480)),
        ({"restart_marker_blocks": 2}, (48, 64)),
        ({"restart_marker_rows": 1}, (48, 480)),
        ({"restart_marker_blocks": 20}, (64, 480)),  # three intervals fill two rows
        ({"restart_marker_blocks": 2, "progressive": True}, (400, 480)),
    ],
)
def test_only_the_tiles_under_a_box_are_decoded(decoded_sizes, markers, size):
    jpeg.parse(photo(400, 480, **markers)).cut(Box(200, 200, 30, 30)).decode()
    assert decoded_sizes == [size]


def test_an_index_spares_the_search_and_one_that_is_stale_is_ignored(jpegtran, monkeypatch, decoded_sizes):
    file, box = seekable.rewrite(photo(320, 320)), Box(100, 100, 50, 50)
    stale = jpegtran(file, "-copy", "all", "-flip", "horizontal", "-restart", "2B")
    assert jpeg.parse(stale).layout.index_span
    assert np.array_equal(jpeg.parse(stale).cut(box).decode(), box.of(upright_by_pillow(stale)))
    assert decoded_sizes[-1] == (64, 64)
    monkeypatch.delattr(jpeg_regions, "_searched_lengths")
    assert np.array_equal(jpeg.parse(file).cut(box).decode(), box.of(upright_by_pillow(file)))


@pytest.mark.parametrize("indexed", [False, True])
def test_a_lost_interval_is_noticed_even_outside_the_crop(indexed):
    file = photo(320, 320, restart_marker_blocks=2)
    file = with_index(file) if indexed else file
    opened = jpeg.parse(file[:-3000] + file[-2000:])
    with pytest.raises(BadImage, match="lost some"):
        opened.cut(Box(100, 0, 50, 50)).decode()


def test_damage_within_an_interval_is_noticed_under_the_crop():
    file = photo(320, 320, restart_marker_blocks=2)
    marker = file.index(b"\xff\xd0", len(file) // 2)
    damaged = file[: marker - 100] + file[marker:]
    with pytest.raises(BadImage, match="lost some"):
        jpeg.parse(damaged).cut(Box(120, 0, 100, 320)).decode()


@pytest.mark.parametrize("interval", [0, 2])
def test_a_fatal_error_after_a_warning_does_not_give_the_last_images_pixels(interval):
    file = photo(320, 320, restart_marker_blocks=interval)
    scan = file.index(b"\xff\xda")
    # The scan's header names Huffman tables that the file lacks, and ends in zeros, which libjpeg warns of first.
    damaged = file[: scan + 6] + b"\xaa" + file[scan + 7 : scan + 11] + bytes(3) + file[scan + 14 :]
    with pytest.raises(BadImage):
        jpeg.parse(damaged).cut(Box(100, 100, 50, 50)).decode()


def test_damage_that_looks_like_a_frame_header_gives_pixels_or_a_bad_image():
    file = photo(320, 320, restart_marker_blocks=2)
    with suppress(BadImage):
        crop = jpeg.parse(file[:-900] + b"\xff\xc2\x00\x03" + file[-900:]).cut(Box(100, 100, 50, 50)).decode()
        assert crop.shape == (50, 50, 3)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest"])
def test_a_large_photo_gives_the_same_crops_with_any_markers(jpegtran, interpolation):
    plain = photo(901, 1203, orientation=6)
    files = [seekable.rewrite(plain), jpegtran(plain, "-copy", "all", "-restart", "1")]
    for draws in np.random.default_rng(0).random((6, geometry.CROP_DRAWS)):
        box = geometry.random_box(1203, 901, (0.02, 0.7), (3 / 4, 4 / 3), draws)
        expected = resized_crop(jpeg.parse(plain), box, (48, 48), interpolation)
        for file in files:
            assert np.array_equal(resized_crop(jpeg.parse(file), box, (48, 48), interpolation), expected)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"grey": True}, {"restart_marker_rows": 1}])
def test_rewriting_keeps_the_pixels_and_the_metadata(jpegtran, options):
    file = photo(230, 375, orientation=6, icc_profile=b"a profile", **options)
    rewritten = seekable.rewrite(file)
    assert jpeg.parse(rewritten).layout.tile[1] <= 48
    assert np.array_equal(upright_by_pillow(rewritten), upright_by_pillow(file))
    assert Image.open(io.BytesIO(rewritten)).info["icc_profile"] == b"a profile"
    assert seekable.rewrite(rewritten) is rewritten


def test_rewriting_leaves_alone_what_it_does_not_suit(jpegtran):
    whole, progressive = photo(240, 240), photo(240, 240, progressive=True)
    third_scan = progressive.split(b"\xff\xda", 3)[-1]
    for file in (
        whole[:5000] + whole[9000:],
        whole[:-500],
        progressive[: -len(third_scan) - 2] + b"\xff\xd9",
        photo(64, 64),
        encoded(picture(0, 240, 240)),
        encoded(picture(0, 240, 240).convert("CMYK"), "JPEG"),
    ):
        assert seekable.rewrite(file) is file
