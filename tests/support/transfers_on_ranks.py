"""A script that forks three ranks, which send each other things and write what they got to got-RANK.json."""

import json
import multiprocessing
import resource
from pathlib import Path

import torch
import torch.distributed as dist

from dtrain.distributed.state_transfer import broadcast_state
from dtrain.distributed.world import World

LARGE = 20_000_000  # floats


def small_state():
    return {
        "weight": torch.arange(24.0).view(2, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "optimizer": [torch.tensor(3), torch.empty(0), torch.arange(8, dtype=torch.bfloat16)[2:5]],
        "step": 5,
    }


def peak_bytes():
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def be_rank(rank):
    dist.init_process_group("gloo", init_method=Path("store").absolute().as_uri(), rank=rank, world_size=3)
    world = World(rank=rank, size=3, control=dist.group.WORLD)
    got = {
        "argmax": world.argmax([3, 7, 7][rank]),
        "merged": world.merge([{}, {"one": 1}, {"two": 2}][rank]),
        "gathered": world.gather("x" * rank),
        "delivered": world.deliver(lambda: f"rank {rank}'s file", source=1, is_wanted=rank == 2),
        "sum": world.all_reduce(torch.tensor([1, 10**rank])).tolist(),
    }
    whole = torch.full((2, 2), rank)
    world.broadcast_tensors([whole[:, 1]])
    got["after a column's broadcast"] = whole.tolist()

    state = broadcast_state(small_state() if rank == 1 else None, 1, world)
    got["state is equal"] = repr(state) == repr(small_state())
    got["strides"] = state["weight"].stride()

    before = peak_bytes()
    state = broadcast_state({"weight": torch.ones(LARGE)} if rank == 1 else None, 1, world)
    got["growth in states"] = (peak_bytes() - before) / state["weight"].nbytes
    Path(f"got-{rank}.json").write_text(json.dumps(got))
    dist.barrier()
    dist.destroy_process_group()


ranks = [multiprocessing.get_context("fork").Process(target=be_rank, args=(rank,)) for rank in range(3)]
for process in ranks:
    process.start()
for process in ranks:
    process.join()
