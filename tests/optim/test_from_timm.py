"""`--optimizer timm/NAME`."""

import copy

import pytest
import timm.optim
import torch
from support import nets, runs

import dtrain
from dtrain.errors import UserError
from dtrain.optim.optimizers import build_optimizer


def built(model, name, **settings):
    return build_optimizer(model, dtrain.Config(optimizer=f"timm/{name}", **settings), 0.01, set(), None)


@pytest.mark.parametrize("betas", [{}, {"betas": (0.5, 0.6)}], ids=["its own betas", "--betas"])
def test_it_steps_as_timms_class_does(betas):
    ours = nets.plain(3)
    theirs = copy.deepcopy(ours)
    reference = timm.optim.Lion(theirs.parameters(), lr=0.01, weight_decay=0.1, **betas)
    for model, optimizer in [(ours, built(ours, "lion", weight_decay=0.1, **betas)), (theirs, reference)]:
        torch.manual_seed(0)
        for _ in range(5):
            model.zero_grad()
            model(torch.randn(2, 3, 9, 9)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["adan", "lookahead_radam"])
def test_a_run_skips_a_non_finite_step_and_resumes_exactly(name, monkeypatch, tmp_path):
    settings = {"optimizer": f"timm/{name}", "epochs": 2, "max_samples": 32, "batch_size": 4}
    runs.cue(monkeypatch, [2, 0, "nan"])
    unbroken = runs.train(**settings, out="unbroken")
    assert runs.summary("unbroken")["skipped_steps"] == 1
    assert all(parameter.isfinite().all() for parameter in unbroken.model.parameters())

    (tmp_path / "cue-2-0").unlink()
    runs.cue(monkeypatch, [2, 0, "nan"], [9, 0, "SIGTERM"])
    assert runs.train(**settings).status == "interrupted"
    runs.train(**settings)
    runs.assert_same_run("run", "unbroken")


@pytest.mark.filterwarnings("ignore:It is highly recommended")
def test_kron_does_not_draw_from_a_generator_that_differs_between_ranks():
    assert built(nets.plain(3), "kron").deterministic


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "timm/lionn"}, r"Did you mean timm/lion\?"),
        ({"optimizer": "timm/adahessian"}, "second derivatives"),
        ({"optimizer": "timm/adan", "betas": (0.5, 0.6)}, "Leave out --betas"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        runs.train(**settings)
