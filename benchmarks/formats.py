"""The loader's speed from Parquet and from zip files beside tar shards, and a worker's memory with large row groups.

    python benchmarks/formats.py DATA

DATA holds photos/CLASS/*.JPEG. The files that are made from it take 2.6 GB in --work, and are kept for the next run.
"""

import argparse
import itertools
import shutil
import subprocess
import tempfile
import threading
import time
import zipfile
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import samples
import torch
from measuring import compared, interleaved, spread

import dtrain

BATCH, WORKERS = 64, 2
TIMED, DRAIN = 10, 4  # batches, after enough of them to empty what a loader had read ahead
ROW_GROUP_BYTES = 100e6
TARGET_RATIO, TARGET_MEMORY = 0.9, 500e6


def parquet(photos, folder, compression):
    """Two files with row groups of 100 MB. pyarrow makes each group one page, which is the most to hold at once."""
    if not folder.exists():
        paths = sorted(photos.glob("*/*"))
        rows = round(ROW_GROUP_BYTES * len(paths) / sum(path.stat().st_size for path in paths))
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        for number in range(2):
            part = paths[number::2]
            images = [{"bytes": path.read_bytes(), "path": str(path.relative_to(photos))} for path in part]
            table = pa.table({"image": images, "label": [path.parent.name for path in part]})
            file = unfinished / f"train-{number:05}-of-00002.parquet"
            pq.write_table(table, file, row_group_size=rows, compression=compression, use_dictionary=False)
        unfinished.rename(folder)
        pa.default_memory_pool().release_unused()
    return folder


def zipped(photos, file, method):
    if not file.exists():
        with zipfile.ZipFile(unfinished := file.with_suffix(".part"), "w", method) as archive:
            for path in sorted(photos.glob("*/*")):
                archive.write(path, path.relative_to(photos))
        unfinished.rename(file)
    return file


def zipped_by_command(photos, file):
    """`zip -r` deflates more of a JPEG's blocks than zlib does, so its files are the slowest to read."""
    if not file.exists():
        subprocess.run(["zip", "-qr", file, "."], cwd=photos, check=True)
    return file


class Contender:
    """A loader with its workers. Its first batches find the images in every file, and its memory is watched then."""

    def __init__(self, data, cache):
        self._others = set(psutil.Process().children())
        settings = {"workers": WORKERS, "worker_type": "processes", "image_size": 224, "shuffle": "full"}
        loader = dtrain.Loader(data, BATCH, dtype=torch.uint8, device="cpu", read_ahead=0, cache_dir=cache, **settings)
        self._batches = (batch for _ in itertools.count() for batch in loader)
        self.peak_memory = 0
        done = threading.Event()
        watcher = threading.Thread(target=self._watch_memory, args=(done,))
        watcher.start()
        self._take(DRAIN)
        done.set()
        watcher.join()
        self._workers = self._new_processes()

    def _new_processes(self):
        return [child for child in psutil.Process().children() if child not in self._others]

    def _watch_memory(self, done):
        while not done.wait(0.02):
            self._note_memory(self._new_processes())

    def _note_memory(self, workers):
        self.peak_memory = max([self.peak_memory, *(worker.memory_full_info().uss for worker in workers)])

    def _take(self, count):
        return sum(len(images) for images, _ in itertools.islice(self._batches, count))

    def _cpu_seconds(self):
        """Those of the workers and of this process, once the workers have finished reading ahead."""
        time.sleep(0.05)
        while any(worker.status() == psutil.STATUS_RUNNING for worker in self._workers):
            time.sleep(0.05)
        return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in self._workers)

    def __call__(self):
        """Images for each second of CPU time, and for each second on the clock."""
        cpu_began = self._cpu_seconds()
        drained = self._take(DRAIN)
        began = time.perf_counter()
        timed = self._take(TIMED)
        elapsed = time.perf_counter() - began
        cpu_elapsed = self._cpu_seconds() - cpu_began
        self._note_memory(self._workers)
        return (drained + timed) / cpu_elapsed, timed / elapsed


def ratio(ours, theirs):
    row = compared("", "", ours, theirs)
    missed = ", missed" if row["ratio"] < TARGET_RATIO else ""
    return f"{row['ours']:,.0f} | {spread(row)}{missed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dtrain-benchmarks"))
    arguments = parser.parse_args()
    (work := arguments.work.absolute()).mkdir(parents=True, exist_ok=True)
    photos = samples.many_photos(arguments.data.absolute(), work)
    forms = {
        "tar shards": samples.shards(lambda: photos, work / "many-shards", samples_in_shard=500),
        "Parquet": parquet(photos, work / "parquet", "none"),
        "Parquet, Snappy": parquet(photos, work / "parquet-snappy", "snappy"),
        "zip, stored": zipped(photos, work / "stored.zip", zipfile.ZIP_STORED),
        "zip, deflated by zlib": zipped(photos, work / "zlib.zip", zipfile.ZIP_DEFLATED),
    }
    if shutil.which("zip"):
        forms["zip, deflated by `zip -r`"] = zipped_by_command(photos, work / "command.zip")

    with tempfile.TemporaryDirectory(dir=work) as cache:  # empty, so that the workers must go through the files
        contenders = {name: Contender(data, cache) for name, data in forms.items()}
        results = interleaved(contenders, arguments.rounds)
    cpu_of_shards, wall_of_shards = zip(*results["tar shards"], strict=True)
    print("| Data | Images a CPU-second | Ratio (range) | Images a second | Ratio (range) | A worker's peak memory |")
    print("|---|--:|---|--:|---|--:|")
    for name, rounds in results.items():
        cpu, wall = zip(*rounds, strict=True)
        peak = contenders[name].peak_memory
        memory = f"{peak / 1e6:.0f} MB" + (", missed" if peak >= TARGET_MEMORY else "")
        print(f"| {name} | {ratio(cpu, cpu_of_shards)} | {ratio(wall, wall_of_shards)} | {memory} |")


if __name__ == "__main__":
    main()
