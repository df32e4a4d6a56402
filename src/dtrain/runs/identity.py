"""What makes a run this run. Its keys and their values are part of the stored format."""

import dataclasses
import inspect
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtrain.config import Config, ResolvedConfig
from dtrain.config.python_objects import is_placeholder
from dtrain.config.recipes import stored
from dtrain.config.values import flag
from dtrain.data.loading.streams import size_at
from dtrain.errors import UserError
from dtrain.runs.checkpoint import State
from dtrain.runs.parts import own_metric_origins
from dtrain.runs.plan import Plan
from dtrain.runtime import user_code
from dtrain.runtime.seeding import digest

Identity = dict[str, Any]
_LENGTH = ("epochs", "steps")
_CONTENTS = {
    "train": "the training set's files or labels",
    "val": "the validation set's files or labels",
    "test": "the test set's files or labels",
    "class list": "the class list",
    "structure": "the model's structure",
    "weights": "the pretrained weights",
}


def identity_of(plan: Plan) -> Identity:
    """Only settings that differ from their defaults, so that a later release may add settings."""
    defaults, settings = stored(Config()), stored(plan.config)
    fixed = {field.name for field in dataclasses.fields(Config) if not field.metadata["may_change_on_resume"]} - {
        "pretrained"
    }
    found = {name: value for name, value in settings.items() if name in fixed and value != defaults.get(name)}
    for name, value in settings.items():
        if name != "metric" and (reference := user_code.split_reference(value)):
            found[name] = f"{reference[0].name}:{reference[1]}"
            found[f"{name} code"] = code_digest(value)
    found |= {f"{name} code": _code_of(part) for name, part in plan.objects.by_setting.items()}
    origins = own_metric_origins(plan.config, plan.objects)
    for origin in map(origins.get, plan.best_by.own_metrics):
        code = code_digest(origin) if isinstance(origin, str) else _code_of(origin)
        found["metric code"] = digest(found.get("metric code"), code)
    found |= {split: source.fingerprint for split, source in plan.dataset.splits.items()}
    found["class list"] = digest(*plan.task.class_names)
    tensors = plan.model.state_dict(keep_vars=True).items()
    found["structure"] = digest(
        *((name, None if nn.parameter.is_lazy(t) else list(t.shape)) for name, t in tensors if torch.is_tensor(t))
    )
    if plan.weights:
        found["weights"] = plan.weights.digest
    return json.loads(json.dumps(found))


def code_digest(setting: str | None) -> str | None:
    """Of the file, if the setting is `file.py:function`."""
    reference = user_code.split_reference(setting)
    return digest(reference[0].read_bytes().replace(b"\r\n", b"\n")) if reference and reference[0].is_file() else None


def _code_of(part: Any) -> str:
    """An object's printed form, and its text unless it is a library's, which may be upgraded."""
    text = ""
    with suppress(OSError, TypeError):
        definition = part if inspect.isroutine(part) or inspect.isclass(part) else type(part)
        if "-packages" not in inspect.getfile(definition):
            text = inspect.getsource(definition)
    described = isinstance(part, nn.Module) or callable(part) or hasattr(part, "param_groups")
    return digest(text, re.sub(r" at 0x\w+", "", repr(part)) if described else "")


def default_folder(plan: Plan, identity: Identity) -> Path:
    code = digest(json.dumps(identity, sort_keys=True))[:10]
    if earlier := sorted(Path("runs").glob(f"*-{code}")):  # under another name, if the data has moved
        return earlier[0]

    def label(text: str) -> str:
        first = (
            re.split(r"::|\?", text)[0]
            if text.startswith("/") or is_placeholder(text) or "://" in text
            else text.partition(":")[0]
        )
        return re.sub(r"[^\w.]+", "-", re.split(r"[/:]", first.rstrip("/"))[-1]).strip("-.")[:30]

    return Path("runs", f"{label(plan.config.model or '')}-{label(plan.config.data)}-{code}")


def check_same_run(folder: Path, state: State, plan: Plan, identity: Identity) -> None:
    config = plan.config
    before, old_settings, new_settings = state["identity"], stored(Config(**state["config"])), stored(config)
    changes = []
    for name in sorted((before.keys() | identity.keys()) - set(_LENGTH)):
        if before.get(name) == identity.get(name):
            continue
        if name in _CONTENTS or name.endswith(" code"):
            changes.append(_CONTENTS.get(name) or f"the code of {flag(name.removesuffix(' code'))}")
        else:
            changes.append(f"{flag(name)}: {old_settings.get(name)} -> {new_settings.get(name)}")
    if not changes and any(before.get(name) != identity.get(name) for name in _LENGTH):
        changes = _length_changes(ResolvedConfig(**state["config"]), plan, state["step"])
    if changes:
        raise UserError(
            f"{folder} holds a different run. What differs:\n" + "".join(f"  {change}\n" for change in changes)
            + "Undo that to continue it; or choose another --out; or add --fresh to move it aside; or branch "
            f"from it with --resume-from {folder / 'checkpoints' / 'last.pt'} and another --out."
        )  # fmt: skip


def _length_changes(old_config: ResolvedConfig, plan: Plan, done: int) -> list[str]:
    old, new = dataclasses.replace(plan.schedule, config=old_config), plan.schedule
    change = f"the length (--epochs, --steps): {old.total_steps} -> {new.total_steps} steps"
    if new.total_steps < done:
        return [f"{change}, but {done} are done"]
    for step in range(done):
        same_size = size_at(old_config, step, old.total_steps) == size_at(plan.config, step, new.total_steps)
        if old(step) != new(step) or not same_size:
            return [f"{change}, which changes the schedule of steps already done"]
    return []
