"""Matching the names in a weights file to the model's, where one side was saved inside a wrapper.

A LightningModule that keeps its network in `self.model` saves `fc.weight` as `model.fc.weight`. The attribute can have
any name, so the prefix is found by comparing names and shapes, and not from a list.
"""

import re
from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from dtrain.errors import UserError, abbreviate
from dtrain.runtime.logs import log

# What DDP puts before the keys of a `state_dict`, and `torch.compile` before those of any module that it wraps.
_TORCHS_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
_MOVING_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|averaged?)(?![a-z])", re.IGNORECASE)


def is_moving_average(name: str) -> bool:
    """Whether a key or a prefix, such as `state_dict_ema` or `ema_model.`, names averaged weights."""
    return bool(_MOVING_AVERAGE.search(name))


def with_models_names(state: Mapping[str, Tensor], own: Mapping[str, Tensor], origin: str) -> dict[str, Tensor]:
    """`state` under the names of the model, whose `state_dict` is `own`. `origin` names the file in messages.

    Raises:
        UserError: If the file holds the model several times, such as a teacher and a student.
    """
    given = {}
    for name, tensor in state.items():
        given[name if name in own else _TORCHS_WRAPPERS.sub("", name)] = tensor

    in_file = _count_matches(given, own)
    in_model = _count_matches(own, given)
    if max(in_model.values(), default=0) > max(in_file.values(), default=0):
        return _add_prefix(given, _likely(in_model), origin)
    return _remove_prefix(given, own, _likely(in_file), origin)


def _count_matches(longer: Mapping[str, Tensor], shorter: Mapping[str, Tensor]) -> Counter[str]:
    """For each prefix, how many of the tensors in `longer` are in `shorter` once it is taken off their names."""
    counts: Counter[str] = Counter()
    for name, tensor in longer.items():
        for end in (0, *(dot.end() for dot in re.finditer(r"\.", name))):
            other = shorter.get(name[end:])
            if other is not None and _could_be_the_same(tensor, other):
                counts[name[:end]] += 1
    return counts


def _could_be_the_same(first: object, second: object) -> bool:
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return False
    return nn.parameter.is_lazy(first) or nn.parameter.is_lazy(second) or first.shape == second.shape


def _likely(counts: Counter[str]) -> list[str]:
    """The prefixes that match about as well as the best. Some other layer may share a name and a shape by chance."""
    most = max(counts.values(), default=0)
    return [prefix for prefix, count in counts.items() if count > most / 2]


def _remove_prefix(
    given: dict[str, Tensor], own: Mapping[str, Tensor], prefixes: list[str], origin: str
) -> dict[str, Tensor]:
    if not prefixes or "" in prefixes:
        return given
    trained = [prefix for prefix in prefixes if not is_moving_average(prefix)] or prefixes
    if len(trained) > 1:
        raise UserError(
            f"{origin} holds this model more than once, under the prefixes {abbreviate(map(repr, trained))}. "
            "Save the tensors with the prefix that you mean in a file of their own, and give that to --pretrained."
        )
    (prefix,) = trained
    averages = tuple(other for other in prefixes if other != prefix)
    left = f", and not their moving average under {abbreviate(map(repr, averages))}" if averages else ""
    log.info(f"Taking the weights in {origin} that have the prefix {prefix!r}{left}.")
    inside = {name.removeprefix(prefix): tensor for name, tensor in given.items() if name.startswith(prefix)}
    beside = {name: tensor for name, tensor in given.items() if name in own}  # such as a head beside a `backbone.`
    return beside | inside


def _add_prefix(given: dict[str, Tensor], prefixes: list[str], origin: str) -> dict[str, Tensor]:
    if "" in prefixes:
        return given
    if len(prefixes) > 1:
        raise UserError(
            f"{origin} fits several parts of this model: {abbreviate(map(repr, prefixes))}. "
            "Load it into the part that you mean in the model's own code, and leave out --pretrained."
        )
    (prefix,) = prefixes
    log.info(f"Loading {origin} into the part of the model that has the prefix {prefix!r}.")
    return {prefix + name: tensor for name, tensor in given.items()}
