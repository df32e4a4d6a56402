import dataclasses
import pickle
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtrain import Config
from dtrain.config import values
from dtrain.config.recipes import stored, to_toml
from dtrain.config.slurm import minutes
from dtrain.errors import UserError


def test_keywords_override_the_recipe_which_overrides_the_defaults():
    Path("r.toml").write_text("lr = 0.3\nsteps = 7\nbatch-size = 8\nmodel = 'resnet9'\nmodel_args = {width = 4}")
    config = Config(recipe="r.toml", batch_size=16)
    assert (config.lr, config.steps, config.batch_size, config.momentum) == (0.3, 7, 16, 0.9)
    assert Config(recipe="r.toml", epochs=2).steps is None
    assert Config(recipe="r.toml", model="resnet18").model_args == {}
    assert Config(recipe="r.toml", model_args=["depth=2"]).model_args == {"width": 4, "depth": 2}
    assert Config(recipe="r.toml", lr="none").lr is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_recipe_reads_the_same_however_it_was_saved(encoding, newline):
    Path("r.toml").write_bytes(
        f'# caf\u00e9{newline}LR = "0.3"{newline} Image-Size = "8x16" {newline}'.encode(encoding)
    )
    assert Config(recipe="r.toml") == Config(lr=0.3, image_size=(8, 16))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchsize = 3", "Did you mean batch_size"),
        ("[train]\nlr = 1", r"no \[section\]"),
        ("lr = 0,1", "line 1"),
        ("lr = 1\nLR = 2", "set twice"),
        ("epochs = 1.5", "epochs: takes a whole number"),
        ("format = 2", "Upgrade"),
        ("lr = " + "[" * 5000, "is not valid TOML"),
        ("a" + ".a" * 100_000 + " = 1", "is not valid TOML"),
        ("#" * 1_000_001, "over the limit"),
    ],
    ids=range(9),
)
def test_a_bad_recipe_is_refused_by_file_and_cause(text, message):
    Path("r.toml").write_text(text)
    with pytest.raises(UserError, match=f"r.toml.*{message}"):
        Config(recipe="r.toml")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mean": [127.5]}, "--mean 0.5"),
        ({"batch_size": 0}, "--batch-size: must be at least 1"),
        ({"lr": "nan"}, "--lr: takes a number"),
        ({"precision": "int8"}, "auto, fp32, bf16, fp16"),
        ({"image_size": "3x4x5"}, "N or HxW"),
        ({"crop_scale": (1, 0.5)}, "lower value first"),
    ],
)
def test_a_bad_value_names_its_flag_and_the_cure(settings, message):
    with pytest.raises(UserError, match=message):
        Config(**settings)


def test_a_config_remembers_what_was_given_also_in_a_copy():
    config = Config(recipe="cifar10", lr="0.5").overridden(seed=1)
    for same in (config, pickle.loads(pickle.dumps(config)), Config(**config.keywords())):
        assert (same.recipe, same.given, same.epochs) == ("cifar10", {"lr": 0.5, "seed": 1}, 8)


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3),
)


@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(Config)])
def test_any_value_is_refused_clearly_or_survives_toml(name):
    for value in (
        None,
        True,
        -1,
        0,
        1,
        0.5,
        10**400,
        float("inf"),
        "",
        "x",
        "3",
        "1 2",
        [1, 2],
        [[1]],
        ["a=1"],
        {"a": {}},
    ):
        try:
            config = Config(**{name: value})
        except UserError:
            continue
        table = tomllib.loads(to_toml(config))
        assert table.pop("format") == 1
        assert stored(Config(**table)) == stored(config)


@given(anything)
def test_parsers_raise_only_value_errors(value):
    for parse in (values.size, values.byte_count, values.seconds, values.keywords, values.locations, minutes):
        try:
            first = parse(value)
        except (ValueError, OverflowError):
            continue
        assert parse(first) == first


def test_units():
    assert [values.byte_count(text) for text in ("1.5GB", "2 KiB", "3m", 7)] == [1_500_000_000, 2048, 3_000_000, 7]
    assert [values.seconds(text) for text in ("1h30m", "90s", "01:02:03", 2.5)] == [5400, 90, 3723, 2.5]
    assert [minutes(text) for text in (30, "2:30", "02:00:00", "1-2", "1-00:30", "12h")] == [
        30,
        3,
        120,
        1560,
        1470,
        720,
    ]
    assert values.keywords(["a=1", "b=x", "c=false", "d=(1,2)"]) == {"a": 1, "b": "x", "c": False, "d": [1, 2]}
