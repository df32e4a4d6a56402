"""`dtrain.Loader` beside other loaders: in CPU time with one worker on one core, and in wall time with two on two."""

import importlib
import os
import statistics
import sys
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import peers
import samples
import torch
from jobs import Job, of_recipe
from measuring import compared, interleaved, markdown, spread
from turns import Contender

import dtrain
from dtrain.data.transforms import kernels

# The libraries that may be missing, by the name of their loader.
MODULES = {"timm": "timm", "DALI": "nvidia.dali", "Albumentations": "albumentations", "SPDL": "spdl.io", "FFCV": "ffcv"}


class Contest(NamedTuple):
    """Loaders that do the same job. Each is a function of the job, and a turn is `batches` batches."""

    job: Job
    ours: dict
    theirs: dict
    batches: int = 10  # with `Job`'s batch size, a turn then loads each of 250 photos once


def ours(data, job, **settings):
    kernels.turn_off_threads()
    settings = {"cache": "none", **job._asdict(), **settings}
    settings["color_jitter"] = [job.color_jitter] if job.color_jitter else []
    # With `read_ahead=0` three batches are under way, about as many as in the other loaders.
    return peers.forever(dtrain.Loader(data(), dtype=torch.uint8, device="cpu", read_ahead=0, **settings))


def contests(data, work):
    """Each contest by its name. Its data is made when a loader first asks for it."""
    photos = partial(samples.photos, data, work)
    large = partial(samples.large_photos, data, work)
    cifar = partial(samples.cifar, data, work)
    shards = partial(samples.shards, photos, work / "shards")
    seekable = partial(samples.shards, photos, work / "seekable", "--seekable")

    def peer(make, folder=photos, **options):
        return lambda job: make(folder(), job, **options)

    def packed(job, side):
        flags = ("--max-side", str(side), "--quality", "90")
        own = partial(ours, partial(samples.shards, photos, work / f"packed-{side}", *flags, "--seekable"))
        return Contest(job, {"seekable shards": own}, {"FFCV": peer(peers.ffcv_packed, side=side)})

    files = {"files": partial(ours, photos)}
    training = files | {
        "`--cache encoded`": partial(ours, photos, cache="encoded", cache_in="disk"),
        "seekable shards": partial(ours, seekable),
    }
    torchvision, timm = {"torchvision": peer(peers.torchvision_pillow)}, {"timm": peer(peers.timm_folder)}
    others = {
        "torchvision on tensors": peer(peers.torchvision_tensors),
        "DALI": peer(peers.dali_folder),
        "Albumentations": peer(peers.albumentations_folder),
        "SPDL": peer(peers.spdl_folder),
    }
    return {
        "crop and flip": Contest(Job(), training, torchvision | timm | others),
        "deit-small": Contest(of_recipe("deit-small"), training, timm | others),
        "resnet50-a3": Contest(of_recipe("resnet50-a3"), training, timm | others),
        "resnet50-v2": Contest(of_recipe("resnet50-v2"), training, torchvision | others),
        "jitter and rotation": Contest(Job(color_jitter=0.4, rotate=10), training, torchvision | others),
        "evaluation": Contest(Job(train=False), files, torchvision | others),
        "later evaluations": Contest(Job(train=False), {"kept": partial(ours, photos, cache="auto")}, torchvision),
        "plain shards": Contest(
            Job(), {"shards": partial(ours, shards)}, {"webdataset": peer(peers.webdataset_shards, shards)}
        ),
        "packed to 500 pixels": packed(Job(), 500),
        "packed to 256 pixels": packed(Job(), 256),
        "evaluation at 500 pixels": packed(Job(train=False), 500),
        "decoded cache": Contest(Job(), {"`--cache decoded`": partial(ours, photos, cache="decoded")}, torchvision),
        "12-megapixel photos": Contest(
            Job(batch_size=2),
            {
                "files": partial(ours, large),
                "`--cache encoded`": partial(ours, large, cache="encoded", cache_in="disk"),
            },
            {"torchvision": peer(peers.torchvision_pillow, large)},
            batches=4,
        ),
        "CIFAR-10": Contest(
            Job(image_size=32, augment="padded-crop", batch_size=256),
            {"files": partial(ours, cifar, cache="auto")},
            {"torchvision": peer(peers.torchvision_in_memory, cifar), "FFCV": peer(peers.ffcv_raw, cifar)},
        ),
    }


