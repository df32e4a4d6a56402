"""A user's train step and callbacks keep every promise on three real ranks, with uneven parts of the batch."""

import pytest
import torch
from support.own_steps import plain_loop
from support.runs import NETS, assert_same_run, metrics, run, saved, summary

pytestmark = [pytest.mark.processes, pytest.mark.xdist_group("own-steps")]


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """The folder of one launch of steps_on_ranks.py."""
    folder = tmp_path_factory.mktemp("steps")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        done = run(3, target=[NETS.with_name("steps_on_ranks.py")], ok=False)
    assert summary(folder / "unused-once"), done.stderr
    return folder


def assert_weights(folder, expected):
    torch.testing.assert_close(saved(folder)["model"], expected, atol=2e-6, rtol=1e-4)


def curve(folder, tag):
    return {report["step"]: report[tag] for report in metrics(folder) if tag in report}


@pytest.mark.parametrize("name", ["whole", "pieces", "compiled"])
def test_weights_and_curves_equal_a_plain_loops(launch, name):
    weights, history = plain_loop()
    assert_weights(launch / name, weights)
    for key in ("loss", "penalty"):
        expected = [result[key].item() for result in history]
        assert list(curve(launch / name, f"train/{key}").values()) == pytest.approx(expected, abs=1e-5)


def test_all_ranks_skip_a_step_whose_loss_is_not_finite_on_one(launch):
    assert_weights(launch / "not-finite", plain_loop(skipped=[2])[0])
    assert summary(launch / "not-finite")["skipped_steps"] == 1


def test_a_scalar_is_the_mean_over_the_samples_that_gave_it(launch):
    steps = range(1, 7)
    mean_rank = (0 * 6 + 1 * 6 + 2 * 7) / 19
    assert curve(launch / "scalars", "train/rank") == pytest.approx(dict.fromkeys(steps, mean_rank))
    assert curve(launch / "scalars", "train/of_the_last_rank") == dict.fromkeys(steps, 7)
    assert curve(launch / "scalars", "train/once") == {4: 5}


def test_a_parameter_may_be_unused_in_some_steps(launch):
    assert_weights(launch / "even-steps", plain_loop(with_side=lambda step: step % 2 == 0)[0])


def test_a_parameter_may_be_unused_on_some_ranks(launch):
    assert_weights(launch / "unused-on-one-rank", saved(launch / "no-weight-on-one-rank")["model"])


def test_a_parameter_that_falls_out_of_use_without_notice_ends_the_job_with_a_cure(launch):
    assert summary(launch / "unused-once")["status"] == "failed"
    assert "Keep it in every step's loss, with a weight of 0" in summary(launch / "unused-once")["error"]


def test_only_rank_0_calls_back(launch):
    assert (launch / "callback-ranks.txt").read_text().split() == ["0"] * 6


def test_a_callback_that_runs_the_model_does_not_change_the_run(launch):
    assert_same_run(launch / "watched", launch / "alone")
    assert_same_run(launch / "even-steps-watched", launch / "even-steps")


def test_synchronized_norms_meet_in_every_micro_batch_of_uneven_parts(launch):
    assert summary(launch / "synchronized")["status"] == "finished"
    for rank in range(3):
        samples = (launch / f"samples-in-norm-{rank}.txt").read_text().split()
        # 2 from each rank, and the odd one of 19 at the end of a step. Then the save tries 8 on each rank, twice.
        assert samples[-8:] == ["6", "6", "7"] * 2 + ["24"] * 2
