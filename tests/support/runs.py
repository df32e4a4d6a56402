"""Starting real runs, and reading back what they leave."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import dtrain

NETS = Path(__file__).with_name("nets.py")
# 8 steps an epoch, 24 in all.
TINY = {
    "model": f"{NETS}:Tiny", "max_samples": 192, "batch_size": 24, "epochs": 3, "precision": "fp32", "threads": 1,
    "log_every": 3, "device": "cpu",
}  # fmt: skip


def train(parts=None, **settings):
    return dtrain.train(dtrain.Config(**TINY | {"out": "run"} | settings), **parts or {})


def flags(**settings):
    words = []
    for name, value in settings.items():
        name = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            words += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
    return words


def tiny_flags(**settings):
    return flags(**TINY | {"out": "run"} | settings)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def command(ranks, *words, agent=(), target=("-m", "dtrain")):
    """Under torchrun, or as a plain process if `ranks` is 0."""
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", f"--master-port={free_port()}", *agent]
    return [sys.executable, *(launcher if ranks else []), *map(str, (*target, *words))]


def run(ranks, *words, ok=True, **options):
    done = subprocess.run(command(ranks, *words, **options), capture_output=True, text=True, timeout=400)
    assert (done.returncode == 0) == ok, done.stdout + done.stderr
    return done


def cue(monkeypatch, *cues):
    monkeypatch.setenv("NET_CUES", json.dumps(cues))


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return found


def summary(folder="run"):
    path = Path(folder, "summary.json")
    return json.loads(path.read_text()) if path.exists() else {}


def saved(folder="run", name="last.pt"):
    return torch.load(Path(folder, "checkpoints", name), weights_only=True)


def metrics(folder="run"):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [{tag: value for tag, value in json.loads(line).items() if not tag.startswith("speed/")} for line in lines]


def events(folder):
    reader = EventAccumulator(str(folder), size_guidance={"tensors": 0}, tensor_size_guidance={"scalars": 0})
    reader.Reload()
    return reader


def curve(folder, tag):
    return [event.step for event in events(Path(folder, "tensorboard")).Tensors(tag)]


def assert_same_run(folder, reference):
    """Bit-identical weights, the same numbers, and each step reported once."""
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
    """step -> the hashes of its global batch, from what NET_RECORD holds. It empties the folder."""
    batches = {}
    for path in sorted(Path(folder).glob("*.jsonl")):
        own = dict(map(json.loads, path.read_text().splitlines()))
        for step, hashes in own.items():
            batches.setdefault(step, []).extend(hashes)
        path.unlink()
    return batches


def global_batches(data, world_size=1, epoch=0, state=None, **settings):
    """What `world_size` loaders give, joined rank after rank."""
    shares = []
    for rank in range(world_size):
        loader = dtrain.Loader(data, rank=rank, world_size=world_size, dtype=torch.uint8, device="cpu", **settings)
        loader.load_state_dict(state) if state else loader.set_epoch(epoch)
        shares.append([(images, labels, *(loader.mix or ())) for images, labels in loader])
        loader.close()
    return [[torch.cat(parts) for parts in zip(*step, strict=True)] for step in zip(*shares, strict=True)]


def assert_same_batches(ours, theirs):
    assert len(theirs) > 0
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
