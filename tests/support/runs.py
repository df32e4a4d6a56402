"""Starting real runs, and reading back what they leave."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import dtrain
from support import forking
from support.markers import require_processes_marker

NETS = Path(__file__).with_name("nets.py")

# The settings of a run that takes about a second: 8 steps an epoch, 24 in all.
TINY = {
    "model": f"{NETS}:Tiny",
    "max_samples": 192,
    "batch_size": 24,
    "epochs": 3,
    "precision": "fp32",
    "threads": 1,
    "log_every": 3,
    "device": "cpu",
}


def train(parts=None, **settings):
    """Train the tiny run in this process, into ./run. `settings` override its own; `parts` are `train`'s keywords."""
    config = dtrain.Config(**TINY | {"out": "run"} | settings)
    return dtrain.train(config, **(parts or {}))


def flags(**settings):
    """Settings as command-line words: `flags(lr=0.1, flip=False)` is `["--lr", "0.1", "--no-flip"]`."""
    words = []
    for setting, value in settings.items():
        name = setting.replace("_", "-")
        if value is True:
            words.append(f"--{name}")
        elif value is False:
            words.append(f"--no-{name}")
        elif isinstance(value, list):
            words += [f"--{name}", *map(str, value)]
        elif value is not None:
            words += [f"--{name}", str(value)]
    return words


def tiny_flags(**settings):
    """The command-line words of the run that `train(**settings)` trains."""
    return flags(**TINY | {"out": "run"} | settings)


def free_port():
    """A TCP port that nothing uses, and that nothing will take in the seconds until the test binds it.

    So it lies below the ports that Linux, SLURM and dtrain hand out, and each of pytest's workers has its own range.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    first = 2000 + 250 * (worker % 32)
    for port in random.SystemRandom().sample(range(first, first + 250), 250):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"the 250 ports from {first} on are all in use")


def command(ranks, *words, agent=(), target=("-m", "dtrain")):
    """The arguments for `subprocess` that run dtrain. A test that uses them needs `@pytest.mark.processes`.

    Args:
        ranks: The number of ranks that torchrun starts, or 0 for a plain process without torchrun.
        words: dtrain's command line.
        agent: More flags for torchrun itself.
        target: What Python runs in place of dtrain, such as `["script.py"]`.
    """
    require_processes_marker()
    torchrun = []
    if ranks:
        torchrun = ["-m", "torch.distributed.run", *_torchrun_flags(ranks, agent)]
    return [sys.executable, *torchrun, *map(str, target), *map(str, words)]


def run(ranks, *words, ok=True, new_interpreters=False, **options):
    """Run dtrain to its end, and return the finished process with its output as text. See `started` for the arguments.

    The test fails unless the process succeeds, or with `ok=False` unless it fails. With `new_interpreters` each process
    starts Python anew, exactly as a user's does. That takes each of them seconds.
    """
    if new_interpreters:
        done = subprocess.run(command(ranks, *words, **options), capture_output=True, text=True, timeout=400)
    else:
        with started(ranks, *words, **options) as process:
            done = subprocess.CompletedProcess(words, process.wait(), process.stdout(), process.stderr())
    succeeded = done.returncode == 0
    assert succeeded == ok, done.stdout + done.stderr
    return done


@contextmanager
def started(ranks, *words, agent=(), target=("-m", "dtrain"), imports=(), variables=None, set_up=None):
    """Start dtrain in forks, which is quick (see forking.py), and yield its `Started`. It is killed after the block.

    Args:
        ranks, words, agent, target: As for `command`.
        imports: More libraries to import before torchrun forks, so that the ranks need not each do it.
        variables, set_up: As for `forking.start`.
    """
    require_processes_marker()
    words = [*target, *words]
    if ranks:
        words = forking.torchrun(_torchrun_flags(ranks, agent), words)
    with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
        process = forking.start(words, stdout.name, stderr.name, variables, set_up, imports)
        try:
            yield Started(process, stdout.name, stderr.name)
        finally:
            forking.end(process)


class Started:
    """A process that `started` has started: torchrun's agent, or the only rank."""

    def __init__(self, process, stdout, stderr):
        self._process = process
        self._stdout = Path(stdout)
        self._stderr = Path(stderr)

    def stdout(self):
        return self._stdout.read_text()

    def stderr(self):
        return self._stderr.read_text()

    def poll(self):
        """Its exit status, or None while it runs."""
        return self._process.exitcode

    def wait(self, seconds=400):
        self._process.join(seconds)
        assert self.poll() is not None, f"gave up waiting\n{self.stdout()}{self.stderr()}"
        return self.poll()

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def children(self, recursive=False):
        return psutil.Process(self._process.pid).children(recursive)


