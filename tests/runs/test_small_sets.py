"""The batch, rate and length that a run from scratch gets by default."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dtrain
from dtrain.data.sources.arrays import ArraySource
from dtrain.runs.resolve import resolve
from dtrain.tasks.classification import Classification


def decided(samples, **settings):
    source = ArraySource("a", np.zeros((samples, 2, 2, 3), np.uint8), np.arange(samples) % 2, ["a", "b"])
    config = resolve(dtrain.Config(**settings), source, Classification(2))
    return config.batch_size, config.lr, config.epochs


@pytest.mark.parametrize(
    ("samples", "settings", "expected"),
    [
        (500, {}, (32, 0.0125, 27)),
        (500, {"lr": 0.5, "epochs": 3}, (32, 0.5, 3)),
        (500, {"batch_size": 50}, (50, 0.1, 40)),
        (10, {}, (10, 0.003906, 100)),
        (3072, {}, (256, 0.1, 10)),
    ],
)
def test_a_small_set_gets_a_smaller_batch_and_more_epochs_unless_flags_say(samples, settings, expected):
    assert decided(samples, **settings) == expected


def test_a_recipe_keeps_its_values():
    recipe = dtrain.Config(recipe="resnet18")
    assert decided(500, recipe="resnet18") == (recipe.batch_size, recipe.lr, recipe.epochs)


@given(st.integers(64, 3071))
def test_any_small_set_gets_hundreds_of_steps(samples):
    batch_size, _, epochs = decided(samples)
    assert 400 <= samples // batch_size * epochs < 430
