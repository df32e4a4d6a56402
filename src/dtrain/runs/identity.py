"""What makes a run this run, as every checkpoint records it. These entries are part of the stored format.

| entry | holds | compared in |
|---|---|---|
| `given`, `recipe`, `config` | the settings that the user gave, and every value that was decided | `settings.py` |
| `split` | the samples that it trains on and holds out | `split.py` |
| `code` | the text of the user's code | `code_text.py` |
| `behaviour`, `trial_losses`, `platform` | what that code does, and where that was seen | `engine/behaviour.py` |
| `layers` | the structure of a model of the user's | `dtrain compare` |
| `parents`, `starting_weights` | the weights that it starts or learns from | `parents.py` |
| `id` | a digest of those, by which its children and its trackers know it | |
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from dtrain.config import Config
from dtrain.config.recipes import stored
from dtrain.config.values import names_code
from dtrain.data.index.class_list import class_list_text
from dtrain.models.freezing import stored_once
from dtrain.runs import code_text, settings, split
from dtrain.runs.checkpoint import State
from dtrain.runs.plan import Plan
from dtrain.runtime.seeding import digest


def describe_run(plan: Plan, command: Config, texts: code_text.Texts, earlier: State | None) -> State:
    """The header of a run's checkpoints, less its behaviour. Call it after the trial step.

    Args:
        plan: The run.
        command: The user's settings.
        texts: The text of the user's code, as the run began.
        earlier: The stored header, if the run continues. It keeps how the run began.
    """
    assert plan.dataset.record is not None
    texts = code_text.of_files(plan.config) | texts
    header = {
        "config": stored(plan.config),
        **settings.given_so_far(earlier, command),
        "split": plan.dataset.record,
        "code": code_text.recorded(texts, plan.config, plan.best_by.own_metrics),
        "layers": _layers(plan.model) if names_code(plan.config.model) else None,
        "behaviour": {},
        "trial_losses": [],
        "classes": plan.task.class_names,
        "class_list": list(plan.dataset.class_list or ()),
        "classes_text": class_list_text(plan.config) if plan.config.classes else None,
        "outputs": plan.task.num_outputs,
        "hub_config": getattr(plan.model, "hub_config", None),
        "frozen": stored_once(plan.model, plan.config),
        "steps_per_epoch": plan.steps_per_epoch,
        "fits_head": plan.fits_head,
        "picks_best": plan.picks_best,
        "trains_own_modules": plan.own_modules.are_trained,
    }
    if earlier:
        return header | {key: earlier[key] for key in ("id", "parents", "starting_weights")}
    header |= {"parents": plan.parents, "starting_weights": plan.starting_weights}
    beginning = json.dumps([settings.command_key(vars(plan.config), None), experiment_key(header)], sort_keys=True)
    return header | {"id": digest(beginning, split.data_id(plan.dataset.record))}


def _layers(model: nn.Module) -> str:
    """A digest of the model as it prints, which shows the arguments of its layers, and of its parameters' shapes."""
    shapes = [list(parameter.shape) for parameter in model.parameters() if not nn.parameter.is_lazy(parameter)]
    return digest(re.sub(r" at 0x\w+", "", repr(model)), shapes)


def experiment_key(header: Mapping[str, Any]) -> dict[str, str]:
    """What the seeds and folds of one experiment have in common, besides settings and data: code and parents."""
    facts = header["code"] | {f"{setting} weights": parent["weights"] for setting, parent in header["parents"].items()}
    facts |= {name: header.get(name) for name in ("layers", "structure")}  # a migrated run has only the latter
    for what, seen in header["behaviour"].items():
        if isinstance(seen, str):
            facts[what] = seen
        elif isinstance(seen, list) and not header.get("own_modules"):  # a loss that learns differs with the seed
            length = header["behaviour"]["total_steps"] if len(seen) > 1 else "any"  # a schedule's values depend on it
            facts[f"{what}, in {length} steps"] = digest(*(f"{number:.3g}" for number in seen))
    return {what: value for what, value in facts.items() if value is not None}


def changed_code(header: State, config: Config) -> list[str]:
    """The settings whose `file.py:function`, or a module that it imports, has another text than in the stored run."""
    files = code_text.of_files(config)
    changed = [code_text.setting_of(key) for key in code_text.changed(header["code"], files, config)]
    return [setting for setting in dict.fromkeys(changed) if setting in files]


def fixed_settings(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result, where they differ from their defaults."""
    defaults, deciding = stored(Config()), {*settings.FIXED, *settings.LENGTH}
    return {name: value for name, value in stored(config).items() if name in deciding and value != defaults.get(name)}
