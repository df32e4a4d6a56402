"""How long the ranks wait for each other's small messages, on a slow network. Run nothing else meanwhile.

    python benchmarks/agreement.py [--ranks 2 4 8 16 32] [--delay-ms 20]

The ranks are real processes, joined by gloo over TCP. Whatever they write to a socket is sent a fixed delay later,
so that the network decides the time, and not the few cores that they share. That needs Linux and a C compiler.

    step       what `Coordinator.fetch` adds to each step, and to each batch of a validation
    report     the curves' averages and the comparison of the ranks' paces, every `--log-every` steps
    gloo       `dist.all_reduce` of a step's flags, which goes round a ring

The gradients are left out, because on GPUs they do not travel by gloo.
"""

import argparse
import ctypes
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import dtrain
from dtrain.distributed.world import World
from dtrain.engine.progress import Curves
from dtrain.engine.stopping import Coordinator, Flags
from dtrain.engine.stragglers import StragglerWatch
from dtrain.runtime.signals import StopFlag

# A thread does the waiting. A writer that slept would hold gloo's lock, on which gloo's reading thread then spins.
DELAYED_WRITES = """
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

struct packet { int socket; struct timespec due; size_t size; char bytes[]; };
static long delay_ns;
static int line[2];  /* a pipe, as the queue of the packets that are under way */

static void *deliver(void *unused) {
    struct packet *packet;
    while (read(line[0], &packet, sizeof packet) == sizeof packet) {
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &packet->due, NULL);
        if (write(packet->socket, packet->bytes, packet->size) != packet->size) abort();
        free(packet);
    }
    return NULL;
}

void start_delaying(int microseconds) {
    pthread_t thread;
    if (pipe(line) || pthread_create(&thread, NULL, deliver, NULL)) abort();
    delay_ns = 1000L * microseconds;
}

ssize_t writev(int socket, const struct iovec *parts, int count) {
    if (!delay_ns) return syscall(SYS_writev, socket, parts, count);
    size_t size = 0;
    for (int i = 0; i < count; i++) size += parts[i].iov_len;
    struct packet *packet = calloc(1, sizeof *packet + size);
    packet->socket = socket;
    for (int i = 0; i < count; i++) {
        memcpy(packet->bytes + packet->size, parts[i].iov_base, parts[i].iov_len);
        packet->size += parts[i].iov_len;
    }
    clock_gettime(CLOCK_MONOTONIC, &packet->due);
    long nanoseconds = packet->due.tv_nsec + delay_ns;
    packet->due.tv_sec += nanoseconds / 1000000000;
    packet->due.tv_nsec = nanoseconds % 1000000000;
    return write(line[1], &packet, sizeof packet) == sizeof packet ? size : -1;
}
"""
LIBRARY = "delayed_writes.so"
REPEATS = 5
FORK = multiprocessing.get_context("fork")


def run_with_delayed_writes():
    """Run this script again, with the library that delays writes in front of the C library."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, LIBRARY)
        compiler = ["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-", "-pthread"]
        subprocess.run(compiler, input=DELAYED_WRITES, text=True, check=True)
        variables = os.environ | {"LD_PRELOAD": str(library), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.run([sys.executable, *sys.argv], env=variables).returncode


def exchanges(world):
    """What is timed, by its name."""
    coordinator = Coordinator(dtrain.Config(), world, StopFlag(), time.monotonic())
    curves, stragglers = Curves(), StragglerWatch(world)

    def report():
        for _ in range(10):  # the fewest steps that are compared
            stragglers.note_batch(samples=1, micro_batches=1, data_wait=0)
            stragglers.note_end_of_forward()
        curves.add({"train/loss": torch.tensor(1.0)}, samples=torch.tensor(1))
        curves.close_window(world, epoch_ends=False)
        stragglers.compare(step_seconds=1)

    return {
        "step": lambda: coordinator.fetch(stream=None, step=None, mind_time_budget=True),
        "report": report,
        "gloo": lambda: dist.all_reduce(torch.tensor(Flags()), dist.ReduceOp.MAX),
    }


def be_rank(rank, size, store, delay_ms, together, results):
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size)
    ctypes.CDLL(None).start_delaying(round(1000 * delay_ms))
    seconds = {}
    for name, exchange in exchanges(World(rank=rank, size=size, control=dist.group.WORLD)).items():
        for _ in range(REPEATS):
            together.wait()
            began = time.perf_counter()
            exchange()
            seconds.setdefault(name, []).append(time.perf_counter() - began)
    results.put(seconds)
    together.wait()
    dist.destroy_process_group()


def measure(size, delay_ms):
    """For each exchange, the milliseconds of the rank that waits longest, as the median over the repeats."""
    together, results = FORK.Barrier(size), FORK.Queue()
    with tempfile.TemporaryDirectory() as folder:
        shared = (size, Path(folder, "store"), delay_ms, together, results)
        ranks = [FORK.Process(target=be_rank, args=(rank, *shared), daemon=True) for rank in range(size)]
        for process in ranks:
            process.start()
        of_ranks = [results.get(timeout=300) for _ in ranks]
        for process in ranks:
            process.join()
    longest = {name: map(max, *(seconds[name] for seconds in of_ranks)) for name in of_ranks[0]}
    return {name: 1000 * statistics.median(seconds) for name, seconds in longest.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16, 32], help="the jobs' sizes, from 2")
    parser.add_argument("--delay-ms", type=float, default=20, help="of each packet")
    arguments = parser.parse_args()
    if LIBRARY not in os.environ.get("LD_PRELOAD", ""):
        sys.exit(run_with_delayed_writes())
    print("| Ranks | A step (ms) | A report (ms) | gloo's all-reduce (ms) | gloo / a step |\n|--:|--:|--:|--:|--:|")
    for size in arguments.ranks:
        step, report, gloo = measure(size, arguments.delay_ms).values()
        print(f"| {size} | {step:.0f} | {report:.0f} | {gloo:.0f} | {gloo / step:.1f} |", flush=True)


if __name__ == "__main__":
    main()
