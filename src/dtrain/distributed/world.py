"""This rank's place among the others, and the few collectives that dtrain needs besides DDP's.

A *rank* is one process of a job, and a *collective* is a call that every rank must make, in the same order. If one
rank skips it, the others wait for ever. `Place` is what the launcher has told a rank, before the ranks have met. Each
method of `World` is a collective.
"""

import hmac
import math
import os
import pickle
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dtrain.distributed import tree
from dtrain.runtime import resources
from dtrain.runtime.logs import track
from dtrain.runtime.slurm_job import is_srun_task

K = TypeVar("K")
T = TypeVar("T")


class Place(NamedTuple):
    """Where a process stands in its job. The default is a process on its own."""

    rank: int = 0
    size: int = 1  # the number of ranks, which torch calls the world size
    local_rank: int = 0  # the number among the ranks on this node
    node: str = "0"  # the same for all ranks on one node


def place_from(env: Mapping[str, str]) -> Place:
    """This process's place, from the variables that torchrun or srun has set in `env`."""
    if "RANK" in env and "WORLD_SIZE" in env:
        return Place(
            rank=int(env["RANK"]),
            size=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", env.get("SLURM_LOCALID", 0))),
            node=env.get("GROUP_RANK") or socket.gethostname(),
        )
    if "SLURM_STEP_NUM_TASKS" in env and is_srun_task(env):
        return Place(
            rank=int(env["SLURM_PROCID"]),
            size=int(env["SLURM_STEP_NUM_TASKS"]),
            local_rank=int(env["SLURM_LOCALID"]),
            node=env["SLURM_NODEID"],
        )
    return Place()


@dataclass(frozen=True)
class World:
    """`World()` is a process on its own, for which every collective returns at once."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks of this node
    local_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    cores: int = field(default_factory=resources.cores)
    # A gloo process group for small messages between hosts. Over NCCL, reading the answer would wait for the GPU.
    control: Any = None

    @property
    def nodes(self) -> int:
        return math.ceil(self.size / self.local_size)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks, on every rank.

        The job's traffic grows with the square of its size, unless the values are shares of a fixed whole.
        """
        return self.broadcast(self.gather(value))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in the order of the ranks, on rank 0. The other ranks get an empty list."""
        if self.control is None:
            return [value]
        return tree.gather(value, self.rank, self.size, self.control)

    def merge(self, own: Mapping[K, T]) -> dict[K, T]:
        """The entries of all ranks' mappings, on every rank. It suits rare findings: most ranks should have none."""
        if not self.any(bool(own)):
            return {}
        return self.broadcast({key: value for of_rank in self.gather(own) for key, value in of_rank.items()})

    def deliver(self, load: Callable[[], T], source: int, is_wanted: bool) -> T | None:
        """What `load` returns on the rank `source`, on each rank that wants it. The others get None.

        `load` is called only on `source`, and only if some rank wants its result.
        """
        wishes = self.merge({self.rank: True} if is_wanted else {})
        if not wishes:
            return None
        box: list[Any] = [None]
        if self.rank == source:
            box = [load()]
            receivers = [rank for rank in wishes if rank != source]
            for rank in track(receivers, len(receivers), "Copying to other nodes"):
                dist.send_object_list(box, dst=rank, group=self.control)
        elif is_wanted:
            dist.recv_object_list(box, src=source, group=self.control)
        return box[0] if is_wanted else None

    def broadcast(self, value: T, source: int = 0) -> T:
        """The value of the rank `source`, on every rank."""
        box: list[Any] = [value if self.rank == source else None]
        if self.control is not None:
            dist.broadcast_object_list(box, source, group=self.control)
        return box[0]

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over the ranks."""
        return self.all_reduce(torch.tensor(numbers, dtype=torch.int64), torch.maximum).tolist()

    def barrier(self) -> None:
        """Wait until every rank has come this far."""
        self.all_reduce_max(0)

    def any(self, flag: bool) -> bool:
        """Whether any rank has set the flag."""
        return self.all_reduce_max(flag) == [1]

    def argmax(self, number: int) -> tuple[int, int]:
        """The first rank that has the highest number, and that number."""
        (highest,) = self.all_reduce_max(number)
        (negated_rank,) = self.all_reduce_max(-self.rank if number == highest else -self.size)
        return -negated_rank, highest

    def all_reduce_sum(self, number: int) -> int:
        return int(self.all_reduce(torch.tensor([number]), torch.add))

    def all_reduce(self, own: Tensor, combine: Callable[[Tensor, Tensor], Tensor] = torch.add) -> Tensor:
        """The ranks' small CPU tensors, combined into one. `own` is left as it is."""
        if self.control is None:
            return own
        return tree.all_reduce(own, combine, self.rank, self.size, self.control)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the tensors, which are on the device, with rank 0's."""
        if self.control is None:
            return
        pairs = [(tensor, tensor.contiguous()) for tensor in tensors]  # NCCL refuses any other layout
        transfers: list[Any] = [dist.broadcast(contiguous, 0, async_op=True) for _, contiguous in pairs]
        for transfer, (tensor, contiguous) in zip(transfers, pairs, strict=True):
            transfer.wait()
            if contiguous is not tensor:
                tensor.detach().copy_(contiguous)


def once_on_each_node(work: Callable[[], T], world: World) -> T:
    """Every rank must call this. The first rank of each node calls `work`, and all of that node's get its result.

    It is for looking at files, which may differ from node to node. The result passes through a temporary file, so it
    costs the network nothing. A rank that finds no such file calls `work` itself: a full disk only costs time, and if
    `work` raises, it does so on each of the node's ranks.

    Args:
        work: It uses no collective, and its result can be pickled. What it logs is logged by the rank that calls it.
        world: The ranks.
    """
    if world.control is None:
        return work()
    # Nobody else can guess the name. It differs between nodes, even if they share their temporary folder.
    place = os.fsencode(f"{socket.gethostname()} {os.getcwd()}")
    name = hmac.digest(world.broadcast(secrets.token_bytes(32)), place, "sha256").hex()[:32]
    path = Path(tempfile.gettempdir(), f"dtrain-{name}")
    results: list[T] = []  # it is empty until this rank has the result, which may itself be None
    failure = None
    try:
        if world.local_rank == 0:
            try:
                results = [work()]
            except Exception as error:  # the others are waiting, so it is raised later
                failure = error
            if results and world.local_size > 1:
                with suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    pickle.dump(results, file)
        world.barrier()  # every node's file has been written
        if world.local_rank != 0:
            with suppress(OSError, EOFError, pickle.UnpicklingError):  # it is missing, or cut by a full disk
                results = pickle.loads(path.read_bytes())
        world.barrier()  # and read
    finally:
        if world.local_rank == 0:
            with suppress(OSError):
                path.unlink()
    if failure:
        raise failure
    return results[0] if results else work()
