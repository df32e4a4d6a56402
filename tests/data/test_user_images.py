"""What users' datasets and transforms hand over: arrays, tensors, turned photos, and randomness of their own."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.images import encoded, picture, write_folder
from support.runs import train
from torch.utils.data import Subset, TensorDataset

import dtrain
from dtrain.errors import UserError

PIXELS = np.array(picture(0, 16, 24))


def first_image(data, **settings):
    """uint8 [H, W, C]."""
    images, _ = next(iter(dtrain.Loader(data, 2, train=False, workers=0, dtype=torch.uint8, **settings)))
    return images[0].permute(1, 2, 0).cpu().numpy()


def as_dataset(image):
    return [(image, 0), (image, 1)]


def as_npy_files(image):
    for name in ("a", "b"):
        Path("d", name).mkdir(parents=True)
        np.save(f"d/{name}/0.npy", image)
    return "d"


FORMS = {
    "array": as_dataset,
    "tensor": lambda image: as_dataset(torch.from_numpy(image)),
    "npy": as_npy_files,
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("channels", [1, 3, 4])
def test_colour_channels_may_be_on_either_side(form, axes, channels):
    pixels = np.dstack([PIXELS, PIXELS])[..., :channels]
    assert np.array_equal(first_image(FORMS[form](pixels.transpose(axes))), pixels)


@pytest.mark.parametrize("form", ["array", "npy"])
def test_a_shape_with_two_readings_is_refused_until_channels_settles_it(form, capsys):
    bands = np.random.default_rng(0).integers(0, 256, (13, 20, 24), np.uint8)
    data = FORMS[form](bands)
    with pytest.raises(UserError, match="--channels 13 or --channels 24"):
        first_image(data)
    assert np.array_equal(first_image(data, channels=24), bands)
    assert np.array_equal(first_image(data, channels=13), bands.transpose(1, 2, 0))
    assert "".join(capsys.readouterr()).count("are read as channels first") == 1


@pytest.mark.parametrize("shape", [(20, 24, 13), (9, 9, 103), (3, 20, 3)])
def test_the_convention_holds_where_it_fits(shape):
    bands = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert np.array_equal(first_image(as_dataset(bands)), bands)


@pytest.mark.parametrize("labels", [torch.tensor([1, 0, 2, 1]), torch.tensor([[0.5], [1.25], [2.0], [-1.0]])])
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: Subset(data, range(4))], ids=["plain", "subset"])
def test_a_tensor_dataset_gives_its_images_and_labels(labels, wrap):
    images = torch.randint(256, (4, 3, 8, 8), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    loader = dtrain.Loader(wrap(TensorDataset(images, labels)), 4, train=False, workers=0, dtype=torch.uint8)
    read_images, read_labels = next(iter(loader))
    assert torch.equal(read_images.cpu(), images)
    assert read_labels.tolist() == labels.flatten().tolist()


@pytest.fixture
def turned():
    """A file that holds `PIXELS` on their side, and says so."""
    exif = Image.Exif()
    exif[0x0112] = 6
    Path("turned.png").write_bytes(encoded(Image.fromarray(np.rot90(PIXELS)), exif=exif))
    return "turned.png"


def test_a_datasets_pillow_image_is_turned_upright(turned):
    dataset = as_dataset(Image.open(turned).convert("RGB"))
    assert np.array_equal(first_image(dataset), PIXELS)


def test_load_models_transform_takes_every_form_of_an_image_alike(turned):
    train(data=str(write_folder(Path("d"), 2, size=(16, 24))), batch_size=2, steps=1, workers=0, normalize=False)
    _, transform, _ = dtrain.load_model("run")
    expected = torch.from_numpy(PIXELS).permute(2, 0, 1) / 255
    photo = Image.open(turned)
    for image in (turned, photo, PIXELS, PIXELS.transpose(2, 0, 1), torch.from_numpy(PIXELS), expected):
        assert torch.equal(transform(image), expected)
    assert photo.size == (16, 24)


@pytest.fixture
def flips():
    """Two independent flips, so there are four outcomes."""
    albumentations = pytest.importorskip("albumentations")
    return albumentations.Compose([albumentations.HorizontalFlip(p=0.5), albumentations.VerticalFlip(p=0.5)])


class Augmented:
    def __init__(self, augment):
        self.augment = augment

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.augment(image=PIXELS)["image"], index % 2


def batch_of(data, **settings):
    loader = dtrain.Loader(data, 32, dtype=torch.uint8, augment="none", **settings)
    images, _ = next(iter(loader))
    loader.close()
    return images.permute(0, 2, 3, 1).cpu().numpy()


@pytest.mark.parametrize("place", ["transform", "function", "dataset"])
def test_albumentations_draws_depend_on_the_position_alone(flips, place, capsys):
    data = as_dataset(PIXELS) * 16
    transform = flips
    if place == "function":

        def transform(image):
            return flips(image=np.array(image))["image"]

    elif place == "dataset":
        data, transform = Subset(Augmented(flips), range(32)), None

    batch = batch_of(data, transform=transform, workers=0)
    outcomes = (PIXELS, PIXELS[::-1], PIXELS[:, ::-1], PIXELS[::-1, ::-1])
    assert {image.tobytes() for image in batch} == {outcome.tobytes() for outcome in outcomes}
    assert np.array_equal(batch_of(data, transform=transform, workers=2), batch)
    assert not np.array_equal(batch_of(data, transform=transform, workers=0, seed=1), batch)
    assert "warning" not in "".join(capsys.readouterr())


def test_an_albumentations_transform_may_come_from_a_file_and_end_in_a_tensor(flips):
    Path("mine.py").write_text("import albumentations as A\ninvert = A.Compose([A.InvertImg(p=1), A.ToTensorV2()])\n")
    assert np.array_equal(batch_of(as_dataset(PIXELS) * 16, transform="mine.py:invert", workers=0)[0], 255 - PIXELS)


@pytest.mark.parametrize("place", ["transform", "dataset"])
def test_a_run_is_found_again_whatever_state_albumentations_generators_are_in(flips, place, capsys):
    parts = {"data": Augmented(flips)}
    if place == "transform":
        parts = {"data": as_dataset(PIXELS) * 16, "transform": flips}
    train(parts, batch_size=8, steps=1, workers=0)
    train(parts, batch_size=8, steps=1, workers=0)
    assert "already finished" in "".join(capsys.readouterr())


def test_a_run_tells_albumentations_transforms_apart_by_their_settings(capsys):
    albumentations = pytest.importorskip("albumentations")

    def train_with(chance):
        transform = albumentations.Compose([albumentations.HorizontalFlip(p=chance)])
        train({"data": as_dataset(PIXELS) * 4, "transform": transform}, batch_size=8, steps=1, workers=0)

    train_with(0.3)
    train_with(0.3)
    assert "already finished" in "".join(capsys.readouterr())
    with pytest.raises(UserError, match="a different run"):
        train_with(0.6)


def test_a_transform_that_normalises_is_not_told_to_give_a_range():
    with pytest.raises(UserError, match="Leave out Normalize") as refusal:
        first_image(as_dataset(PIXELS), transform=lambda image: np.array(image) / 128 - 1)
    assert "--pixel-range" not in str(refusal.value)
