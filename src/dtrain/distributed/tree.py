"""Small collectives whose *depth*, the longest chain of messages that wait for each other, is logarithmic.

A small message costs the network's latency, whatever it holds, so the depth is the time. gloo's all-reduce goes round
a ring, which is best for large tensors, but among 1,024 ranks is a chain of over 2,000 messages. Here it is 10. gloo's
gather has rank 0 deal with every other rank in turn. Here it deals with 10.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def all_reduce(own: Tensor, combine: Callable[[Tensor, Tensor], Tensor], rank: int, size: int, group: Any) -> Tensor:
    """Every rank must call this. All get the same bits: their CPU tensors, combined by `torch.add` or the like.

    This is *recursive doubling*. Ranks swap their results with a partner 1 rank away, then 2, then 4, so each round
    doubles the number of ranks that a result covers. That needs a power of two. Each rank beyond one hands its tensor
    to a rank within it, and gets the result back.
    """
    power_of_two = 2 ** (size.bit_length() - 1)
    received = torch.empty_like(own)
    if rank >= power_of_two:
        dist.send(own, rank - power_of_two, group)
        dist.recv(received, rank - power_of_two, group)
        return received

    result = own
    rank_beyond = rank + power_of_two
    if rank_beyond < size:
        dist.recv(received, rank_beyond, group)
        result = combine(result, received)
    for distance in _distances(power_of_two):
        partner = rank ^ distance
        sending: Any = dist.isend(result, partner, group)  # `send` would wait for a partner that is sending too
        dist.recv(received, partner, group)
        sending.wait()
        result = combine(result, received)
    if rank_beyond < size:
        dist.send(result, rank_beyond, group)
    return result


def gather(own: T, rank: int, size: int, group: Any) -> list[T]:
    """Every rank must call this. Rank 0 gets all values in the order of the ranks, and the others an empty list.

    In each round, every other one of the ranks that are left hands all that it has to the one before it.
    """
    values = [own]
    for distance in _distances(size):
        if rank & distance:
            dist.send_object_list([values], rank - distance, group)
            return []
        if rank + distance < size:
            box: list[Any] = [None]
            dist.recv_object_list(box, rank + distance, group)
            values += box[0]
    return values


def _distances(size: int) -> list[int]:
    """1, 2, 4 and so on, below `size`."""
    return [2**exponent for exponent in range((size - 1).bit_length())]
