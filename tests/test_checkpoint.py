import os
import random

import pytest
import torch

from dtrain.errors import UserError
from dtrain.runs import checkpoint
from dtrain.runs.checkpoint import Checkpoints


def state(step):
    return {"step": step, "model": {"w": torch.full((64,), float(step))}}


def test_the_last_few_and_the_milestones_are_kept(tmp_path):
    store = Checkpoints(tmp_path / "c", keep_last=3)
    for step in range(1, 8):
        store.save(state(step), best=step == 3, milestone=step == 2)
    store.wait()
    names = ["best.pt", "last.pt", "milestone-00000002.pt", "step-00000005.pt", "step-00000006.pt"]
    assert sorted(os.listdir(tmp_path / "c")) == names
    assert [checkpoint.read(tmp_path / "c" / name)["step"] for name in names] == [3, 7, 2, 5, 6]


def test_training_may_change_the_weights_as_soon_as_save_returns(tmp_path):
    store, live = Checkpoints(tmp_path / "c", 1), state(1)
    store.save(live, False, False)
    live["model"]["w"].zero_()
    store.wait()
    assert checkpoint.read(tmp_path / "c" / "last.pt")["model"]["w"].eq(1).all()


def test_a_flipped_byte_is_found_or_harmless(tmp_path):
    torch.save(state(5) | {"format": 1}, tmp_path / "a.pt")
    data, found = (tmp_path / "a.pt").read_bytes(), 0
    for at in random.Random(0).sample(range(len(data)), 400):
        try:
            loaded = checkpoint.parse(data[:at] + bytes([data[at] ^ 0x21]) + data[at + 1 :], "a")
        except checkpoint.Damaged:
            found += 1
        else:
            torch.testing.assert_close(loaded, state(5) | {"format": 1})
    assert found > 100


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def test_objects_are_not_unpickled_and_newer_formats_are_named(tmp_path):
    torch.save(state(1) | {"format": 1, "x": Trap()}, "a.pt")
    with pytest.raises(checkpoint.Damaged):
        checkpoint.read(tmp_path / "a.pt")
    assert not os.path.exists("sprung")
    torch.save(state(1) | {"format": 2}, "a.pt")
    with pytest.raises(UserError, match="Upgrade dtrain"):
        checkpoint.read(tmp_path / "a.pt")
