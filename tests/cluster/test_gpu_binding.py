"""SLURM's ways of handing out GPUs task by task. A folder of empty files stands in for /dev."""

from pathlib import Path

import pytest
from support.slurm import slurm, submit

from dtrain.distributed import gpu_binding
from dtrain.distributed.launch import gpu_index
from dtrain.errors import UserError

pytestmark = pytest.mark.xdist_group("slurm")

BINDINGS = [
    ("--gpus-per-task", ["--gpus-per-task=1"]),
    ("--ntasks-per-gpu", ["--ntasks-per-gpu=1"]),
    ("--gpu-bind", ["--gpus-per-node=2", "--gpu-bind=single:1"]),
    ("--gpu-bind", ["--gpus-per-node=2", "--gpu-bind=map_gpu:0,1"]),
]
# SLURM 22.05 lacks these options, so their variables are as later releases' manuals give them.
LATER_BINDINGS = [
    ("--tres-per-task", {"SLURM_TRES_PER_TASK": "cpu=8,gres/gpu=1"}),
    ("--tres-bind", {"SLURM_TRES_BIND": "gres/gpu:verbose,single:1"}),
]
TWO_TASKS = {"SLURM_STEP_TASKS_PER_NODE": "1,2(x3)", "SLURM_NODEID": "2", "SLURM_GPUS_ON_NODE": "2"}


@pytest.fixture
def in_reach(tmp_path, monkeypatch):
    """A function that sets how many GPUs' device files a task may open."""
    monkeypatch.setattr(gpu_binding, "DEVICE_FOLDER", tmp_path)
    (tmp_path / "nvidiactl").touch()

    def set_count(count):
        for number in range(count):
            (tmp_path / f"nvidia{number}").touch()

    return set_count


def task_environments(*options):
    """The variables of two tasks that srun starts on one node."""
    listing = "env | grep -E '^(SLURM|CUDA)' >task-$SLURM_PROCID"
    slurm("srun", "--nodes=1", "--ntasks=2", *options, "bash", "-c", listing)
    return [dict(line.split("=", 1) for line in Path(f"task-{task}").read_text().splitlines()) for task in (0, 1)]


def gpu_taken(env):
    """The node's number for the GPU that a task takes."""
    visible = env["CUDA_VISIBLE_DEVICES"].split(",")
    return visible[gpu_index(int(env["SLURM_LOCALID"]), len(visible), env)]


@pytest.mark.processes
@pytest.mark.parametrize(
    "options", [*(options for _, options in BINDINGS), ["--gpus=2", "--gpu-bind=closest"]], ids=str
)
def test_bound_ranks_that_can_reach_each_other_take_a_gpu_each(cluster, in_reach, options):
    in_reach(2)
    assert sorted(gpu_taken(env) for env in task_environments(*options)) == ["0", "1"]


@pytest.mark.processes
@pytest.mark.parametrize(("name", "options"), BINDINGS, ids=str)
def test_ranks_that_cgroups_keep_apart_are_refused(cluster, in_reach, name, options):
    in_reach(1)
    for env in task_environments(*options):
        with pytest.raises(UserError, match=f"Remove [^,]*{name}[^,]*, .* --gpus-per-node=2 --ntasks-per-node=2"):
            gpu_taken(env)


@pytest.mark.processes
def test_the_cure_gives_each_rank_a_gpu(cluster, in_reach):
    in_reach(2)
    assert sorted(gpu_taken(env) for env in task_environments("--gpus-per-node=2", "--ntasks-per-node=2")) == ["0", "1"]


@pytest.mark.processes
def test_two_ranks_on_one_gpu_are_refused(cluster):
    for env in task_environments("--ntasks-per-gpu=2"):
        with pytest.raises(UserError, match="--ntasks-per-gpu puts several ranks on one GPU"):
            gpu_taken(env)


@pytest.mark.processes
def test_an_unbound_rank_never_takes_another_jobs_gpu(cluster):
    for env in task_environments("--gpus-per-task=1", "--gpu-bind=none"):
        env.pop("CUDA_VISIBLE_DEVICES", None)  # as SLURM 22.05 does by itself
        local_rank = int(env["SLURM_LOCALID"])
        assert gpu_index(local_rank, 2, env) == local_rank
        with pytest.raises(UserError, match="cannot tell which 2 are the job's"):
            gpu_index(local_rank, 8, env)


@pytest.mark.parametrize(("name", "variables"), LATER_BINDINGS)
def test_the_options_of_later_releases_are_bindings_too(in_reach, name, variables):
    in_reach(1)
    with pytest.raises(UserError, match=f"Remove {name}"):
        gpu_index(1, 1, TWO_TASKS | variables)
    in_reach(2)
    assert gpu_index(1, 1, TWO_TASKS | variables) == 0


def test_a_binding_does_not_matter_with_one_task_on_the_node(in_reach):
    in_reach(2)
    torchrun = {"SLURM_GPUS_PER_TASK": "2", "SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_RANK": "1"}
    assert gpu_index(1, 2, torchrun) == 1


def test_ranks_that_see_some_of_each_others_gpus_are_refused(in_reach):
    in_reach(8)
    env = {"SLURM_GPU_BIND": "closest", "SLURM_STEP_TASKS_PER_NODE": "8", "SLURM_GPUS_ON_NODE": "8"}
    with pytest.raises(UserError, match="which of its 4 GPUs"):
        gpu_index(1, 4, env)


def gpu_lines(capsys, *options):
    submit("--dry-run", "--gpus-per-node", "4", "--sbatch", *options)
    lines = capsys.readouterr().out.splitlines()
    return [line.removeprefix("#SBATCH --") for line in lines if line.startswith("#SBATCH") and "gpu" in line[:22]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["gpus-per-task=1"], ["gpus-per-node=4"]),
        (["gpus-per-task=a100:1", "gres=scratch:1"], ["gpus-per-node=a100:4"]),
        (["gpus-per-task=1", "gres-flags=allow-task-sharing"], ["gpus-per-task=1"]),
        (["gpu-bind=none"], ["gpu-bind=none", "gpus-per-node=4"]),
        (["tres-per-task=cpu=4"], ["gpus-per-node=4"]),
        (["gres=lscratch:100"], ["gpus-per-node=4"]),
        (["gres=gpu:4"], ["gres=gpu:4"]),
    ],
)
def test_submit_asks_for_a_nodes_gpus_together(capsys, options, expected):
    assert gpu_lines(capsys, *options) == expected


@pytest.mark.parametrize(
    "option", ["gpu-bind=single:1", "ntasks-per-gpu=1", "tres-per-task=gres/gpu:1", "tres-bind=gres/gpu:closest"]
)
def test_submit_refuses_the_other_bindings(option):
    with pytest.raises(UserError, match=f"--sbatch {option.partition('=')[0]}.*Remove it and give --gpus-per-node"):
        submit("--dry-run", "--gpus-per-node", "4", "--sbatch", option)
