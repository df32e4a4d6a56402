"""16-bit, 32-bit and float images: `--pixel-range`, and what is said without it."""

import csv
import io
import json
import re
import struct
import zlib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from PIL import Image
from support.images import encoded, write_folder
from support.runs import summary, train

import dtrain
from dtrain.cli.main import run
from dtrain.data.image_defaults import decide_image_settings
from dtrain.data.index.formats import open_source
from dtrain.data.transforms.decode import decode
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError

# Every byte once in each channel. Stored as 1000 + 4 * byte, the range below gives exactly these back.
GREY = np.arange(256).reshape(16, 16)
COLOUR = np.dstack([GREY, GREY.T, 255 - GREY])
RANGE = (1000, 2020)


def deep(levels, dtype):
    return (1000 + 4 * levels).astype(dtype)


def npy(values):
    file = io.BytesIO()
    np.save(file, values)
    return file.getvalue()


def png16(values):
    """A 16-bit PNG of [H, W, C], which Pillow cannot write in colour."""
    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    data = b"\x89PNG\r\n\x1a\n"
    for kind, content in ((b"IHDR", header), (b"IDAT", zlib.compress(rows)), (b"IEND", b"")):
        data += len(content).to_bytes(4) + kind + content + zlib.crc32(kind + content).to_bytes(4)
    return data


