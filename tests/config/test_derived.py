"""A run's config.toml as a recipe: what dtrain derived follows an override, and what the user chose stays."""

import tomllib
from pathlib import Path

import pytest
from support.known_outputs import Numbered, classification
from support.runs import TINY, saved, train
from support.stored import stored_file
from torch import nn

import dtrain
from dtrain.cli import main
from dtrain.config import Config
from dtrain.config.recipes import stored, to_toml
from dtrain.distributed.world import World
from dtrain.runs.dataset import open_for_training
from dtrain.runs.resolve import resolve
from dtrain.runs.trained import find_weights

DATA_FILE = """
from PIL import Image

def three_classes():
    return [(Image.new("RGB", (32, 32)), number % 3) for number in range(12)]

def floats():
    return [(Image.new("RGB", (32, 32)), float(number % 3)) for number in range(12)]
"""


def resolved(**settings):
    config = Config(**{"batch_size": 4, "epochs": 1} | settings)  # which a stored config keeps on other data
    dataset = open_for_training(config, World())
    return resolve(config, dataset.splits["train"], dataset.task, find_weights(config))


@pytest.mark.parametrize(
    ("chosen", "expected"), [({}, 48), ({"eval_image_size": 40}, 40), ({"eval_image_size": 32}, 32)]
)
def test_another_image_size_is_evaluated_at_that_size_unless_the_user_chose_one(chosen, expected):
    Path("size.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Linear):\n"
        "    def __init__(self, num_classes):\n"
        "        super().__init__(3, num_classes)\n"
        "    def forward(self, images):\n"
        "        return 0 * super().forward(images.mean((2, 3))) + images.shape[2]\n"
        "def side(outputs, labels):\n"
        "    return outputs.mean()\n"
    )
    train(model="size.py:Net", metric="size.py:side", steps=1, **chosen)
    main.run(["--recipe", "run/config.toml", "--image-size", "48", "--out", "larger"])
    assert saved("larger")["progress"]["val"]["side"] == expected


@pytest.mark.parametrize(("stored_size", "expected"), [(12, 48), (40, 40)])
def test_so_it_is_with_a_config_that_the_first_release_wrote(stored_size, expected):
    text = stored_file("v1", "runs/shapes/config.toml").decode()
    assert "derived" not in tomllib.loads(text)
    assert tomllib.loads(text)["eval_image_size"] == tomllib.loads(text)["image_size"] == 12
    Path("config.toml").write_text(text.replace("eval_image_size = 12", f"eval_image_size = {stored_size}"))
    assert resolved(recipe="config.toml", image_size=48).eval_image_size == expected


@pytest.mark.parametrize(
    ("first", "override"),
    [
        ({}, {}),
        ({}, {"image_size": 128}),
        ({"augment": "padded-crop", "model": "resnet9"}, {"image_size": 128}),
        ({"image_size": 128}, {"image_size": 32}),
        ({}, {"augment": "none"}),
        ({"flip": True}, {"augment": "none"}),
        ({}, {"optimizer": "adamw"}),
        ({"lr": 0.1}, {"optimizer": "adamw"}),
        ({}, {"channels": 1}),
        ({"normalize": False}, {"normalize": True}),
        ({}, {"model": "inception_v3"}),
        ({}, {"model_args": {"width": 4}}),
        ({}, {"data": "mine.py:three_classes"}),
        ({"num_classes": 10}, {"data": "mine.py:three_classes"}),
        ({}, {"data": "mine.py:floats"}),
        ({"data": "mine.py:floats"}, {"num_classes": 3}),
        ({"data": "mine.py:three_classes"}, {"task": "regression"}),
        ({}, {"pretrained": "base"}),
        ({"pretrained": "base"}, {"pretrained": False}),
        ({"pretrained": "base"}, {"max_upscale": 1.25}),
    ],
    ids=str,
)
def test_an_override_of_a_stored_config_gives_what_the_same_flags_would_from_the_start(first, override):
    Path("mine.py").write_text(DATA_FILE)
    if "pretrained" in first | override:
        train(out="base", steps=1, image_size=48, eval_image_size=56, mean=0.5, std=0.5, interpolation="bicubic")
    Path("config.toml").write_text(to_toml(resolved(**first)))
    assert stored(resolved(recipe="config.toml", **override)) == stored(resolved(**first | override))


def test_an_object_from_python_overrides_a_stored_config_as_its_flag_would():
    train(steps=1, image_size=16)
    _, labels = classification()
    config = Config(recipe="run/config.toml", out="other")
    assert dtrain.train(config, data=Numbered(range(53), labels)).model.head.out_features == 6


def test_a_stored_config_continues_its_own_run():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    settings = TINY | {"model": None, "steps": 1, "out": "run"}
    dtrain.train(Config(**settings), model=model)
    assert dtrain.train(Config(recipe="run/config.toml", out="run"), model=model).steps_now == 0
