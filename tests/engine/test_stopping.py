"""When the ranks learn of a signal that comes in the middle of a step."""

from pathlib import Path

import pytest
from support.runs import NETS, run, summary, tiny_flags

STEP = """
import os, signal, time, torch

def step(model, batch):
    loss = torch.nn.functional.cross_entropy(model(batch.images), batch.targets)
    if os.environ["RANK"] == "1":
        time.sleep({seconds})
        if batch.step == 3:  # in the backward pass, when this step's flags have been sent already
            loss.register_hook(lambda gradient: os.kill(os.getpid(), signal.SIGUSR1))
    return {{"loss": loss}}
"""


@pytest.mark.processes
@pytest.mark.parametrize(("seconds", "last_steps"), [(0.6, {4}), (0, {4, 5})], ids=["long", "short"])
def test_a_late_signal_stops_every_rank_at_once_if_steps_are_long_and_within_a_step_otherwise(seconds, last_steps):
    Path("own.py").write_text(STEP.format(seconds=seconds))
    run(2, *tiny_flags(train_step="own.py:step", model=f"{NETS}:plain"))
    assert summary()["status"] == "interrupted"
    assert summary()["step"] in last_steps