def import_peers():
    """Import them once for all the forked loaders. Return the names of those that are not installed."""
    os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it asks PyPI for a newer version
    missing = set(MODULES)
    for name, module in MODULES.items():
        with suppress(ImportError):
            importlib.import_module(module)
            missing.remove(name)
    for name in sorted(missing):
        print(f"{name} is left out, because {MODULES[name]} cannot be imported.", file=sys.stderr)
    return missing


def measure(contest, cores, rounds, missing=()):
    """Each loader's images per second in each round: per second of CPU time on one core, and else of wall time."""
    job = contest.job._replace(workers=cores)
    torch.set_num_threads(cores)
    allowed = sorted(os.sched_getaffinity(0))[-cores:]
    makers = {name: make for name, make in (contest.ours | contest.theirs).items() if name not in missing}
    with ExitStack() as stack:
        contenders = {}
        for name, make in makers.items():
            contender = Contender(partial(make, job), contest.batches, allowed)
            stack.callback(contender.close)
            contenders[name] = contender.take_turn
        turns = interleaved(contenders, rounds)
    speeds = {
        name: [1 / (turn.cpu_seconds if cores == 1 else turn.wall_seconds) for turn in own_turns]
        for name, own_turns in turns.items()
    }
    return {
        "ours": {name: speeds[name] for name in contest.ours},
        "theirs": {name: speeds[name] for name in contest.theirs if name in speeds},
    }


def comparisons(name, result, way=-1):
    """One of dtrain's ways of reading, by default the last, beside each peer."""
    own = list(result["ours"].values())[way]
    return [compared(name, peer, own, speeds) for peer, speeds in result["theirs"].items()]


def tables(results, cores):
    """Markdown for `measure`'s results, by contest: the pipelines side by side, and then the other contests."""

    def figure(speeds):
        speed = statistics.median(speeds)
        return f"{1000 / speed:#.3g}" if cores == 1 else f"{speed:,.0f}"

    pipelines = {name: result for name, result in results.items() if len(result["theirs"]) > 2}
    columns = [
        {f"dtrain, {name}": speeds for name, speeds in result["ours"].items()} | result["theirs"]
        for result in pipelines.values()
    ]
    rows = []
    for loader in dict.fromkeys(name for column in columns for name in column):
        rows.append([loader, *(figure(column[loader]) if loader in column else "" for column in columns)])
    first_peers = [comparisons(name, result)[0] for name, result in pipelines.items()]
    fastest_peers = [min(comparisons(*item), key=lambda row: row["ratio"]) for item in pipelines.items()]
    rows.append(["Ratio to torchvision or timm", *map(spread, first_peers)])
    rows.append(["The same from files", *(spread(comparisons(*item, way=0)[0]) for item in pipelines.items())])
    rows.append(["Ratio to the fastest peer", *map(spread, fastest_peers)])
    unit = "ms an image" if cores == 1 else "Images a second"
    side_by_side = markdown([unit, *pipelines], rows, text_columns=1)

    rows = []
    for name, result in results.items():
        if name not in pipelines:
            for way, own in result["ours"].items():
                for peer, speeds in result["theirs"].items():
                    ratio = spread(compared(name, peer, own, speeds))
                    rows.append([name, way, peer, figure(own), figure(speeds), ratio])
    header = ["Case", "dtrain reads", "Compared with", "dtrain", "The other", "Ratio"]
    return f"{side_by_side}\n\n{markdown(header, rows, text_columns=3)}"
