"""What counts as a hang, and which rank it is blamed on, given the ranks' answers."""

import time
from contextlib import closing
from types import SimpleNamespace

import torch.distributed as dist
from support.runs import wait_until

from dtrain.distributed import hang_report, watchdog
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


def test_the_time_for_which_a_job_was_suspended_is_no_hang(monkeypatch, logged):
    clock = SimpleNamespace(seconds=time.monotonic(), readings=0)

    def read_clock():
        clock.readings += 1
        return clock.seconds

    def let_pass(seconds):
        clock.seconds += seconds
        enough = clock.readings + 5  # so that the watchdog has had a whole look
        wait_until(lambda: clock.readings > enough)

    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=read_clock))
    monkeypatch.setattr(watchdog, "_POLL_SECONDS", 0.005)
    with closing(watchdog.Watchdog(rank=0, size=1, timeout=10)):
        let_pass(3600)
        assert "no progress" not in logged()
        for _ in range(3):
            let_pass(4)
        assert "no progress for 10 s" in logged()
