import argparse
import copy
import dataclasses
import enum
import functools
import json
import logging
import os
import random
import subprocess
import sys
import threading
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torchvision.transforms import v2

from dtrain.models.drop_path import add_drop_path
from dtrain.runtime.object_state import describe, describe_model, walk


def values(part, **options):
    return describe(part, "part", **options).values


def differing(first, second):
    first, second = values(first), values(second)
    return sorted(path for path in first | second if first.get(path) != second.get(path))


def run(text, file="<string>"):
    """The `part` that `text` defines. With a real `file`, its source can be found."""
    if isinstance(file, Path):
        file.write_bytes(text.encode())
    names = {}
    exec(compile(text, str(file), "exec"), names)
    return names["part"]


def make_focal(gamma):
    def focal(logits, labels):
        loss = nn.functional.cross_entropy(logits, labels, reduction="none")
        return ((1 - torch.exp(-loss)) ** gamma * loss).mean()

    return focal


class Plain:
    def __init__(self, held):
        self.held = held

    def method(self):
        return self.held


class Slotted:
    __slots__ = ("empty", "held")

    def __init__(self, held):
        self.held = held


@dataclasses.dataclass(frozen=True)
class Settings:
    held: object


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


HOLDERS = {
    "closure": make_focal,
    "default": lambda value: lambda held=value: held,
    "keyword default": lambda value: lambda *, held=value: held,
    "partial argument": lambda value: functools.partial(max, value),
    "partial keyword": lambda value: functools.partial(nn.functional.cross_entropy, label_smoothing=value),
    "decorated": lambda value: torch.no_grad()(make_focal(value)),
    "cached": lambda value: functools.cache(make_focal(value)),
    "method": lambda value: Plain(value).method,
    "built-in method": lambda value: {"a": value}.get,
    "attribute": Plain,
    "slot": Slotted,
    "dataclass": Settings,
    "list": lambda value: [0, value],
    "long list": lambda value: [*range(40), value],
    "dict": lambda value: {"a": value, 1: None},
    "long dict": lambda value: dict.fromkeys(range(40)) | {"a": value},
    "ordered dict": lambda value: OrderedDict(a=value),
    "transform": lambda value: v2.Compose([v2.RandomHorizontalFlip(), v2.Lambda(make_focal(value))]),
}
LEAVES = [
    *(None, True, 0, 1, 1.0, -1.5, "1", b"1", "a" * 99, "a" * 98 + "b", 10**400, Path("a/b"), Mode.SUM, Mode.MEAN),
    *({1, 2}, {1, 3}, {Mode.SUM, "a"}, (), [], {}, set(), range(3), slice(1), torch.float16, np.float32(0.25)),
    *(torch.zeros(2, 3), torch.zeros(3, 2), torch.ones(2, 3), torch.ones(2, 3).bfloat16(), torch.tensor(1)),
    *(np.zeros(2), np.ones(2), np.array(["a", None]), np.array(["a"]), np.zeros(0), torch.zeros(0), np.exp, np.log),
    *(torch.relu, torch.tanh, nn.ReLU, nn.GELU),
]


def test_a_captured_value_has_a_path_of_its_own():
    assert differing(make_focal(0), make_focal(5)) == ["part.gamma"]
    assert values(make_focal(5))["part.gamma"] == "5"
    assert describe(make_focal(5), "loss").uncomparable == []


@pytest.mark.parametrize("seed", range(20))
def test_nested_objects_are_alike_exactly_when_their_innermost_values_are(seed):
    holders = random.Random(seed).choices(list(HOLDERS.values()), k=3)

    def nested(leaf):
        for holder in holders:
            leaf = holder(leaf)
        return describe(leaf, "part")

    descriptions = [nested(leaf) for leaf in LEAVES]
    assert len({description.digest() for description in descriptions}) == len(LEAVES)
    assert [nested(copy.deepcopy(leaf)) for leaf in LEAVES] == descriptions
    assert [path for description in descriptions for path in description.uncomparable] == []


