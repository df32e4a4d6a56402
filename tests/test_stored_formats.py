"""What released versions stored must open and resume. The fixtures are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.runs import curve, metrics, saved

import dtrain
from dtrain.commands.replay import replay

FIXTURES = Path(__file__).parent / "fixtures"
DATA = {"folder": "images", "shards": "shards", "manifest": "ages.csv", "shapes": "shapes"}


@pytest.fixture(autouse=True, params=sorted(path.name for path in FIXTURES.iterdir()))
def version(request, own_folder):
    shutil.copytree(FIXTURES / request.param, ".", dirs_exist_ok=True)


@pytest.mark.parametrize("name", DATA)
def test_a_stored_run_draws_the_same_batches_and_resumes(name):
    run, expected = f"runs/{name}", torch.load(f"expected/{name}.pt", weights_only=True)
    batch = replay(run, 6, None, data=DATA[name])
    assert batch.pop("keys") == expected["batch"].pop("keys")
    # Another CPU or library version may round a pixel the other way.
    assert (batch.pop("images").float() - expected["batch"].pop("images")).abs().mean() < 0.5
    torch.testing.assert_close(batch, expected["batch"])
    moved = {"data": DATA[name], "model": "net.py:net", "out": run, "device": "cpu"}
    result = dtrain.train(dtrain.Config(recipe=f"{run}/config.toml", **moved))
    assert (result.status, result.steps_now) == ("finished", result.step - 3)
    torch.testing.assert_close(saved(run)["model"], expected["model"], atol=5e-3, rtol=0)
    assert curve(run, "train/loss") == [line["step"] for line in metrics(run)]


def test_a_stored_loader_state_continues():
    expected, loader = json.loads(Path("expected/loader.json").read_text()), dtrain.Loader("shards", 6, image_size=12)
    loader.load_state_dict(expected["state"])
    assert [labels.tolist() for _, labels in loader] == expected["labels"]
