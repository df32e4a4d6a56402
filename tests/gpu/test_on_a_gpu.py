"""What only a real GPU can show. `make test-gpu` runs these, with every other test that is marked `gpu`."""

import pytest
import torch
import torch.nn.functional as F
from support.runs import train

from dtrain.optim import optimizers


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("optimizer", optimizers.NAMES)
def test_torch_itself_sees_no_wait_between_reports(optimizer, precision, photos):
    watched = []

    def train_step(model, batch):
        if batch.step == 2:  # which no trial step is
            torch.cuda.set_sync_debug_mode("error")
        elif batch.step == 5:
            watched.append(torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("default")
        logits = model(batch.images)
        return {"loss": F.cross_entropy(logits, batch.targets), "logits": logits}

    settings = {"data": photos, "max_samples": None, "image_size": 32, "batch_size": 6, "steps": 7, "log_every": 100}
    settings |= {"mixup": 0.2, "cutmix": 1.0, "random_erase": 0.5, "ema": 0.9, "clip_grad": 1.0}
    try:
        train({"train_step": train_step}, device="cuda", optimizer=optimizer, precision=precision, **settings)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert watched == [2]  # torch's number for "error"