CODE = """
import math
SCALE = 2
def helper(x):
    return math.sqrt(x) * SCALE
class Base:
    power = 3
    def __call__(self, x):
        return [helper(y) ** self.power for y in x if y in {"a", "b", "c"}]
class Loss(Base):
    pass
part = Loss()
"""


@pytest.mark.parametrize("has_source", [True, False])
@pytest.mark.parametrize("edit", [("= 2", "= 4"), ("sqrt", "exp"), ("= 3", "= 1"), (") * S", ") + S"), ('"c"', '"d"')])
def test_an_edit_to_anything_that_the_code_uses_counts(tmp_path, has_source, edit):
    file = tmp_path / "loss.py" if has_source else "<string>"
    before = values(run(CODE, file))
    assert values(run(CODE.replace(*edit), file)) != before


def test_the_file_its_line_endings_comments_and_other_code_do_not_count(tmp_path):
    edited = ("UNUSED = 1\n\n" + CODE.replace("SCALE\n", "SCALE  # why\n")).replace("\n", "\r\n")
    assert values(run(edited, tmp_path / "b.py")) == values(run(CODE, tmp_path / "a.py"))


def test_a_function_is_not_taken_for_a_later_edit_of_its_file(tmp_path):
    old = run(CODE, tmp_path / "a.py")
    new = run(CODE.replace(") * S", ") + S"), tmp_path / "a.py")
    assert values(old) != values(new)


def test_a_lambda_counts_without_the_rest_of_its_line(tmp_path):
    alone = values(run("part = lambda x: x + 1", tmp_path / "a.py"))
    assert values(run("other, part, workers = lambda x: x - 1, lambda x: x + 1, 4", tmp_path / "b.py")) == alone
    assert values(run("part, other, workers = lambda x: x - 1, lambda x: x + 1, 4", tmp_path / "c.py")) != alone


def test_only_the_arguments_that_a_function_reads_count():
    def make(**given):
        args = argparse.Namespace(**given)
        return lambda loss: loss**args.gamma

    assert differing(make(gamma=1, workers=1), make(gamma=2, workers=2)) == ["part.args.gamma"]


def test_a_tensor_counts_by_value_whatever_its_layout():
    tensor = torch.arange(24.0).reshape(1, 2, 3, 4)
    assert values(tensor.contiguous(memory_format=torch.channels_last)) == values(tensor)
    assert values(torch.ones(1).expand(3)) == values(torch.ones(3))
    assert differing(nn.CrossEntropyLoss(torch.ones(3)), nn.CrossEntropyLoss(torch.zeros(3))) == ["part.weight"]


def test_the_skipped_model_may_train():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    part = Plain([model, model[0], model[0].weight, model[1].running_mean])
    before = values(part, skip=[model])
    nn.init.zeros_(model[0].weight)
    model(torch.ones(4, 2))
    assert values(part, skip=[model]) == before


def test_a_model_counts_by_its_settings_and_not_by_its_weights_mode_or_dtrains_hooks():
    used = torchvision.models.resnet18().eval()
    add_drop_path(used, 0.1)
    assert describe_model(used) == describe_model(torchvision.models.resnet18())
    assert describe_model(used).uncomparable == []
    assert describe_model(nn.Sequential(nn.Dropout(0.1))) != describe_model(nn.Sequential(nn.Dropout(0.2)))


def test_a_metric_counts_by_its_settings_and_not_by_what_it_has_seen():
    from torchmetrics.classification import MulticlassF1Score

    used = MulticlassF1Score(3)
    used(torch.tensor([0, 1]), torch.tensor([0, 2]))
    used.compute()
    assert differing(used, MulticlassF1Score(3)) == []
    assert differing(used, MulticlassF1Score(3, average="micro")) == ["part.average"]


