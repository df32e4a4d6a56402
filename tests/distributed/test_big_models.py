"""The sharded optimizer, the automatic micro-batch and a step's collectives, on real ranks.

Three launches of support/big_models.py train all the runs, since starting ranks takes longer than these runs do.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from support import big_models
from support.runs import metrics, run, saved, summary

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("big-models")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("big")
    with chdir(root):
        run(4, "first_on_four_ranks", target=[big_models.__file__], ok=False)
        for copy in ("stopped", "origin", "one-sharded", "one-plain", "three-sharded", "three-plain"):
            shutil.copytree("signalled", copy)
        shutil.copytree("killed", "just-killed")
        run(4, "again_on_four_ranks", target=[big_models.__file__])
        run(3, "on_three_ranks", target=[big_models.__file__])
    return root


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def noted(name, ranks):
    return [json.loads(Path(f"{name}-{rank}.json").read_text()) for rank in range(ranks)]


def assert_same_state(run, reference, tolerance=0):
    ours, theirs = saved(run), saved(reference)
    assert summary(run)["status"] == "finished"
    for name in ("step", "model", "ema"):
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=tolerance)
    assert theirs["optimizer"]["state"]
    torch.testing.assert_close(
        ours["optimizer"]["state"], theirs["optimizer"]["state"], rtol=0, atol=tolerance, check_stride=True
    )
    assert ours["optimizer"]["param_groups"] == theirs["optimizer"]["param_groups"]


@pytest.mark.parametrize("run", ["sharded", "killed"])
def test_each_of_four_ranks_holds_about_a_quarter_of_adamws_state(run):
    whole = noted("plain-bytes", 4)[0]
    assert whole >= 2 * sum(parameter.nbytes for parameter in big_models.deep_net().parameters())
    parts = noted(f"{run}-bytes", 4)
    assert sum(parts) == whole
    assert all(0.2 < part / whole < 0.3 for part in parts)


def test_sharding_changes_no_bit_under_clipping_accumulation_a_skipped_step_an_average_and_layer_decay():
    assert_same_state("sharded", "plain")
    assert metrics("sharded") == metrics("plain")
    state = saved("sharded")
    assert {float(entries["step"]) for entries in state["optimizer"]["state"].values()} == {7}  # of 8
    assert len({group["lr"] for group in state["optimizer"]["param_groups"]}) > 5
    assert metrics("sharded")[0]["train/grad_norm"] > big_models.SHARDED["clip_grad"]


def test_ranks_with_empty_shards_skip_a_step_with_the_others():
    assert_same_state("sgd-True", "sgd-False")


def test_muon_can_be_sharded():
    assert_same_state("muon-True", "muon-False", tolerance=1e-6)  # it multiplies matrices of one shape in one batch


def test_a_killed_run_ends_bit_identical():
    assert 0 < saved("just-killed")["step"] < 8
    assert_same_state("killed", "plain")


def test_a_stop_signal_saves_the_moments_of_that_step():
    state = saved("stopped")
    assert summary("stopped")["status"] == "interrupted"
    assert {float(entries["step"]) for entries in state["optimizer"]["state"].values()} == {state["step"] - 1}
    assert_same_state("signalled", "plain")


@pytest.mark.parametrize("ranks", ["one", "three"])
def test_a_run_of_four_ranks_continues_on_fewer_with_or_without_sharding(ranks):
    if ranks == "one":
        assert big_models.train_deep_net("one-sharded").steps_now == 8 - saved("stopped")["step"]
        big_models.train_deep_net("one-plain", shard_optimizer=False)
    assert len(summary(f"{ranks}-sharded")["starts"]) == 2
    assert_same_state(f"{ranks}-sharded", f"{ranks}-plain")
    assert_same_state(f"{ranks}-sharded", "plain", tolerance=1e-4)


def test_a_branch_takes_the_moments_into_its_shards():
    assert_same_state("branch-sharded", "branch-plain")
    assert {float(entries["step"]) for entries in saved("branch-sharded")["optimizer"]["state"].values()} == {7}


def test_all_ranks_take_the_micro_batch_that_fits_the_smallest_and_get_the_weights_of_that_size():
    assert saved("auto")["numerics"]["micro_batch_size"] == 5
    assert_same_state("auto", "five")


def test_no_rank_waits_in_a_synchronized_norm_for_one_that_ran_out_of_memory():
    assert summary("synchronized")["status"] == "finished"
    assert saved("synchronized")["numerics"]["micro_batch_size"] == 8


@pytest.mark.parametrize("norm", ["BatchNorm2d", "Centred"])
def test_resuming_is_exact_whether_or_not_training_reads_the_buffers(norm):
    assert len(summary(f"{norm}-resumed")["starts"]) == 2
    assert_same_state(f"{norm}-resumed", f"{norm}-unbroken")


def collectives(counts):
    return {name.split(".")[1]: count for name, count in counts.items() if name.startswith("c10d.")}


def test_a_step_sends_its_gradients_once_and_its_buffers_only_if_training_reads_them():
    for counts in noted("counts", 3):
        assert collectives(counts["whole"]) == collectives(counts["micro-batches"]) == {"allreduce_": 1}
        assert collectives(counts["centred"]) == {"allreduce_": 1, "broadcast_": 2}  # floats and counts
        assert collectives(counts["sharded"]) == {"allreduce_": 1, "broadcast_": 8}  # one for each parameter


def test_a_step_copies_no_buffer_one_by_one():
    buffers = len(list(big_models.conv_net().buffers()))
    for counts in noted("counts", 3):
        assert counts["centred"]["aten.copy_.default"] - counts["whole"].get("aten.copy_.default", 0) == buffers
