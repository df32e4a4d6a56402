"""`submit` asks for the cores that feed its GPUs, and warns if it cannot. SLURM's nodes are made up."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from support.slurm import submit

from dtrain.cluster import cores, scheduler
from dtrain.cluster import submit as submitting
from dtrain.errors import UserError
from dtrain.runtime import resources

WARNING = "may mostly wait for data"


@pytest.fixture
def nodes(monkeypatch):
    """The list of what sinfo says of each node: its cores and its GPUs."""
    listed = []
    monkeypatch.setattr(scheduler, "is_configured", lambda: True)
    monkeypatch.setattr(
        scheduler,
        "_ask",
        lambda *words: "".join(f"n{n}|idle|{cpus}|500000|{gres}|(null)\n" for n, (cpus, gres) in enumerate(listed)),
    )
    return listed


@pytest.fixture
def warnings_of(photos, nodes, monkeypatch, capsys):
    """Submits a tiny model, whose steps of 24 images take the shortest time, 15 ms. An image takes 4 ms to load."""
    monkeypatch.setattr(cores, "time", SimpleNamespace(thread_time=itertools.count(step=2**-8).__next__))

    def dry_run(*words, **settings):
        submit("--dry-run", *words, **{"data": photos, "image_size": 32, "device": "auto"} | settings)
        return "".join(capsys.readouterr())

    return dry_run


@pytest.mark.parametrize(
    ("listed", "batch_size", "expected"),
    [
        ([(128, "gpu:4")], 48, 14),  # 3,200 images a second keep 12.5 cores busy, and one more launches kernels
        ([(128, "gpu:4")], 12, 8),
        ([(128, "gpu:4"), (80, "gpu:a100:8(S:0-1)"), (4, "(null)")], 48, 10),
        ([(32, "gpu:8")], 48, 8),
        ([(6, "gpu:1")], 48, 6),
    ],
    ids=["as needed", "not below the usual", "a GPU's share", "the usual before the share", "what there is"],
)
def test_a_job_asks_for_the_cores_that_it_needs_and_the_nodes_have(warnings_of, nodes, listed, batch_size, expected):
    nodes += listed
    script = warnings_of("--gpus-per-node", 1, batch_size=batch_size)
    assert re.findall(r"--cpus-per-task=(\d+)", script) == [str(expected)] * 2  # for sbatch and for srun


@pytest.mark.parametrize(("memory", "is_cached"), [(8 * 10**9, True), (1000, False)])
def test_images_are_timed_from_the_cache_if_it_fits(warnings_of, memory, is_cached, monkeypatch):
    rendered = set()
    monkeypatch.setattr(cores.Pipeline, "render", lambda self, images, draws, out: rendered.add(type(images[0])))
    monkeypatch.setattr(resources, "free_memory", lambda: memory)
    monkeypatch.setattr(resources, "total_memory", lambda: memory)
    warnings_of("--gpus-per-node", 1)
    assert rendered == {np.ndarray if is_cached else bytes}


def test_a_faster_gpu_is_given_more_cores(warnings_of, nodes, monkeypatch):
    monkeypatch.setattr(cores, "gpu_speed", lambda model, shape, batch, times_an_a100: 1792 * times_an_a100)
    for gres, expected in [("gpu:a100:4", 8), ("gpu:h100:4", 15)]:
        nodes[:] = [(128, gres)]
        assert f"#SBATCH --cpus-per-task={expected}\n" in warnings_of("--gpus-per-node", 1)


def test_cores_that_slurm_refuses_give_way_to_the_usual_number(warnings_of, photos, monkeypatch):
    asked = []

    def refuse(slurm, *arguments):
        asked.append(submitting.batch_script.cpus_per_task(slurm))
        raise UserError("SLURM refused the job: CPU count per node can not be satisfied")

    monkeypatch.setattr(submitting, "_queue", refuse)
    monkeypatch.setattr("shutil.which", lambda name: name)
    with pytest.raises(UserError, match="SLURM refused"):
        submit("--gpus-per-node", 1, data=photos, image_size=32, device="auto", batch_size=48)
    assert asked == [14, 8]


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
    assert "Ask for about --cpus-per-task 25 --workers 24," in warnings_of("--gpus-per-node", 1, "--cpus-per-task", 8)


def test_gpus_that_are_asked_for_in_the_clusters_own_way_count_too(warnings_of):
    assert "loads about 256 a second" in warnings_of("--sbatch", "gres=gpu:1", "--cpus-per-task", 2)


def test_half_of_the_cores_are_not_far_too_few(warnings_of):
    assert WARNING not in warnings_of("--gpus-per-node", 1, "--cpus-per-task", 5)


def test_a_job_without_gpus_is_not_warned(warnings_of):
    assert WARNING not in warnings_of("--cpus-per-task", 1)


def test_images_that_need_no_workers_need_no_cores(warnings_of):
    assert WARNING not in warnings_of("--gpus-per-node", 1, "--cpus-per-task", 1, data=None, augment="padded-crop")


def test_a_gpus_speed_follows_the_models_arithmetic():
    with torch.device("meta"):
        model = torchvision.models.resnet50()
        speeds = [cores.gpu_speed(model, (3, side, side), local_batch_size=256, times=1) for side in (224, 448)]
    assert speeds == pytest.approx([2500, 625], rel=0.01)