def tiff(values, order="<", deflate=False, planar=1):
    """A TIFF of unsigned [H, W, C], in one strip."""
    height, width, channels = values.shape
    strip = values.astype(values.dtype.newbyteorder(order)).tobytes()
    if deflate:
        strip = zlib.compress(strip)
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2 if channels > 1 else 1}
    tags |= {273: 8, 277: channels, 278: height, 279: len(strip), 284: planar}
    entries = b"".join(struct.pack(order + "HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + len(strip))
    return header + strip + struct.pack(order + "H", len(tags)) + entries + bytes(4)


OPAQUE = np.full((16, 16), 65535)
FILES = {
    "grey.png": (encoded(Image.fromarray(deep(GREY, "u2"))), GREY),
    "grey-alpha.png": (png16(np.dstack([deep(GREY, "u2"), OPAQUE])), GREY),
    "colour.png": (png16(deep(COLOUR, "u2")), COLOUR),
    "colour-alpha.png": (png16(np.dstack([deep(COLOUR, "u2"), OPAQUE])), COLOUR),
    "big-endian.tif": (tiff(deep(GREY, "u2")[..., None], ">"), GREY),
    "int32.tif": (encoded(Image.fromarray(deep(GREY, "i4")), "TIFF"), GREY),
    "float.tif": (encoded(Image.fromarray(deep(GREY, "f4")), "TIFF"), GREY),
    "colour.tif": (tiff(deep(COLOUR, "u2")), COLOUR),
    "colour-big-endian.tif": (tiff(deep(COLOUR, "u2"), ">"), COLOUR),
    "colour-deflated.tif": (tiff(deep(COLOUR, "u2"), ">", deflate=True), COLOUR),
    "12-bit.pgm": (b"P5 16 16 4095\n" + deep(GREY, ">u2").tobytes(), GREY),
    "16-bit.pgm": (b"P5 16 16 65535\n" + deep(GREY, ">u2").tobytes(), GREY),
    "colour.ppm": (b"P6 16 16 65535\n" + deep(COLOUR, ">u2").tobytes(), COLOUR),
    "int16.npy": (npy(deep(COLOUR, "i2")), COLOUR),
    "column-major.npy": (npy(np.asfortranarray(deep(COLOUR, "f8"))), COLOUR),
    "8-bit.png": (encoded(Image.fromarray(COLOUR.astype("u1"))), COLOUR),
}


def as_rgb(levels):
    return np.broadcast_to(np.atleast_3d(levels), (16, 16, 3))


def load(data, **settings):
    """The first batch's images, uint8 [N, H, W, C], and their keys."""
    loader = dtrain.Loader(data, 64, train=False, workers=0, dtype=torch.uint8, **settings)
    images, _ = next(iter(loader))
    return images.permute(0, 2, 3, 1).cpu().numpy(), loader.keys


def write_scans(highest, dtype="u2", ending="png", lowest=0):
    """Write scans/CLASS/N.png, each with values that run from `lowest` to `highest`."""
    for label, name in enumerate(("a", "b")):
        Path("scans", name).mkdir(parents=True)
        for number in range(4):
            values = np.random.default_rng([label, number]).permutation(np.linspace(lowest, highest, 256))
            Image.fromarray(values.reshape(16, 16).astype(dtype)).save(f"scans/{name}/{number}.{ending}")


def train_on_scans(**settings):
    return train(**{"data": "scans", "batch_size": 4, "steps": 1, "workers": 0} | settings)


@pytest.mark.parametrize("way", ["none", "encoded", "decoded", "pack"])
def test_the_range_gives_the_same_bytes_from_every_kind_of_file(way):
    for name, (data, _) in FILES.items():
        Path("d", name).mkdir(parents=True)
        Path("d", name, name).write_bytes(data)
    if way == "pack":
        run(["pack", "d", "packed", "--pixel-range", "1000", "2020"])
        loader = dtrain.Loader("packed", 64, train=False, workers=0, dtype=torch.uint8)
    else:
        loader = dtrain.Loader("d", 64, train=False, workers=0, dtype=torch.uint8, cache=way, pixel_range=RANGE)
    images, labels = next(iter(loader))
    assert len(images) == len(FILES)
    for image, label in zip(images.permute(0, 2, 3, 1).cpu(), labels, strict=True):
        name = loader.classes[label]
        assert np.array_equal(image, as_rgb(FILES[name][1])), name


@pytest.mark.parametrize(
    "image",
    [
        deep(GREY, "u2"),
        deep(GREY, "i8"),
        torch.from_numpy(deep(GREY, "f4"))[None],
        Image.fromarray(deep(GREY, "u2")),
        Image.fromarray(deep(GREY, "f4")),
    ],
    ids=["uint16", "int64", "tensor", "pillow-16", "pillow-float"],
)
def test_the_range_applies_to_a_users_images(image):
    images, _ = load([(image, 0), (image, 1)], pixel_range=RANGE)
    assert np.array_equal(images[0, ..., 0], GREY)


def test_an_export_keeps_the_range_when_it_is_read_back():
    write_scans(4095)
    train_on_scans(pixel_range=(0, 4095), model="resnet9", model_args=["width=2"])
    run(["export", "run", "--out", "model.safetensors"])
    run(["predict", "run", "--data", "scans", "--out", "run.csv", "--precision", "fp32"])
    run(
        [
            "predict",
            "--pretrained",
            "model.safetensors",
            "--data",
            "scans",
            "--out",
            "export.csv",
            "--precision",
            "fp32",
        ]
    )
    assert Path("export.csv").read_text() == Path("run.csv").read_text()


def test_packing_warns_when_it_would_encode_deep_images_as_black(logged):
    Path("d/ant").mkdir(parents=True)
    Image.fromarray(np.arange(256, dtype="u2").reshape(16, 16)).save("d/ant/0.png")
    run(["pack", "d", "packed", "--quality", "90", "--workers", "1"])
    assert "--pixel-range 0 255" in logged()


def test_values_beyond_the_range_are_clipped_and_nan_is_black():
    values = np.array([[-np.inf, -2000, -1000, -200, 1000, 5000, np.inf, np.nan]])
    assert decode(npy(values), 1, (-1000, 1000)).ravel().tolist() == [0, 0, 0, 102, 255, 255, 255, 0]


def test_unsigned_32_bit_values_keep_their_top_bit():
    values = np.array([[[0], [2**32 - 1]]], "u4")
    assert decode(tiff(values), 1, (0, 2**32 - 1)).ravel().tolist() == [0, 255]


def test_a_file_whose_low_bits_are_out_of_reach_is_refused():
    with pytest.raises(BadImage, match="--pixel-range cannot apply"):
        decode(tiff(deep(COLOUR, "u2"), planar=2), 3, RANGE)


def test_a_cache_is_not_shared_between_ranges():
    write_scans(1000)
    assert load("scans", cache="decoded", cache_in="disk", pixel_range=(0, 1000))[0].max() == 255
    assert load("scans", cache="decoded", cache_in="disk", pixel_range=(0, 5000))[0].max() == 51


def decided(data="scans", **settings):
    config = dtrain.Config(**settings)
    return decide_image_settings(config, open_source(data, "--data", config, World())["all"], {}, World())


def test_a_loader_asks_for_the_range():
    write_scans(4095)
    with pytest.raises(UserError, match=r"from 0 to 4095.* --pixel-range 0 4095"):
        load("scans")


@pytest.mark.parametrize(("highest_in_training", "dtype"), [(255, "u1"), (65535, "u2")])
def test_dim_16_bit_images_are_predicted_only_by_a_run_that_knows_their_scale(highest_in_training, dtype):
    write_scans(highest_in_training, dtype)
    train_on_scans()
    Image.fromarray(deep(GREY, "u2")).save("dim.png")
    with pytest.raises(UserError, match="--pixel-range 0 2047") if dtype == "u1" else nullcontext():
        assert run(["predict", "run", "--data", "dim.png"]) == 0


def test_images_that_fill_their_16_bits_need_no_warning(capsys):
    write_scans(65535)
    load("scans")
    assert "warning" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("lowest", "highest", "dtype", "ending", "expected"),
    [
        (0, 200, "u2", "png", (0, 255)),
        (100, 4000, "u2", "png", (0, 4095)),
        (0, 60000, "u2", "png", None),
        (30000, 30300, "u2", "png", (30000, 30300)),
        (-1000, 400, "i4", "tif", (-1000, 400)),
        (-0.002, 3.5, "f4", "tif", (-0.002, 3.5)),
        (0, 0.9, "f4", "tif", None),
        (0, 0.01, "f4", "tif", (0, 0.01)),
    ],
)
def test_a_new_run_takes_the_range_that_its_images_span(lowest, highest, dtype, ending, expected):
    write_scans(highest, dtype, ending, lowest)
    assert decided()["pixel_range"] == expected


def test_a_run_trains_with_that_range_and_stores_it():
    write_scans(4095)
    train_on_scans(augment="none")
    assert dtrain.Config(recipe="run/config.toml").pixel_range == (0, 4095)
    run(["replay", "run", "--step", "1"])
    assert torch.load("run/replay/1/batch.pt")["images"].max() == 255


def write_many(odd_one):
    """100 images of 8 x 8 with values to 1000, but for one that no glance at a few would meet."""
    Path("scans/a").mkdir(parents=True)
    for number in range(100):
        values = np.linspace(0, 1000, 64).reshape(8, 8) if number != 1 else odd_one
        Image.fromarray(values.astype("u2")).save(f"scans/a/{number:03}.png")


def test_every_image_counts_for_the_range_and_the_size():
    write_many(np.full((8, 9), 2000))
    assert (decided()["pixel_range"], decided()["image_size"]) == ((0, 2047), 224)


@pytest.mark.parametrize("far", [32767, 65535])
def test_a_few_far_values_have_two_readings(far):
    write_many(np.full((8, 8), far))
    with pytest.raises(UserError, match=f"--pixel-range 0 1023 to clip the others, or --pixel-range 0 {far} to keep"):
        decided()


def test_a_parents_range_that_would_turn_the_images_black_is_refused():
    write_scans(160)
    source = open_source("scans", "--data", dtrain.Config(), World())["all"]
    with pytest.raises(UserError, match="--pixel-range 30000 30119 leaves next to nothing"):
        decide_image_settings(dtrain.Config(), source, {"pixel_range": (30000, 30119)}, World())


def test_a_users_dataset_is_not_judged_by_a_few_of_its_images():
    with pytest.raises(UserError, match="such as --pixel-range 0 2047"):
        train({"data": [(deep(GREY, "u2"), number % 2) for number in range(8)]}, batch_size=4)


def test_a_range_that_does_nothing_is_pointed_out_and_one_that_leaves_nothing_is_refused(logged):
    write_folder(Path("d"), 2, size=(16, 16))
    decided("d", pixel_range=(0, 100))
    assert "--pixel-range leaves 8-bit images as they are" in logged()
    write_scans(200)
    with pytest.raises(UserError, match="leaves next to nothing"):
        decided(pixel_range=(1000, 2000))


def test_a_range_must_rise():
    with pytest.raises(UserError, match="--pixel-range"):
        dtrain.Config(pixel_range=(5, 5))


def test_a_runs_range_reaches_everything_that_uses_the_run(capsys):
    write_scans(200)
    train_on_scans(val_fraction=0.25, pixel_range=(0, 200), augment="none", normalize=False)
    model, transform, _ = dtrain.load_model("run")
    image = transform("scans/a/0.png")
    assert image.max() == 1
    assert torch.equal(transform(Image.open("scans/a/0.png")), image)

    run(["replay", "run", "--step", "1"])
    assert torch.load("run/replay/1/batch.pt")["images"].max() == 255

    capsys.readouterr()
    run(["eval", "run", "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(summary()["val"]["loss"])

    run(["predict", "run", "--data", "scans/a/0.png", "--topk", "1", "--out", "p.csv"])
    _, row = csv.reader(Path("p.csv").read_text().splitlines())
    assert float(row[-1]) == pytest.approx(model(image[None]).softmax(1).max().item(), abs=1e-4)

    run(["export", "run"])
    with safetensors.safe_open("run/export/model.safetensors", "pt") as file:
        assert json.loads(file.metadata()["dtrain"])["pixel_range"] == [0, 200]

    train_on_scans(pretrained="run", out="tuned")
    assert dtrain.Config(recipe="tuned/config.toml").pixel_range == (0, 200)


def test_the_doctor_reads_deep_images_as_a_run_would(capsys):
    write_scans(200)
    assert run(["doctor", "--data", "scans", "--only", "data"]) == 0
    Image.fromarray(np.full((16, 16), 7, "u2")).save("scans/a/0.png")
    run(["doctor", "--data", "scans", "--only", "data"])
    assert re.search(r"Constant images.*: 1\n.*a/0.png", capsys.readouterr().out)