def test_an_optimizer_counts_by_its_settings_and_not_by_its_state():
    def make(lr):
        return torch.optim.AdamW(nn.Linear(2, 2, bias=False).parameters(), lr=lr)

    used = make(0.1)
    used.param_groups[0]["params"][0].grad = torch.ones(2, 2)
    used.step()
    assert differing(used, make(0.1)) == []
    assert differing(used, make(0.2)) == ["part.param_groups[0]['lr']"]


def test_what_belongs_to_one_process_is_named_as_uncomparable():
    held = [threading.Lock(), (n for n in ()), sys.__stderr__, logging.getLogger(), torch.device("cpu"), "cuda:1"]
    held += [torch.Generator(), random.Random(), np.random.default_rng(), torch.ones(1, device="meta"), os.environ]
    assert describe(held, "held").uncomparable == [f"held[{index}]" for index in range(len(held))]


def test_cycles_end():
    part = Plain([])
    part.held += [part, part.held]
    assert values(part)["part.held[0]"] == "as part"
    assert values(part)["part.held[1]"] == "as part.held"


def test_what_lies_too_deep_or_is_too_much_is_uncomparable():
    deep = functools.reduce(lambda inner, _: [inner], range(5000), 0)
    assert len(describe(deep, "deep").uncomparable) == 1
    assert describe([Plain(0)] * 1_000_000, "many").uncomparable == ["many"]


def test_a_million_numbers_are_one_digest():
    numbers = list(range(1_000_000))
    assert differing(numbers, [*numbers[:-1], 0]) == ["part"]


def test_none_of_the_users_methods_is_called():
    def refuse(*_):
        raise AssertionError

    methods = dict.fromkeys(["__repr__", "__iter__", "__len__", "__eq__", "__reduce_ex__", "keys", "values"], refuse)
    parts = [type("Own", (base,), methods)() for base in (object, list, dict, set, int, str)]
    assert describe(parts, "parts").uncomparable == []


@pytest.mark.processes
def test_two_processes_with_different_hash_seeds_agree():
    program = f"""{CODE}
import json, torch
from torchvision.transforms import v2
from dtrain.runtime.object_state import describe
words = set("some words in no order".split())
parts = [part, words, dict.fromkeys(words), {{frozenset(words), helper, Loss}}, v2.RandAugment(), torch.nn.NLLLoss()]
print(json.dumps(vars(describe(parts, "parts"))))
"""
    first, second = (
        json.loads(subprocess.check_output([sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": seed}))
        for seed in "12"
    )
    assert first == second
    assert first["uncomparable"] == []


def test_the_numbers_that_torch_gives_to_hooks_do_not_count():
    assert describe_model(nn.LazyLinear(2)) == describe_model(nn.LazyLinear(2))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_module_counts_by_its_buffers():
    first, second = (torch.jit.script(nn.NLLLoss(weight)) for weight in (torch.ones(2), torch.zeros(2)))
    assert "part.weight" in differing(first, second)


@pytest.mark.parametrize(
    "holding",
    [
        lambda number: [*range(100), number],
        lambda number: [(index, number) for index in range(100)],
        lambda number: {number},
        lambda number: {number: "a key"},
    ],
)
def test_an_integer_too_long_to_print_counts_in_any_container(holding):
    assert not differing(holding(10**5000), holding(10**5000))
    assert differing(holding(10**5000), holding(10**5000 + 1))


def test_code_past_the_limit_of_source_files_is_named_and_the_files_before_it_still_count():
    library = [run("def part(): pass", f"<file {number}>") for number in range(walk.MAX_SOURCE_FILES)]

    def last():
        return 1

    def part():
        return groups, last

    groups = [library[start : start + 10] for start in range(0, len(library), 10)]
    found = describe(part, "part")
    assert found.uncomparable == ["part.groups[9][9]"]
    assert found.values["part.last"].startswith("function ")
