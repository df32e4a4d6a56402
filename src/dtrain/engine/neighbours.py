"""`knn_top1`: the accuracy of a vote among each image's nearest training images, by the cosine of their features."""

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrain.distributed.world import World

_NEIGHBOURS = 20
_TEMPERATURE = 0.07  # a neighbour's vote is exp(cosine / temperature)
_QUERIES_AT_ONCE = 1024
_TRAINING_ROWS_AT_ONCE = 32768


def knn_top1(train: tuple[Tensor, Tensor], held_out: tuple[Tensor, Tensor], classes: int, world: World) -> float:
    """Every rank must call this, with its own (features, labels) of both splits. The result is in per cent.

    The held-out features go to all ranks. The training features, which may be millions, stay where they are.
    """
    queries, labels = (torch.cat(parts) for parts in zip(*world.all_gather(held_out), strict=True))
    right = 0
    for some, truth in zip(queries.split(_QUERIES_AT_ONCE), labels.split(_QUERIES_AT_ONCE), strict=True):
        of_ranks = world.gather(_nearest_here(some.to(world.device), *train))
        if world.rank == 0:
            cosines, voters = _nearest(of_ranks)
            votes = torch.zeros(len(some), classes).scatter_add_(1, voters, (cosines / _TEMPERATURE).exp())
            right += int((votes.argmax(1) == truth).sum())
    return world.broadcast(100 * right / len(labels))


def _nearest_here(queries: Tensor, features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    found = []
    for rows, of_rows in zip(features.split(_TRAINING_ROWS_AT_ONCE), labels.split(_TRAINING_ROWS_AT_ONCE), strict=True):
        cosines = F.normalize(queries) @ F.normalize(rows.to(queries)).T
        found.append(_nearest([(cosines, of_rows.to(queries.device).expand_as(cosines))]))
    cosines, voters = _nearest(found)
    return cosines.cpu(), voters.cpu()


def _nearest(candidates: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Of several (cosines, labels), each [queries, candidates], those with the highest cosines."""
    cosines, labels = (torch.cat(parts, dim=1) for parts in zip(*candidates, strict=True))
    highest, places = cosines.topk(min(_NEIGHBOURS, cosines.shape[1]), dim=1)
    return highest, labels.gather(1, places)
