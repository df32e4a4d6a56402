"""When the ranks stop, and what they save first."""

from pathlib import Path

import pytest
from support.runs import NETS, run, summary, tiny_flags

STEP = """
import os, signal, torch

def step(model, batch):
    loss = torch.nn.functional.cross_entropy(model(batch.images), batch.targets)
    if os.environ["RANK"] == "1" and batch.step == 3:
        loss.register_hook(lambda gradient: os.kill(os.getpid(), signal.SIGUSR1))
    return {"loss": loss}
"""


@pytest.mark.processes
def test_a_signal_in_one_ranks_backward_pass_stops_every_rank_after_that_step():
    Path("own.py").write_text(STEP)
    run(2, *tiny_flags(train_step="own.py:step", model=f"{NETS}:plain"))
    assert (summary()["status"], summary()["step"]) == ("interrupted", 4)
