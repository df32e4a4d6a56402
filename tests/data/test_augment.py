import numpy as np
import pytest
import torch
from support.images import picture
from timm.data import auto_augment, create_transform
from torchvision.transforms import RandomResizedCrop

import dtrain
from dtrain import Config
from dtrain.data.sampling.sampler import LocalBatch
from dtrain.data.transforms import batch_crop, geometry, mixing, policies

MEAN = (0.4, 0.5, 0.6)


def local_batch(count):
    return LocalBatch(0, np.arange(count), np.arange(count))


@pytest.mark.parametrize("shape", [(300, 400), (40, 900)])
def test_crop_boxes_are_distributed_as_torchvisions(shape):
    torch.manual_seed(0)
    limits = (0.08, 1), (3 / 4, 4 / 3)
    theirs = [RandomResizedCrop.get_params(torch.empty(1, *shape), *limits) for _ in range(3000)]
    ours = [geometry.random_box(*shape, *limits, draws) for draws in np.random.default_rng(0).random((3000, 22))]
    np.testing.assert_allclose(*(np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)), atol=10)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_crop_modes_give_timms_pixels(mode, size):
    theirs = create_transform(
        (3, *size), crop_pct=0.9, crop_mode=mode, interpolation="bicubic", mean=MEAN, use_prefetcher=True
    )
    for image in (picture(0, 70, 121), picture(1, 95, 50)):
        ours = geometry.fit(np.array(image), size, 0.9, mode, "bicubic", np.rint(np.array(MEAN) * 255))
        assert np.array_equal(ours.transpose(2, 0, 1), theirs(image))


def test_timms_randaugment_has_its_operations_and_magnitudes():
    names = {n.removesuffix("Increasing").removesuffix("Rel"): n for n in auto_augment._RAND_INCREASING_TRANSFORMS}
    assert sorted(names) == sorted(policies.TIMM_OPS)
    for name, theirs in names.items():
        for level in (3, 6.3, 9) if auto_augment.LEVEL_TO_ARG[theirs] else ():
            (expected,) = auto_augment.LEVEL_TO_ARG[theirs](level, {})
            if name in ("Brightness", "Color", "Contrast", "Sharpness"):
                expected -= 1  # timm gives the factor, and dtrain its change
            assert policies.magnitude("timm-randaugment", name, level / 10, 1, (1, 1)) == pytest.approx(abs(expected))


@pytest.mark.parametrize("policy", ["randaugment", "timm-randaugment", "trivialaugment"])
@pytest.mark.parametrize("channels", [1, 3, 5, 6])
def test_policies_work_on_any_number_of_channels(policy, channels):
    data = [(np.random.default_rng(n).integers(0, 255, (12, 12, channels), np.uint8), 0) for n in range(60)]
    plain, changed = (
        next(iter(dtrain.Loader(data, 60, workers=0, mean=0.5, std=1, policy=p)))[0] for p in ("none", policy)
    )
    assert changed.shape == (60, channels, 12, 12)
    assert (plain != changed).flatten(1).any(1).float().mean() > 0.3


@pytest.mark.parametrize("settings", [{"cutout": 6}, {"random_erase": 1}, {"rotate": 45}, {"translate": 0.4}])
def test_what_is_uncovered_is_filled_with_the_mean(settings):
    data = [(np.full((16, 16, 3), 255, np.uint8), 0)] * 40
    images, _ = next(iter(dtrain.Loader(data, 40, augment="none", mean=MEAN, dtype=torch.uint8, **settings)))
    pixels = images.cpu().permute(0, 2, 3, 1).reshape(-1, 3)
    assert pixels[pixels[:, 0] < 250].mode(0).values.tolist() == [102, 128, 153]
    assert (images.amax((1, 2, 3)) == 255).all()


@pytest.mark.parametrize("alpha", [0.1, 1, 8])
def test_mixup_draws_from_a_beta_distribution_by_pairs(alpha):
    weight = mixing.draw_mix(Config(mixup=alpha), 0, local_batch(40001), (8, 8)).weight
    assert torch.equal(weight[:-1:2], weight[1::2])
    assert weight[-1] == 1
    assert (weight.mean(), weight.var()) == pytest.approx((0.5, 1 / (8 * alpha + 4)), rel=0.04)


def test_mixed_pixels_are_in_the_proportion_of_their_labels():
    mix = mixing.draw_mix(Config(mixup=0.8, cutmix=1, mix_prob=0.8), 0, local_batch(400), (16, 20))
    mixed = mixing.mix_images((torch.arange(400.0) % 2).view(-1, 1, 1, 1).expand(-1, 3, 16, 20), mix)
    torch.testing.assert_close(mixed.mean((1, 2, 3))[1::2], mix.weight[1::2])
    cut = mix.boxes.any(1) & (mix.weight < 1)
    assert 0.3 < cut.float().mean() < 0.5
    assert set(mixed[cut].unique().tolist()) == {0, 1}


def test_mixing_into_given_memory_gives_the_same_pixels():
    images = torch.rand(5, 3, 6, 7, generator=torch.Generator().manual_seed(0))
    mix = mixing.draw_mix(Config(mixup=1), 0, local_batch(5), (6, 7))
    out = torch.empty(5, 6, 7, 3)
    mixing.mix_images(images, mix, out)
    weight = mix.weight.view(-1, 1, 1, 1)
    torch.testing.assert_close(out.permute(0, 3, 1, 2), weight * images + (1 - weight) * images[[1, 0, 3, 2, 4]])


@pytest.mark.parametrize("padding", [0, 2])
def test_a_batch_is_cropped_and_flipped_alike_by_numpy_and_by_torch(padding):
    rng = np.random.default_rng(0)
    pixels = rng.integers(1, 255, (9, 5, 6, 3), np.uint8)
    indices, flipped = np.array([7, 0, 7, 3]), np.array([1, 2])
    offsets = rng.integers(0, 2 * padding + 1, (2, 4))
    padded = np.pad(pixels[indices], ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    expected = np.stack([padded[row, top : top + 5, left : left + 6] for row, (top, left) in enumerate(offsets.T)])
    expected[flipped] = expected[flipped, :, ::-1]
    choices = {"indices": indices, "padding": padding, "offsets": offsets, "flipped": flipped}
    assert np.array_equal(batch_crop.crop_and_flip_array(pixels, **choices), expected)
    assert np.array_equal(batch_crop.crop_and_flip_tensor(torch.from_numpy(pixels), **choices), expected)
