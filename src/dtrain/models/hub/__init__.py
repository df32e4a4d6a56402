"""Models that are published as a *repository*: a `config.json` and a weights file, on the Hugging Face hub or on disk.

`names` reads what the user typed, and `repository` fetches the files. The `config.json` tells which library builds
the model, which is then the job of `of_timm` or `of_transformers`. No code from a repository is ever run.

A built model keeps that description as `model.hub_config`. Checkpoints store it, so a trained run can be built again
when the repository is out of reach.
"""

import json
from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import nn

from dtrain.config import ResolvedConfig
from dtrain.errors import UserError
from dtrain.models.hub import of_timm, of_transformers
from dtrain.models.hub.repository import PROBLEM_TYPES, Repository
from dtrain.models.weights import Weights


def describe(name: str) -> Weights:
    """What the repository `name` says of its weights' input and outputs. The weights themselves are not fetched."""
    repository = Repository(name)
    described = _library_of(repository.config, name).describe(repository)
    for task, problem_type in PROBLEM_TYPES.items():
        if described.outputs and repository.config.get("problem_type") == problem_type:
            return replace(described, made_with={"task": task})
    return described


def published(name: str) -> Weights:
    """The same, with the weights fetched into the hub's cache."""
    return replace(describe(name), digest=Repository(name).weights_digest())


def build(
    config: ResolvedConfig, outputs: int, shape: tuple[int, int, int], weights: Weights | None, new_head: bool
) -> tuple[nn.Module, Weights | None]:
    """Construct the model that `config.model` names. The arguments are those of `models.build_model`.

    Returns:
        The model, and the weights that are still to be loaded into it.
    """
    name = config.model
    if weights and weights.hub_config and (weights.settings or weights.made_with).get("model") == name:
        hub_config = json.loads(weights.hub_config)
    else:
        hub_config = Repository(name).config
    library = _library_of(hub_config, name)
    hub_config = library.architecture_only(hub_config)
    model, weights = library.build(hub_config, config, outputs, shape, weights, new_head)
    model.hub_config = json.dumps(hub_config)
    return model, weights


def _library_of(hub_config: dict[str, Any], name: str) -> ModuleType:
    if isinstance(hub_config.get("architecture"), str):
        return of_timm
    if isinstance(hub_config.get("model_type"), str):
        return of_transformers
    raise UserError(
        f"--model {name}: its config.json is neither timm's nor transformers'. Name the architecture with --model, "
        "and give --pretrained the weights file."
    )
