"""The sample batch scripts, and jobs that are started from an interactive shell, on a real SLURM."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from support.runs import summary, tiny_flags
from support.slurm import in_an_interactive_shell, job_field, job_of, logs, wait_for_the_end

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("slurm")]

SCRIPTS = sorted((Path(__file__).parents[2] / "slurm").glob("*.sbatch"))


@pytest.fixture(scope="module", autouse=True)
def folder(cluster, tmp_path_factory):
    """Each sample script is queued in a subfolder, all from one interactive shell and with a slow `scontrol`."""
    folder = tmp_path_factory.mktemp("scripts")
    (folder / "bin").mkdir()
    slow_scontrol = folder / "bin" / "scontrol"
    slow_scontrol.write_text(f'#!/bin/sh\n[ "$1" != requeue ] || sleep 10\nexec {shutil.which("scontrol")} "$@"\n')
    slow_scontrol.chmod(0o755)

    cues = json.dumps([[1, 0, "time limit in a 40-second step"]])
    lines = [f"export PATH={folder}/bin:$PATH NET_CUES={shlex.quote(cues)}"]
    for script in SCRIPTS:
        # torchrun starts a rank for each GPU. Under plain srun the job takes none, so that all three fit at once.
        gpus = 0 if script.stem == "srun" else 1
        options = ["--parsable", f"--gpus-per-node={gpus}", "--ntasks-per-node=1", "--cpus-per-task=1"]
        sbatch = shlex.join(["sbatch", *options, str(script), *tiny_flags(steps=4, workers=0)])
        lines.append(f"mkdir {script.stem}; (cd {script.stem}; {sbatch} >job)")
    in_an_interactive_shell("\n".join(lines), folder)
    return folder


def test_of_all_that_an_interactive_shell_starts_only_sruns_tasks_are_ranks(tmp_path):
    Path("ask.py").write_text(
        "import os, sys\n"
        "from dtrain.runtime.slurm_job import is_srun_task\n"
        "print(sys.argv[1], is_srun_task(os.environ), file=open('answers', 'a'))\n"
    )
    commands = """
        python ask.py shell
        setsid --wait python ask.py detached
        srun --overlap --ntasks=2 python ask.py step
        sbatch --wait --ntasks=2 --wrap 'python ask.py batch; srun python ask.py batch-step; exec python ask.py exec'
    """
    in_an_interactive_shell(commands, tmp_path)
    assert Path("answers").read_text().splitlines() == [
        "shell False",
        "detached False",
        *["step True"] * 2,
        "batch False",
        *["batch-step True"] * 2,
        "exec False",
    ]


def test_a_job_submitted_from_an_interactive_shell_has_its_own_ranks_and_variables(tmp_path):
    words = ["--nodes", "2", "--cpus-per-task", "1", "--setup", "env >inherited", *tiny_flags(steps=2, workers=0)]
    stale = "export MASTER_ADDR=127.0.0.2 SLURM_CPU_BIND=quiet,mask_cpu:0x100000000"
    in_an_interactive_shell(f"{stale}\npython -m dtrain submit {shlex.join(words)}", tmp_path)
    wait_for_the_end(job_of("run"))
    assert summary().get("status") == "finished", logs()
    assert summary()["starts"][0]["world_size"] == 2
    inherited = {line.partition("=")[0] for line in Path("inherited").read_text().splitlines()}
    assert inherited & {"MASTER_ADDR", "SLURM_CPU_BIND", "SLURM_PTY_PORT", "SLURM_STEP_NUM_TASKS"} == set()


@pytest.mark.parametrize("name", [script.stem for script in SCRIPTS])
def test_every_sample_script_saves_after_a_long_step_is_requeued_and_finishes(folder, name):
    job = (folder / name / "job").read_text().strip()
    wait_for_the_end(job)
    ended = summary(folder / name / "run")
    assert ended.get("status") == "finished", logs(folder / name)
    assert job_field(job, "JobState") == "COMPLETED"
    first, second = ended["starts"]
    assert second["step"] >= 2  # the long step was saved
    assert first["world_size"] == (1 if name == "one-node" else 2)
    assert not list((folder / name).glob("*.requeues"))  # the time limit is no fault
