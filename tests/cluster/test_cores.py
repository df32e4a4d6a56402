"""`submit` warns of a job whose cores cannot feed its GPUs."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torchvision
from support.slurm import submit

from dtrain.cluster import cores

WARNING = "may mostly wait for data"


@pytest.fixture
def warnings_of(photos, monkeypatch, capsys):
    """Submits a tiny model, whose steps of 24 images take the shortest time, 15 ms. An image takes 4 ms to load."""
    monkeypatch.setattr(cores, "time", SimpleNamespace(thread_time=itertools.count(step=2**-8).__next__))

    def dry_run(*words, **settings):
        submit("--dry-run", *words, **{"data": photos, "image_size": 32, "device": "auto"} | settings)
        return capsys.readouterr().err

    return dry_run


def test_far_too_few_cores_are_warned_of_with_the_number_to_ask_for(warnings_of):
    message = warnings_of("--gpus-per-node", 1, "--cpus-per-task", 3)
    assert "loads about 512 a second" in message
    assert "Ask for about --cpus-per-task 8" in message  # 1,600 images a second, and a core for the kernels


def test_too_few_workers_are_warned_of_however_many_cores_there_are(warnings_of):
    message = warnings_of("--gpus-per-node", 1, "--cpus-per-task", 16, workers=2)
    assert "loads about 512 a second" in message
    assert "Ask for about --cpus-per-task 8 --workers 7," in message


def test_more_cores_than_a_rank_uses_unasked_come_with_their_workers(warnings_of, monkeypatch):
    monkeypatch.setattr(cores, "gpu_speed", lambda *arguments: 24 * 256)
    assert "Ask for about --cpus-per-task 25 --workers 24," in warnings_of("--gpus-per-node", 1)


def test_gpus_that_are_asked_for_in_the_clusters_own_way_count_too(warnings_of):
    assert "loads about 256 a second" in warnings_of("--sbatch", "gres=gpu:1")


def test_half_of_the_cores_are_not_far_too_few(warnings_of):
    assert WARNING not in warnings_of("--gpus-per-node", 1, "--cpus-per-task", 5)


def test_a_job_without_gpus_is_not_warned(warnings_of):
    assert WARNING not in warnings_of("--cpus-per-task", 1)


def test_images_that_need_no_workers_need_no_cores(warnings_of):
    assert WARNING not in warnings_of("--gpus-per-node", 1, "--cpus-per-task", 1, data=None, augment="padded-crop")


def test_a_gpus_speed_follows_the_models_arithmetic():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
        speeds = [cores.gpu_speed(model, (3, side, side), local_batch_size=256) for side in (224, 448)]
    assert speeds == pytest.approx([2500, 625], rel=0.01)
