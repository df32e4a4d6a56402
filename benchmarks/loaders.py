"""`dtrain.Loader` beside other loaders, in CPU time with one worker on one core. Run nothing else meanwhile.

    python benchmarks/loaders.py DATA [--contests "crop and flip" deit-small] [--chart docs/benchmarks.png]

DATA holds photos/CLASS/*.JPEG (ImageNet's, as distributed) and cifar10-jpeg.tar.xz. It prints two tables: the usual
cases beside the fastest peer, and then every comparison. dtrain is timed from its second epoch on, except in "two
epochs", which holds all of a new loader's life.
"""

import argparse
import importlib
import os
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import peers
import samples
import torch
from jobs import Job, of_recipe
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from measuring import compared, interleaved, markdown, spread
from turns import Contender

import dtrain
from dtrain.data.transforms import kernels

# The libraries that may be missing, by the name of their loader.
MODULES = {"timm": "timm", "DALI": "nvidia.dali", "Albumentations": "albumentations", "SPDL": "spdl.io", "FFCV": "ffcv"}

DEFAULT, UNCACHED, SEEKABLE = "default flags", "`--cache none`", "seekable shards"  # the ways in which dtrain reads
HEADLINES = [
    ("crop and flip", DEFAULT),
    ("crop and flip", SEEKABLE),
    ("crop and flip", UNCACHED),
    ("jitter and rotation", DEFAULT),
    ("deit-small", DEFAULT),
    ("packed to 256 pixels", DEFAULT),
    ("packed to 256 pixels", SEEKABLE),
    ("evaluation", UNCACHED),
    ("CIFAR-10", DEFAULT),
    ("two epochs", DEFAULT),
]


class Contest(NamedTuple):
    """Loaders that do the same job. Each is a function of the job, and a turn is `batches` batches."""

    job: Job
    ours: dict
    theirs: dict
    batches: int = 10  # with `Job`'s batch size, a turn then loads each of 250 photos once


def new_loader(data, job, **settings):
    kernels.turn_off_threads()
    settings = job._asdict() | settings
    settings["color_jitter"] = [job.color_jitter] if job.color_jitter else []
    # With `read_ahead=0` three batches are under way, about as many as in the other loaders.
    return dtrain.Loader(data(), dtype=torch.uint8, device="cpu", read_ahead=0, **settings)


def later_epochs(data, job, **settings):
    loader = new_loader(data, job, **settings)
    for _ in loader:
        pass
    return peers.forever(loader)


def runs_of_two_epochs(data, job, **settings):
    """The worker is a thread, as it is by default, so that its time is counted after it has ended."""
    while True:
        with closing(new_loader(data, job, worker_type="threads", **settings)) as loader:
            loader.sampler.stop = 2 * len(loader)  # as in a run, nothing is read beyond the last step
            for _ in range(2):
                yield from (images for images, _ in loader)
        del loader  # or the next one could find its cache


