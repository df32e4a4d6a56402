"""The whole trainer beside a bare step loop and a plain DDP script, in images/s. It runs under torchrun."""

import gc
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import samples
import torch
import torch.distributed as dist
import torchvision
from measuring import compared, interleaved
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.transforms import v2

import dtrain
from dtrain.distributed.launch import autocast_dtype
from dtrain.runtime.resources import cores, reuse_freed_memory

CUDA = torch.cuda.is_available()
WARM_UP, TAIL = (20, 3) if CUDA else (2, 2)  # the tail keeps every loader at work through the timed steps
HEAP_MEGABYTES = 1000  # more than a step on the CPU takes, with the holes between its tensors


def touch_heap():
    """Fill the heap once and free it again. The allocator keeps the pages, so that no timed step waits for new ones.

    The heap goes on growing, now and then, for many steps. The first touch of each new page is a page fault, and in a
    virtual machine such a step takes up to a fifth longer. That is more than the trainers differ by.
    """
    gc.collect()  # the last trainer's tensors
    blocks = [torch.ones(2**20, dtype=torch.uint8) for _ in range(HEAP_MEGABYTES)]
    blocks.clear()


def timed(train, name, classes, batch, steps):
    """From the start of one forward pass to the start of a later one, so that everything between counts."""
    model, times = torchvision.models.get_model(name, num_classes=classes), []

    def note(*_):
        if CUDA:
            times.append(torch.cuda.Event(enable_timing=True))
            times[-1].record()
        else:
            times.append(time.perf_counter())

    model.register_forward_pre_hook(note)
    train(model, WARM_UP + steps + TAIL)
    first, last = times[-TAIL - steps], times[-TAIL]
    if CUDA:
        torch.cuda.synchronize()
    return steps * batch / (first.elapsed_time(last) / 1000 if CUDA else last - first)


def loop(batches, model, steps, tuned):
    device = torch.device("cuda" if CUDA else "cpu")
    layout = torch.channels_last if tuned else torch.contiguous_format
    ddp = DistributedDataParallel(model.to(device, memory_format=layout), gradient_as_bucket_view=tuned)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=tuned or None)
    dtype = autocast_dtype("auto" if tuned else "fp32", device)
    for images, labels in itertools.islice(batches(), steps):
        with torch.autocast(device.type, dtype, dtype != torch.float32):
            loss = cross_entropy(ddp(images.to(device, memory_format=layout)), labels.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def with_dtrain(folder, size, batch, model, steps, threads=None):
    with tempfile.TemporaryDirectory() as scratch:
        config = dtrain.Config(
            data=folder,
            image_size=size,
            batch_size=batch,
            steps=steps,
            lr=0.01,
            threads=threads,
            read_ahead=0,  # two batches. Further ahead than TAIL, the loader would be idle in the last timed steps.
            out=scratch,
        )
        dtrain.train(config, model=model)


def contest(folder, name, size, batch, steps, rounds):
    share, device = batch // dist.get_world_size(), "cuda" if CUDA else "cpu"
    crop = v2.RandomCrop(32, 4) if size == 32 else v2.RandomResizedCrop(size)
    floats = [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]
    files = torchvision.datasets.ImageFolder(folder, v2.Compose([crop, v2.RandomHorizontalFlip(), *floats]))
    options = {"num_workers": torch.get_num_threads(), "drop_last": True, "pin_memory": CUDA}
    # A fork makes every page fault again at its next write, so the workers are forked once.
    loader = DataLoader(files, share, sampler=DistributedSampler(files), persistent_workers=True, **options)
    images, labels = next(iter(loader))
    in_memory = images.to(device, memory_format=torch.channels_last), labels.to(device)
    trainers = {
        "dtrain": partial(with_dtrain, folder, size, batch),
        "bare step loop": partial(loop, lambda: itertools.repeat(in_memory), tuned=True),
        "plain fp32 DDP": partial(loop, lambda: itertools.chain.from_iterable(itertools.repeat(loader)), tuned=False),
    }
    if CUDA and size > 32:
        from timm.data import ImageDataset, create_loader

        theirs = create_loader(
            ImageDataset(folder),
            size,
            share,
            True,
            color_jitter=None,
            distributed=True,
            num_workers=options["num_workers"],
        )
        trainers["timm's loader"] = partial(
            loop, lambda: itertools.chain.from_iterable(itertools.repeat(theirs)), tuned=True
        )

    def speed(train):
        if not CUDA:
            touch_heap()
        return timed(train, name, len(files.classes), batch, steps)

    results = interleaved({trainer: partial(speed, train) for trainer, train in trainers.items()}, rounds)
    ours = results.pop("dtrain")
    return [compared(f"{name} at {size} pixels", peer, ours, theirs) for peer, theirs in results.items()]


def measure(data, work, rounds):
    arguments = [samples.cifar(data, work), samples.photos(data, work), str(rounds), result := work / "rows.json"]
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={'gpu' if CUDA else 2}"]
    subprocess.run([sys.executable, *launcher, __file__, *arguments], check=True, stdout=subprocess.DEVNULL)
    return json.loads(result.read_text())


if __name__ == "__main__":
    cifar, photos, rounds, result = sys.argv[1:]
    if CUDA:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.backends.cudnn.benchmark = True
    dist.init_process_group("nccl" if CUDA else "gloo")
    ranks = dist.get_world_size()
    torch.set_num_threads(cores(ranks, ranks))
    reuse_freed_memory()  # the dtrain command does this for its process, so here every trainer has it
    cases = [(cifar, "resnet18", 32, 128, 6), (photos, "resnet18", 224, 16, 4)]
    if CUDA:
        cases = [
            (cifar, "resnet18", 32, 256 * ranks, 100),
            *((photos, name, 224, 128 * ranks, 50) for name in ("resnet18", "resnet50")),
        ]
    rows = [row for case in cases for row in contest(*case, int(rounds))]
    if dist.get_rank() == 0:
        Path(result).write_text(json.dumps(rows))
    dist.destroy_process_group()
