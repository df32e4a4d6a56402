"""What a rank sends, stats and asks of the store, in simulated jobs of many ranks. It counts, so any machine will do.

    python benchmarks/worlds.py [--ranks 8 128 1024] [--shards 250 2500]

Each job continues a run that has had 200 starts on as many ranks, from a manifest with `--cache encoded`. It takes a
few steps, and then rank 1 hangs.

Ranks 0 and 1 are real processes on one node, which run `dtrain.train` and believe in the whole job. In a collective,
rank 1's message stands for that of every later rank. A third process plays those ranks at the real store, where they
join and answer in the hang with dtrain's own code.

Only calls from Python are counted. That leaves out the gradients, and what gloo and NCCL do to connect the ranks.
A collective counts once, however many ranks pass it on. `agreement.py` measures that.
"""

import argparse
import io
import json
import multiprocessing
import os
import pickle
import shutil
import socket
import sys
import tarfile
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image

import dtrain
from dtrain.data.index.formats import open_source
from dtrain.data.store import first_pass
from dtrain.distributed import gloo_network, hang_report, rendezvous, tree
from dtrain.distributed.world import Place, World
from dtrain.engine.loop import Loop

EARLIER_STARTS = 200
RANKS_ON_NODE = 8  # in the records of those starts
STEPS = 8  # that are counted
HANG_SECONDS = 2
STORE_CALLS = ("add", "append", "check", "compare_set", "get", "multi_get", "multi_set", "set", "wait")
# The watchdog's two calls in each half second. Their number tells only how long the job took.
HEARTBEAT = {("add", "progress"), ("check", "['alarm']")}
PHASES = ("start-up", "step", "hang")
MEASURES = ("collectives", "bytes", "stats", "store calls")


class Tally:
    """One process's counts, by phase and measure."""

    def __init__(self):
        self.phase = "start-up"
        self.counts = defaultdict(Counter)

    def add(self, measure, amount=1):
        self.counts[self.phase][measure] += amount


def wrap(owner, name, wrapper):
    """Replace `owner.name` with a function that calls `wrapper(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *arguments, **options: wrapper(original, *arguments, **options))


def count_stats(tally):
    """Count the stats of files under the current folder, which has the data, the cache and the run."""
    folder = os.getcwd()

    def stat(original, path, **options):
        if not isinstance(path, int) and os.path.abspath(os.fsdecode(path)).startswith(folder):
            tally.add("stats")
        return original(path, **options)

    wrap(os, "stat", stat)
    wrap(os, "lstat", stat)


def count_store_calls(tally):
    def call(name, original, store, key, *arguments):
        if (name, str(key)) not in HEARTBEAT:
            tally.add("store calls")
        return original(store, key, *arguments)

    for name in STORE_CALLS:
        wrap(dist.Store, name, partial(call, name))


def simulate_collectives(tally, size):
    """Run each collective between the two real ranks, and count the bytes that it would hold among `size`."""

    def count(message_bytes):
        tally.add("collectives")
        tally.add("bytes", message_bytes)

    def of_one_tensor(original, tensor, *arguments, **options):
        count(tensor.nbytes)
        return original(tensor, *arguments, **options)

    def all_reduce(original, own, combine, rank, _size, group):
        count(own.nbytes)
        return original(own, combine, rank, 2, group)

    def gather(original, own, rank, _size, group):
        values = original(own, rank, 2, group)
        values += values[1:] * (size - 2)
        count(sum(len(pickle.dumps(value)) for value in values or [own]))
        return values

    def gather_rows(original, own, rank_of_row, world):
        """The images are all alike, so the real ranks' rows can stand for those of the others, however many."""
        shares = world.gather(own)
        return np.resize(np.concatenate(shares), (len(rank_of_row), own.shape[1])) if shares else own[:0]

    for module in (dist, dist.distributed_c10d):  # the collectives of objects look in the second
        for name in ("all_reduce", "broadcast"):
            wrap(module, name, of_one_tensor)
    wrap(tree, "all_reduce", all_reduce)
    wrap(tree, "gather", gather)
    wrap(first_pass, "_gather", gather_rows)
    wrap(
        dist, "init_process_group", lambda original, *words, **options: original(*words, **options | {"world_size": 2})
    )


def train(batch_size, steps):
    config = dtrain.Config(
        data="images.csv",
        cache="encoded",
        cache_in="disk",
        cache_dir="cache",
        out="run",
        image_size=8,
        batch_size=batch_size,
        steps=steps,
        workers=0,
        threads=1,
        device="cpu",
        hang_timeout=0,  # until the hang
    )
    dtrain.train(config, model=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 8 * 8, 2)))


