"""Which rank a hang is blamed on, given the ranks' answers."""

from types import SimpleNamespace

import torch.distributed as dist

from dtrain.distributed import hang_report
from dtrain.distributed.hang_report import Hang, Whereabouts


def suspects_when(monkeypatch, size, answering, stuck):
    """The ranks in `answering` answer one after another, a second apart on a made-up clock."""
    store, to_come, clock = dist.HashStore(), list(answering), SimpleNamespace(seconds=0)

    def pass_a_second(_):
        clock.seconds += 1
        if to_come:
            rank = to_come.pop(0)
            hang_report.answer(store, rank, Hang(0, None), Whereabouts(rank != stuck, f"rank {rank}'s stack"))

    monkeypatch.setattr(hang_report, "time", SimpleNamespace(monotonic=lambda: clock.seconds, sleep=pass_a_second))
    return hang_report.find_suspects(store, size)


def test_ranks_that_answer_late_are_not_blamed(monkeypatch):
    suspects = suspects_when(monkeypatch, 100, answering=range(100), stuck=3)
    assert suspects.ranks == [3]
    assert suspects.whereabouts == "rank 3's stack"


def test_a_rank_that_never_answers_is_blamed(monkeypatch):
    assert suspects_when(monkeypatch, 4, answering=[0, 1, 3], stuck=None).ranks == [2]


def test_no_rank_stands_out_when_all_wait_for_each_other(monkeypatch):
    assert suspects_when(monkeypatch, 3, answering=range(3), stuck=None).ranks == [0, 1, 2]