def contests(data, work):
    """Each contest by its name. Its data is made when a loader first asks for it."""
    photos = partial(samples.photos, data, work)
    large = partial(samples.large_photos, data, work)
    cifar = partial(samples.cifar, data, work)
    shards = partial(samples.shards, photos, work / "shards")
    seekable = partial(samples.shards, photos, work / "seekable", "--seekable")

    def default(folder=photos):
        return {DEFAULT: partial(later_epochs, folder)}

    def uncached(folder=photos, name=UNCACHED):
        return {name: partial(later_epochs, folder, cache="none")}

    def packed(side):
        flags = ("--max-side", str(side), "--quality", "90", "--seekable")
        return partial(samples.shards, photos, work / f"packed-{side}", *flags)

    def peer(make, folder=photos, **options):
        return lambda job: make(folder(), job, **options)

    def ffcv(side):
        return {"FFCV": peer(peers.ffcv_packed, side=side)}

    training = default() | uncached(seekable, SEEKABLE) | uncached()
    torchvision, timm = {"torchvision": peer(peers.torchvision_pillow)}, {"timm": peer(peers.timm_folder)}
    others = {
        "torchvision on tensors": peer(peers.torchvision_tensors),
        "DALI": peer(peers.dali_folder),
        "Albumentations": peer(peers.albumentations_folder),
        "SPDL": peer(peers.spdl_folder),
    }
    return {
        "crop and flip": Contest(Job(), training, torchvision | timm | others),
        "jitter and rotation": Contest(Job(color_jitter=0.4, rotate=10), training, torchvision | others),
        "deit-small": Contest(of_recipe("deit-small"), training, timm | others),
        "resnet50-a3": Contest(of_recipe("resnet50-a3"), training, timm | others),
        "resnet50-v2": Contest(of_recipe("resnet50-v2"), training, torchvision | others),
        "evaluation": Contest(Job(train=False), default() | uncached(), torchvision | others),
        "decoded cache": Contest(
            Job(), {"`--cache decoded`": partial(later_epochs, photos, cache="decoded")}, torchvision
        ),
        "plain shards": Contest(Job(), uncached(shards), {"webdataset": peer(peers.webdataset_shards, shards)}),
        "packed to 500 pixels": Contest(Job(), uncached(packed(500), SEEKABLE), ffcv(500)),
        "packed to 256 pixels": Contest(Job(), default(packed(256)) | uncached(packed(256), SEEKABLE), ffcv(256)),
        "evaluation at 500 pixels": Contest(Job(train=False), uncached(packed(500), SEEKABLE), ffcv(500)),
        "12-megapixel photos": Contest(
            Job(batch_size=2),
            uncached(large) | uncached(partial(samples.shards, large, work / "large-seekable", "--seekable"), SEEKABLE),
            {"torchvision": peer(peers.torchvision_pillow, large)},
            batches=4,
        ),
        "CIFAR-10": Contest(
            Job(image_size=32, augment="padded-crop", batch_size=256),
            default(cifar),
            {"torchvision": peer(peers.torchvision_in_memory, cifar), "FFCV": peer(peers.ffcv_raw, cifar)},
        ),
        "two epochs": Contest(
            Job(),
            {DEFAULT: partial(runs_of_two_epochs, photos)},
            {f"dtrain with {UNCACHED}": partial(runs_of_two_epochs, photos, cache="none")},
            batches=20,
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


def measure(contest, rounds, missing):
    """Each loader's images per second of CPU time, in each round."""
    job = contest.job._replace(workers=1)
    torch.set_num_threads(1)
    with ExitStack() as stack:
        contenders = {}
        for name, make in (contest.ours | contest.theirs).items():
            if name not in missing:
                contender = Contender(partial(make, job), contest.batches)
                stack.callback(contender.close)
                contenders[name] = contender.take_turn
        return interleaved(contenders, rounds)


def comparisons(name, contest, speeds):
    """Each of dtrain's ways of reading beside each peer, the fastest peer first."""
    peers_present = [peer for peer in contest.theirs if peer in speeds]
    rows = [compared((name, way), peer, speeds[way], speeds[peer]) for way in contest.ours for peer in peers_present]
    return sorted(rows, key=lambda row: (list(contest.ours).index(row["work"][1]), -row["theirs"]))


def table(rows):
    def ms(speed):
        return f"{1000 / speed:#.3g}".removesuffix(".")

    cells = [[*row["work"], row["peer"], ms(row["ours"]), ms(row["theirs"]), spread(row)] for row in rows]
    header = ["Work", "dtrain has", "Compared with", "dtrain, ms an image", "The other, ms", "Ratio (range)"]
    return markdown(header, cells, text_columns=3)


def chart(rows, path):
    figure = Figure((8, 0.9 + 0.22 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row["ratio"] for row in rows]
    ranges = [[row["ratio"] - row["low"] for row in rows], [row["high"] - row["ratio"] for row in rows]]
    names = [f"{', '.join(row['work'])}: {row['peer']}".replace("`", "") for row in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, xerr=ranges, color="#3572b0", ecolor="#444")
    for place, row in enumerate(rows):
        axes.text(max(1, row["high"]) * 1.05, place, f"{row['ratio']:.2f}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="The peer's CPU time over dtrain's (median and range)",
        xlim=(0.5, 1.6 * max(row["high"] for row in rows)),
    )
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def parse_arguments():
    names = list(contests(Path(), Path()))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--contests", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dtrain-benchmarks"))
    parser.add_argument("--chart", type=Path, help="where to draw the usual cases beside every peer")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ["DTRAIN_CACHE"] = str(arguments.work / "cache")
    os.environ["DTRAIN_TABLES"] = str(arguments.work / "tables")
    missing = import_peers()
    rows = []
    for name, contest in contests(arguments.data, arguments.work).items():
        if name in arguments.contests:
            print(name, file=sys.stderr)
            rows += comparisons(name, contest, measure(contest, arguments.rounds, missing))

    usual = [[row for row in rows if row["work"] == work] for work in HEADLINES]
    print(table([beside_peers[0] for beside_peers in usual if beside_peers]), table(rows), sep="\n\n")
    if arguments.chart:
        chart([row for beside_peers in usual for row in beside_peers], arguments.chart)


if __name__ == "__main__":
    main()
