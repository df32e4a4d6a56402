"""The parts of the CIFAR recipes: the whitened model, Muon on normalised filters, and the alternating flip."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support.images import write_folder
from support.runs import assert_same_batches, global_batches, run, saved, tiny_flags, train
from torch import nn

import dtrain
from dtrain.models.airbench import AirbenchNet
from dtrain.optim.optimizers import build_optimizer

SMALL = {"model": "airbench", "model_args": "widths=[8,8]", "optimizer": "normalized-muon", "lr": 0.1}
SMALL |= {"batch_size": 6, "epochs": 1, "mean": 0.4, "std": 0.2}


@pytest.fixture
def photos(tmp_path):
    write_folder(tmp_path / "photos" / "train", per_class=4, size=(16, 16))
    write_folder(tmp_path / "photos" / "val", per_class=2, size=(16, 16), seed=1)
    return tmp_path / "photos"


def first_layer(folder="run"):
    return saved(folder)["model"]["whitening.weight"]


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_whitened_patches_are_uncorrelated_and_come_in_both_signs(channels):
    images = np.random.default_rng(0).normal(size=(8, 9, 7, channels)).cumsum(1).cumsum(2).cumsum(3)
    model = AirbenchNet(2, channels)
    model.whiten(images)
    positive, negative = model.whitening(torch.from_numpy(images).permute(0, 3, 1, 2).float()).chunk(2, dim=1)
    outputs = positive[:, : 4 * channels].transpose(0, 1).flatten(1)
    torch.testing.assert_close(outputs @ outputs.T / outputs.shape[1], torch.eye(4 * channels), rtol=0, atol=0.02)
    torch.testing.assert_close(negative, -positive)


def test_a_new_convolution_passes_its_input_on():
    conv, x = AirbenchNet(2, widths=[32]).blocks[0][0], torch.randn(1, 24, 5, 5)
    torch.testing.assert_close(conv(x)[:, :24], x)
    assert conv(x)[:, 24:].std() > 0.1


def test_a_run_whitens_its_readable_training_images_and_leaves_that_layer_alone(photos):
    broken, *files = sorted(photos.glob("train/*/*"))
    broken.write_bytes(b"not an image")
    train(**SMALL, data=photos, max_bad_samples=1)

    images = torch.from_numpy(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2)
    patches = F.unfold((images.double() / 255 - 0.4) / 0.2, 2).transpose(1, 2).flatten(0, 1)
    moments = patches.T @ patches / len(patches) + 5e-4 * torch.eye(12)
    filters = first_layer()[:12].flatten(1).double()
    torch.testing.assert_close(filters @ moments @ filters.T, torch.eye(12).double(), rtol=0, atol=1e-3)


@pytest.mark.processes
def test_the_whitening_is_the_same_on_any_number_of_ranks():
    settings = SMALL | {"data": "shapes", "max_samples": 1200, "steps": 1, "eval_image_size": 8}
    train(**settings, out="one", cache="none")
    run(2, *tiny_flags(**settings, out="two"))
    assert torch.equal(first_layer("one"), first_layer("two"))


def test_a_trained_model_evaluates_exports_and_keeps_its_whitening_as_a_parent(photos, tmp_path):
    result = train(**SMALL, data=photos, eval_flip=True)
    assert dtrain.evaluate("run", device="cpu", precision="fp32")["loss"] == pytest.approx(result.val["loss"])

    dtrain.export("run", out="model.safetensors")
    others = write_folder(tmp_path / "others", per_class=6, classes=("x", "y"), size=(16, 16), seed=2)
    train(data=others, model=None, pretrained="model.safetensors", batch_size=4, epochs=1, out="child")
    assert torch.equal(first_layer("child"), first_layer())


def test_normalized_muon_is_torchs_on_rescaled_filters_and_adamw_on_the_rest():
    torch.manual_seed(0)
    conv, norm, head = model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.Linear(8, 5))
    model.to(memory_format=torch.channels_last)
    config = dtrain.Config(optimizer="normalized-muon", momentum=0.6, betas=(0.7, 0.9), weight_decay=0.3)
    ours = build_optimizer(model, config, 0.1, {"2.weight", "2.bias"}, None)

    parameters = [conv.weight, head.weight, head.bias, norm.bias]
    filters, head_weight, *biases = theirs = [nn.Parameter(parameter.detach().clone()) for parameter in parameters]
    filters.data = filters.data.flatten(1)
    head_weight.data *= 8  # a head whose logits are divided by its 8 inputs
    muon = torch.optim.Muon([filters], 0.1, weight_decay=0, momentum=0.6)
    adamw = torch.optim.AdamW([head_weight, *biases], 0.1, (0.7, 0.9), weight_decay=0.3)
    for _ in range(4):
        for parameter, their_parameter in zip(parameters, theirs, strict=True):
            their_parameter.grad = torch.randn_like(their_parameter)
            parameter.grad = their_parameter.grad.clone().reshape_as(parameter)
        filters.data /= filters.data.square().sum(dim=1).mean().sqrt()
        for optimizer in (ours, muon, adamw):
            optimizer.step()
    torch.testing.assert_close(parameters[1:], [head_weight / 8, *biases])
    torch.testing.assert_close(conv.weight.flatten(1), filters, rtol=0, atol=0.004)  # torch's iterations are in bf16


FLIPPED = {"batch_size": 16, "augment": "none", "flip": True, "alternate_flip": True, "workers": 0}


def mirrored_in(epoch, **settings):
    """For each of 64 images, which its label numbers, whether that epoch mirrors it."""
    images = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), np.uint8)
    data = list(zip(images, range(64), strict=True))
    mirrored = {}
    for batch, labels in global_batches(data, epoch=epoch, **FLIPPED | settings):
        for image, label in zip(batch.permute(0, 2, 3, 1).numpy(), labels.tolist(), strict=True):
            mirrored[label] = np.array_equal(image, images[label, :, ::-1])
    return np.array([mirrored[label] for label in range(64)])


def test_the_flip_alternates_for_each_sample_wherever_it_stands():
    first = mirrored_in(0)
    assert 20 < first.sum() < 44
    assert (mirrored_in(1) == ~first).all()
    assert (mirrored_in(2, world_size=3, batch_size=32) == first).all()
    assert (mirrored_in(0, seed=1) != first).any()
    assert not mirrored_in(1, flip=False).any()


def test_the_alternating_flip_is_the_same_under_any_cache_ranks_or_workers(photos):
    settings = FLIPPED | {"batch_size": 4, "cache": "none"}
    expected = global_batches(photos, epoch=1, **settings)
    assert_same_batches(global_batches(photos, 2, epoch=1, **settings | {"workers": 2}), expected)

    loader = dtrain.Loader(photos, dtype=torch.uint8, device="cpu", **settings | {"cache": "decoded"})
    list(loader)  # this fills the cache, and from then on whole batches are cut from one array
    loader.set_epoch(1)
    assert_same_batches([list(batch) for batch in loader], expected)
    loader.close()


def test_normalized_muon_has_a_default_rate_at_which_it_learns():
    settings = SMALL | {"max_samples": 480}
    default, adams = (train(**settings | {"lr": lr, "out": f"lr-{lr}"}).val["loss"] for lr in (None, 0.001))
    assert default < adams - 0.1