def _torchrun_flags(ranks, more):
    return [f"--nproc_per_node={ranks}", f"--master-port={free_port()}", *more]


def cue(monkeypatch, *cues):
    """Make the tiny model misbehave. Each cue is [step, rank, action], as nets.py describes."""
    monkeypatch.setenv("NET_CUES", json.dumps(cues))


def wait_until(condition, seconds=240):
    """Call `condition` until it gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        found = condition()
        if found:
            return found
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def summary(folder="run"):
    """A run's summary.json, or {} before it has one."""
    path = Path(folder, "summary.json")
    if not path.exists():
        return {}
    return json.loads(path.read_text())


def saved(folder="run", name="last.pt"):
    """One of a run's checkpoints."""
    return torch.load(Path(folder, "checkpoints", name), weights_only=True)


def metrics(folder="run"):
    """The lines of a run's metrics.jsonl, without the timings, which no two runs share."""
    reports = []
    for line in Path(folder, "metrics.jsonl").read_text().splitlines():
        reports.append({tag: value for tag, value in json.loads(line).items() if not tag.startswith("speed/")})
    return reports


def events(folder):
    """TensorBoard's own reader, with every event in `folder` loaded."""
    keep_all = 0
    reader = EventAccumulator(
        str(folder), size_guidance={"tensors": keep_all}, tensor_size_guidance={"scalars": keep_all}
    )
    reader.Reload()
    return reader


def curve(folder, tag):
    """The steps at which TensorBoard shows a point on the run's curve `tag`."""
    return [event.step for event in events(Path(folder, "tensorboard")).Tensors(tag)]


def assert_same_run(folder, reference):
    """The two runs have bit-identical weights and the same numbers, and `folder` reports each step once."""
    for name in ("last.pt", "best.pt"):
        ours, theirs = saved(folder, name), saved(reference, name)
        assert ours["step"] == theirs["step"]
        torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
        torch.testing.assert_close(ours["ema"], theirs["ema"], rtol=0, atol=0)
    assert metrics(folder) == metrics(reference)
    for field in ("status", "step", "val", "best", "test"):
        assert summary(folder)[field] == summary(reference)[field]
    assert curve(folder, "train/loss") == [line["step"] for line in metrics(reference)]
    assert curve(folder, "val/loss") == [line["step"] for line in metrics(reference) if "val/loss" in line]


def consumed(folder):
    """For each step, the hashes of the images in its global batch, from the NET_RECORD `folder`. It empties it."""
    batches = {}
    for rank_file in sorted(Path(folder).glob("*.jsonl")):
        # A step that was done again after a restart has several lines, and the last one counts.
        local_batches = dict(json.loads(line) for line in rank_file.read_text().splitlines())
        for step, hashes in local_batches.items():
            batches.setdefault(step, []).extend(hashes)
        rank_file.unlink()
    return batches


def global_batches(data, world_size=1, epoch=0, state=None, **settings):
    """One epoch's batches from `world_size` loaders, each batch joined in the order of the ranks.

    The loaders start at `state` if it is given, and otherwise at `epoch`. A batch is [images, labels], with uint8
    images; under Mixup or CutMix the mixing weights and boxes follow.
    """
    batches_by_rank = []
    for rank in range(world_size):
        loader = dtrain.Loader(data, rank=rank, world_size=world_size, dtype=torch.uint8, device="cpu", **settings)
        if state:
            loader.load_state_dict(state)
        else:
            loader.set_epoch(epoch)
        batches_by_rank.append([(images, labels, *(loader.mix or ())) for images, labels in loader])
        loader.close()
    joined = []
    for local_batches in zip(*batches_by_rank, strict=True):
        joined.append([torch.cat(tensors) for tensors in zip(*local_batches, strict=True)])
    return joined


def assert_same_batches(ours, theirs):
    """Two results of `global_batches` are bit-identical, and not empty."""
    assert len(theirs) > 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
