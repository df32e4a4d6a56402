"""Checkpoint files on one disk: which are kept, which is the newest, and what is refused."""

import os
import random

import pytest
import torch

from dtrain.errors import UserError
from dtrain.runs import checkpoint
from dtrain.runs.checkpoint import Checkpoints


def state_at(step):
    """The smallest state that counts as a checkpoint. Its weights all equal `step`."""
    return {"step": step, "model": {"weight": torch.full((64,), float(step))}}


def save_seven_steps(folder):
    """Step 2 is a milestone, step 3 is the best, and the last three are kept."""
    store = Checkpoints(folder, keep_last=3)
    for step in range(1, 8):
        store.save(state_at(step), best=step == 3, milestone=step == 2)
    store.wait()


def test_the_last_few_and_the_milestones_are_kept(tmp_path):
    folder = tmp_path / "checkpoints"
    save_seven_steps(folder)

    steps = {path.name: checkpoint.read(path)["step"] for path in folder.iterdir()}
    assert steps == {
        "best.pt": 3,
        "last.pt": 7,
        "milestone-00000002.pt": 2,
        "step-00000005.pt": 5,
        "step-00000006.pt": 6,
    }


@pytest.mark.parametrize(
    ("damaged", "newest_step"),
    [
        ([], 7),
        (["last"], 6),
        (["last", "step-00000006"], 5),
        (["last", "step-00000006", "step-00000005"], 3),
        (["last", "step-00000006", "step-00000005", "best"], 2),
    ],
)
def test_damaged_files_are_set_aside_for_the_newest_whole_one(tmp_path, damaged, newest_step):
    folder = tmp_path / "checkpoints"
    save_seven_steps(folder)
    for name in damaged:
        os.truncate(folder / f"{name}.pt", 100)

    assert Checkpoints(folder, keep_last=3).newest().step == newest_step
    assert {path.stem for path in folder.glob("*.damaged")} == set(damaged)


def test_training_may_change_the_weights_as_soon_as_save_returns(tmp_path):
    store = Checkpoints(tmp_path / "checkpoints", keep_last=1)
    live = state_at(1)

    store.save(live, best=False, milestone=False)
    live["model"]["weight"].zero_()
    store.wait()

    stored = checkpoint.read(store.folder / "last.pt")
    assert torch.equal(stored["model"]["weight"], torch.ones(64))


@pytest.mark.filterwarnings("ignore:Validating sparse tensor invariants")
def test_a_sparse_tensor_is_saved(tmp_path):
    store = Checkpoints(tmp_path / "checkpoints", keep_last=1)

    store.save(state_at(1) | {"model": {"graph": torch.eye(3).to_sparse()}}, best=False, milestone=False)
    store.wait()

    assert torch.equal(checkpoint.read(store.folder / "last.pt")["model"]["graph"].to_dense(), torch.eye(3))


def test_a_flipped_byte_is_found_or_harmless(tmp_path):
    original = state_at(5) | {"format": checkpoint.FORMAT}
    torch.save(original, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()

    found = 0
    for position in random.Random(0).sample(range(len(data)), 400):
        altered = bytearray(data)
        altered[position] ^= 0x21
        try:
            loaded = checkpoint.parse(bytes(altered), "a.pt")
        except checkpoint.Damaged:
            found += 1
        else:  # the byte was padding, or a part of the zip's headers that nothing reads
            torch.testing.assert_close(loaded, original)
    assert found > 100


class MakesFolderWhenUnpickled:
    def __init__(self, folder):
        self.folder = str(folder)

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_objects_are_not_unpickled(tmp_path):
    evidence = tmp_path / "unpickled"
    torch.save(state_at(1) | {"format": 1, "extra": MakesFolderWhenUnpickled(evidence)}, tmp_path / "a.pt")

    with pytest.raises(UserError, match=r"is intact.*will not unpickle"):
        checkpoint.read(tmp_path / "a.pt")
    assert not evidence.exists()


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    torch.save(state_at(1) | {"format": checkpoint.FORMAT + 1}, tmp_path / "a.pt")

    with pytest.raises(UserError, match="Upgrade dtrain"):
        checkpoint.read(tmp_path / "a.pt")