def be_real_rank(rank, size, batch_size):
    """Train until the hang ends this process, and leave its counts in RANK.json."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    tally = Tally()
    count_stats(tally)
    count_store_calls(tally)
    simulate_collectives(tally, size)
    steps_taken = 0

    def step(original, loop, *arguments):
        nonlocal steps_taken
        if steps_taken == 2:  # the first steps still belong to the start
            tally.phase = "step"
        if steps_taken == 2 + STEPS:
            tally.phase = "hang"
            if rank == 1:
                time.sleep(3600)
            loop.watchdog.timeout = HANG_SECONDS  # only here, so that rank 0 is the one to report
        steps_taken += 1
        original(loop, *arguments)

    def leave(original, status):
        Path(f"{rank}.json").write_text(json.dumps(tally.counts))
        original(status)

    wrap(Loop, "step", step)
    wrap(os, "_exit", leave)
    train(batch_size, steps=1000)


def be_other_ranks(size):
    """Play ranks 2 and up, a few at a time, over one connection for each thread."""
    connections = threading.local()

    def open_store(original, place):
        if not hasattr(connections, "store"):
            connections.store = original(place)
        return connections.store

    def join(rank):
        store = rendezvous.connect(Place(rank=rank, size=size), when_connected=lambda store: None)
        with gloo_network.connecting(store, rank, size):
            return store

    wrap(rendezvous, "_open_store", open_store)
    wrap(gloo_network, "_host_of", lambda original, store: None)  # or each would wait for all the rest to join
    with ThreadPoolExecutor(16) as pool:
        store, *_ = pool.map(join, range(2, size))

    store.wait(["alarm"])
    waiting = hang_report.Whereabouts(waits_for_ranks=True, text="")
    for rank in range(2, size):
        hang_report.answer(store, rank, hang_report.declare(store, rank, run_folder=None), waiting)


def in_processes(*jobs):
    """Call each job in a process of its own, and wait for all. Returns what they printed."""
    log = Path("log.txt")
    log.write_text("")

    def quietly(job):
        with log.open("a") as file:
            os.dup2(file.fileno(), sys.stdout.fileno())
            os.dup2(file.fileno(), sys.stderr.fileno())
        job()

    processes = [multiprocessing.get_context("fork").Process(target=quietly, args=(job,)) for job in jobs]
    for process in processes:
        process.start()
    processes[0].join()
    for process in processes[1:]:
        process.join(30)  # if the first has failed, they may wait for ever
        process.kill()
    return log.read_text()


def write_images(count):
    Path("images").mkdir()
    picture = io.BytesIO()
    Image.new("RGB", (8, 8), "teal").save(picture, "PNG")
    for number in range(count):
        Path(f"images/{number}.png").write_bytes(picture.getvalue())
    rows = "".join(f"images/{number}.png,class{number % 2}\n" for number in range(count))
    Path("images.csv").write_text(f"path,label\n{rows}")


def lay_out_run(size):
    """Make the folder `run` a copy of `first-start` that has had many starts on `size` ranks."""
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree("first-start", "run")
    summary = json.loads(Path("run/summary.json").read_text())
    nodes = [f"gpu-node-{number:04}.cluster.example" for number in range(size // RANKS_ON_NODE)]
    summary["starts"] = [summary["starts"][0] | {"hosts": nodes, "world_size": size}] * EARLIER_STARTS
    Path("run/summary.json").write_text(json.dumps(summary))


def count_in_job(size, batch_size):
    """The counts of ranks 0 and 1, as `counts[rank][phase][measure]`."""
    lay_out_run(size)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]), GLOO_SOCKET_IFNAME="lo")
    real_ranks = [partial(be_real_rank, rank, size, batch_size) for rank in (0, 1)]
    said = in_processes(*real_ranks, partial(be_other_ranks, size))
    if "error: rank 1 made no progress" not in said:
        sys.exit(f"The job of {size} ranks did not end by naming rank 1:\n{said[-4000:]}")
    counts = [defaultdict(dict, json.loads(Path(f"{rank}.json").read_text())) for rank in (0, 1)]
    for of_rank in counts:
        of_rank["step"] = {measure: total / STEPS for measure, total in of_rank["step"].items()}
    return counts


def count_in_jobs(sizes):
    """`count_in_job` for each size. All have the same data and batch, and continue from the same checkpoint."""
    batch_size = max(sizes)
    write_images(batch_size * (STEPS + 4))  # no epoch ends
    said = in_processes(partial(train, batch_size, steps=1))
    if not Path("run/checkpoints/last.pt").exists():
        sys.exit(f"The first start failed:\n{said}")
    os.rename("run", "first-start")
    return {size: count_in_job(size, batch_size) for size in sizes}


def open_shards(count):
    """The CPU seconds and the stats that it takes to open so many shards, without an index and with an empty cache."""
    folder = Path(f"shards-{count}")
    folder.mkdir()
    for number in range(count):
        with tarfile.open(folder / f"{number:05}.tar", "w") as archive:
            for extension in ("jpg", "cls"):  # the image is never read
                member = tarfile.TarInfo(f"{number}.{extension}")
                member.size = 1
                archive.addfile(member, io.BytesIO(b"0"))

    def measure():
        tally = Tally()
        count_stats(tally)
        began = time.process_time()
        open_source(str(folder), "--data", dtrain.Config(cache_dir=f"cache-{count}"), World())
        print(json.dumps([time.process_time() - began, tally.counts[tally.phase]["stats"]]))

    return json.loads(in_processes(measure).splitlines()[-1])


def print_jobs(counts_by_size):
    sizes = " | ".join(f"{size:,} ranks" for size in counts_by_size)
    print(f"| Rank | When | What | {sizes} |\n|---|---|---|{'--:|' * len(counts_by_size)}")
    for rank in (1, 0):
        for phase in PHASES:
            for measure in MEASURES:
                row = [counts[rank][phase].get(measure, 0) for counts in counts_by_size.values()]
                if any(row):
                    print(f"| {rank} | {phase} | {measure} | {' | '.join(f'{count:,.0f}' for count in row)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 128, 1024], help="the jobs' sizes")
    parser.add_argument("--shards", type=int, nargs="*", default=[250, 2500], help="how many shards to open")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        if arguments.ranks:
            print_jobs(count_in_jobs(arguments.ranks))
        if arguments.shards:
            print("\n| Shards | CPU seconds to open | Stats |\n|--:|--:|--:|", flush=True)
        for count in arguments.shards:
            seconds, stats = open_shards(count)
            print(f"| {count:,} | {seconds:.2f} | {stats:,} |", flush=True)


if __name__ == "__main__":
    main()
