"""Programs and scripts written for dtrain 0.1.0 keep working: nothing that it offered is gone. Additions are free.

interface.json lists what that release offered. make_interface.py, beside it, says how it was written.
"""

import argparse
import dataclasses
import inspect
import json
from pathlib import Path

import pytest
from torch.utils.data import DistributedSampler

import dtrain
from dtrain.cli import main

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "v1-release" / "interface.json").read_text())
REQUIRED_FLAGS = {"replay": ["--step", "1"]}


class Parsed(BaseException):
    """Ends a command once its words are parsed, before it does any work."""


@pytest.fixture
def parser_of(monkeypatch):
    """A function from a command's name to the argparse parser that the command reads its words with."""

    def stop(parser, *args, **kwargs):
        raise Parsed(parser)

    def find(command):
        with monkeypatch.context() as patch, pytest.raises(Parsed) as stopped:
            patch.setattr(argparse.ArgumentParser, "parse_known_args", stop)
            main.run([command])
        return stopped.value.args[0]

    return find


def as_json(value):
    return json.loads(json.dumps(value))


def assert_accepts_released_calls(function, released):
    """Each released parameter keeps its name, its position and its default, and any new one is optional."""
    parameters = inspect.signature(function).parameters
    kinds = [parameter.kind.name for parameter in parameters.values()]
    for position, old in enumerate(released):
        name = old["name"]
        if old["kind"].startswith("VAR_"):
            assert old["kind"] in kinds, name
            continue
        assert name in parameters
        assert parameters[name].kind.name in ("POSITIONAL_OR_KEYWORD", old["kind"]), name
        if old["kind"] == "POSITIONAL_OR_KEYWORD":
            assert list(parameters).index(name) == position, name
        if old["default"] is not None:
            assert repr(parameters[name].default) == old["default"], name
    for name in parameters.keys() - {old["name"] for old in released}:
        new = parameters[name]
        assert new.default is not new.empty or new.kind.name.startswith("VAR_"), f"{name} is new, and required"


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_released_flag_takes_the_words_that_it_took(command, parser_of):
    parser, released = parser_of(command), RELEASED["commands"][command]
    required = [positional["name"] for positional in released["positionals"] if positional["required"]]
    start = [*required, *REQUIRED_FLAGS.get(command, [])]
    without_the_flag, left_over = parser.parse_known_args(start)
    assert left_over == []
    for flag, samples in released["flags"].items():
        for sample in samples:
            parsed, left_over = parser.parse_known_args([*start, flag, *sample.split()])
            assert left_over == [], flag
            if flag not in start:
                assert parsed != without_the_flag, flag


@pytest.mark.parametrize("command", [name for name, parts in RELEASED["commands"].items() if parts["positionals"]])
def test_every_released_positional_argument_is_taken(command, parser_of):
    names = [positional["name"] for positional in RELEASED["commands"][command]["positionals"]]
    parsed, left_over = parser_of(command).parse_known_args([*names, *REQUIRED_FLAGS.get(command, [])])
    assert left_over == []
    for name in names:
        assert name in vars(parsed).values()


@pytest.mark.parametrize("flag", [["--metric", "mine.py:f"], ["--label-field", "kind"]])
def test_a_run_may_follow_a_flag_that_took_one_value(flag):
    with pytest.raises(ValueError, match="absent-run is neither a checkpoint nor a run"):
        main.run(["eval", *flag, "absent-run"])


def test_every_released_setting_keeps_its_default():
    config = dtrain.Config()
    defaults = {name: as_json(getattr(config, name)) for name in RELEASED["config"]}
    assert defaults == {name: setting["default"] for name, setting in RELEASED["config"].items()}


def test_every_released_setting_reads_its_values_as_it_did():
    for name, setting in RELEASED["config"].items():
        for given, read_back in setting["accepts"]:
            assert as_json(getattr(dtrain.Config(**{name: given}), name)) == read_back, name
            assert as_json(getattr(dtrain.Config(**{name: read_back}), name)) == read_back, name


def test_a_config_is_still_a_dataclass_of_its_settings():
    config = dataclasses.replace(dtrain.Config(lr=0.5), epochs=3)
    assert config == dtrain.Config(lr=0.5, epochs=3)
    assert dataclasses.asdict(config).keys() >= RELEASED["config"].keys()
    assert dtrain.Config(**dataclasses.asdict(config)) == config


@pytest.mark.parametrize("recipe", RELEASED["commands"]["train"]["flags"]["--recipe"])
def test_every_released_recipe_opens(recipe):
    assert dtrain.Config(recipe=recipe) != dtrain.Config()


@pytest.mark.parametrize("name", RELEASED["callables"])
def test_every_released_function_and_class_accepts_the_calls_that_it_did(name):
    assert name in dtrain.__all__
    assert_accepts_released_calls(getattr(dtrain, name), RELEASED["callables"][name])


@pytest.fixture(scope="module")
def public_objects(tmp_path_factory):
    """One of each kind of object that the API hands out, under its name in interface.json."""
    folder = tmp_path_factory.mktemp("interface")
    small = {"max_samples": 8, "batch_size": 4, "workers": 0, "device": "cpu", "cache_dir": str(folder / "cache")}
    result = dtrain.train(dtrain.Config(steps=1, threads=1, out=folder / "run", **small))
    trained = dtrain.load_model(result.out)
    loader = dtrain.Loader("shapes", mixup=1, **small)
    next(iter(loader))
    return {
        "train()": result,
        "load_model()": trained,
        "load_model().transform": trained.transform,
        "Loader()": loader,
        "Loader().sampler": loader.sampler,
        "Loader().mix": loader.mix,
        "Loader(train=False).sampler": dtrain.Loader("shapes", train=False, **small).sampler,
        "AverageMeter()": dtrain.AverageMeter(),
    }


@pytest.mark.parametrize("name", RELEASED["objects"])
def test_every_released_object_keeps_its_attributes_and_methods(name, public_objects):
    instance, released = public_objects[name], RELEASED["objects"][name]
    promised = set(released["attributes"])
    assert {attribute for attribute in promised if not hasattr(instance, attribute)} == set()
    for method in promised & released["methods"].keys():
        assert_accepts_released_calls(getattr(instance, method), released["methods"][method])
    if released["tuple_fields"]:  # programs unpack these, so a tuple cannot grow
        assert list(instance._fields) == released["tuple_fields"]


def test_a_training_loaders_sampler_is_still_a_distributed_sampler(public_objects):
    assert isinstance(public_objects["Loader().sampler"], DistributedSampler)
