"""What the user's code does, in a few numbers. Code with the same text is the same only if these are too.

So a changed global, a tensor in a closure or a helper in a library shows, though nothing looks for it. What only
changes from launch to launch, such as a time that a step logs, does not. A dataset's samples are compared with the
data (`data/sources/user_content.py`).
"""

import copy
import json
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from dtrain.config.values import height_width, names_code
from dtrain.data.transforms.pipeline import Pipeline
from dtrain.distributed.world import World
from dtrain.engine.memory import unless_out_of_memory
from dtrain.engine.trainer import optimizer_of
from dtrain.engine.trial import keeping_buffers, noise_batch, train_step_of
from dtrain.models.modes import set_training
from dtrain.runs.checkpoint import State
from dtrain.runs.folder import StoredRun
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import quiet
from dtrain.runtime.process_state import without_trace
from dtrain.runtime.seeding import digest, key, preserve_global_rng, seed_global_rng

Behaviour = dict[str, Any]  # by the words that name each observation in a message

_TOLERANCE = 1e-4
_SAMPLES = 8
_DRAWS = 48
_MOST_LOSS_ROWS = 2048
_SCHEDULE_POINTS = 100
_LOSS_VALUES = "the values of --loss"


class Observer:
    """Every rank must build one. It gives each checkpoint the behaviour that goes with its weights."""

    def __init__(self, plan: Plan, world: World) -> None:
        self._plan, self._world = plan, world
        self._at_start = observe(plan, world, plan.total_steps)
        # State in a closure or a global cannot be put back. Saves come by the clock, so they must not disturb it.
        first, second = ([loss for _, loss in trial_losses(plan, world, [0])] for _ in range(2))
        self._has_hidden_state = world.any(not _are_close(first, second))

    def entries(self, step: int) -> State:
        """Every rank must call this, with the steps done."""
        plan, seen = self._plan, self._at_start
        if "loss" in plan.own_modules.modules:  # which may have learnt since
            seen = seen | {_LOSS_VALUES: [_loss_of_fixed_logits(plan, self._world.device)]}
        steps = [] if self._has_hidden_state else sorted({0, max(0, step - 1)})
        return {"behaviour": seen, "trial_losses": trial_losses(plan, self._world, steps)}


def observe(plan: Plan, world: World, total_steps: int) -> Behaviour:
    """Every rank must call this. It tries the user's parts that do not depend on the weights."""
    config, parts = plan.config, plan.parts
    seen: Behaviour = {"total_steps": total_steps}
    if names_code(config.model):
        frozen = [name for name, parameter in plan.model.named_parameters() if not parameter.requires_grad]
        seen["the model's frozen parameters"] = digest(*frozen)
    if names_code(config.loss):
        seen[_LOSS_VALUES] = [_loss_of_fixed_logits(plan, world.device)]
    if names_code(config.optimizer):
        seen["the settings of --optimizer"] = _optimizer_settings(plan)
    if parts.schedule and total_steps:
        steps = np.unique(np.linspace(0, total_steps - 1, _SCHEDULE_POINTS).astype(int)).tolist()
        seen["the values of --schedule"] = [float(parts.schedule(step, total_steps)) for step in steps]
    for name, transform in (("--transform", parts.transform), ("--eval-transform", parts.eval_transform)):
        if transform:
            seen[f"the pixels of {name}"] = _pixels(plan, transform)
    return world.broadcast(seen)


def trial_losses(plan: Plan, world: World, steps: list[int]) -> list[list[float]]:
    """Every rank must call this. It returns [step, loss] on a fixed batch, with the weights that the model has now.

    There are none unless the model, the loss or the step is the user's. All three end as they were. Nor are there any
    if the batch does not fit in this rank's memory.
    """
    config = plan.config
    if not (plan.parts.train_step or names_code(config.model) or names_code(config.loss)):
        return []
    return unless_out_of_memory(partial(_losses_on_noise, plan, world.device, steps)) or []


def _losses_on_noise(plan: Plan, device: torch.device, steps: list[int]) -> list[list[float]]:
    config, model = plan.config, plan.model
    losses = []
    for step in steps:
        with (
            _seeded(device),
            keeping_buffers(model),  # a scripted model's are not among its attributes
            without_trace(model),
            plan.own_modules.without_trace(),
            torch.set_grad_enabled(bool(plan.parts.train_step)),
        ):
            set_training(model, config)
            loss = train_step_of(plan)(model, noise_batch(plan, _SAMPLES, step, device))["loss"]
            losses.append([step, loss.float().mean().item()])
    return losses


def differences(plan: Plan, run: StoredRun, world: World) -> list[str]:
    """Every rank must call this. It names what behaves otherwise than in the stored run. The model ends as it was."""
    stored = run.read_weights(world) if plan.has_own_code else None
    if stored is None:
        return []
    if not _fits(stored["model"], plan.model):
        return ["the model's structure"]
    if not stored["behaviour"]:
        return []
    if not plan.own_modules.fits(stored["own_modules"]):
        return ["the parameters of --loss or --train-step"]
    before = dict(stored["behaviour"])
    steps = [step for step, _ in stored["trial_losses"]]
    what = "the loss on a fixed batch, with the stored weights"
    before[what] = [loss for _, loss in stored["trial_losses"]]
    length = {"steps": before["total_steps"]} if before["total_steps"] else {"steps": None, "epochs": 0}
    same_length = replace(plan.schedule, config=replace(plan.config, **length))

    def observe_all() -> Behaviour:
        losses = trial_losses(replace(plan, schedule=same_length), world, steps)
        values = world.broadcast([loss for _, loss in losses]) or before[what]  # what does not fit proves nothing
        return observe(plan, world, before["total_steps"]) | {what: values}

    with _with_weights(plan.model, stored["model"]), _with_weights(plan.own_modules.modules, stored["own_modules"]):
        now = observe_all()
        changed = [name for name in before if not _are_close(before[name], now.get(name))]
        again = observe_all() if changed else now
    # What differs even from itself, as with a generator of its own that is not seeded, proves nothing.
    return [name for name in changed if _are_close(now.get(name), again.get(name))]


def _are_close(first: Any, second: Any) -> bool:
    if not (isinstance(first, list) and isinstance(second, list)) or len(first) != len(second):
        return bool(first == second)
    return all(
        math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=1e-9) or (math.isnan(one) and math.isnan(other))
        for one, other in zip(first, second, strict=True)
    )


def _loss_of_fixed_logits(plan: Plan, device: torch.device) -> float:
    """Over enough rows for each class to be a label, so that each class's weight shows."""
    count = min(_SAMPLES + 2 * plan.task.num_outputs, _MOST_LOSS_ROWS)
    with _seeded(device), plan.own_modules.without_trace():
        logits = torch.randn(count, plan.task.num_outputs).to(device)
        return plan.loss(plan.task.outputs_from(logits), plan.task.example_labels(count).to(device)).item()


def _optimizer_settings(plan: Plan) -> str:
    with quiet():
        optimizer = optimizer_of(plan)
    groups = []
    for group in optimizer.param_groups:
        groups.append({"size": len(group["params"])} | {name: group.get(name) for name in optimizer.defaults})

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else type(value).__name__

    return digest(type(optimizer).__name__, json.dumps(groups, sort_keys=True, default=plain))


def _pixels(plan: Plan, transform: Callable[..., Any]) -> str:
    """A digest of what the transform makes of one image of noise, with several seeds."""
    pipeline = Pipeline(plan.config, 0, False, transform)
    height, width = height_width(plan.config.image_size)
    channels = pipeline.channels
    noise = np.random.RandomState(0).randint(0, 256, (2 * height, 2 * width, channels), np.uint8)
    results = np.zeros((_DRAWS, height, width, channels), np.uint8)
    try:
        with preserve_global_rng():
            for result, draws in zip(results, pipeline.draw(0, np.arange(len(results))), strict=True):
                pipeline.render([noise], draws, result)
    except Exception as error:  # it may need a real image. If it fails on one too, the loader says so.
        return type(error).__name__
    return digest(results)


def _fits(weights: dict[str, Any], model: nn.Module) -> bool:
    own = model.state_dict()
    shaped = [name for name, value in own.items() if torch.is_tensor(value) and not nn.parameter.is_lazy(value)]
    return own.keys() == weights.keys() and all(own[name].shape == weights[name].shape for name in shaped)


@contextmanager
def _seeded(device: torch.device) -> Iterator[None]:
    """Also without cuDNN, which rounds to TF32 and may choose other kernels at each start."""
    seed, had_cudnn = key("behaviour"), torch.backends.cudnn.enabled
    with preserve_global_rng():
        seed_global_rng(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)  # each step seeds it again
        torch.backends.cudnn.enabled = False
        try:
            yield
        finally:
            torch.backends.cudnn.enabled = had_cudnn


@contextmanager
def _with_weights(model: nn.Module, weights: dict[str, Any]) -> Iterator[None]:
    """The model may be the caller's, and the stored run may turn out to be another. So its own weights come back."""
    own = copy.deepcopy({name: value for name, value in model.state_dict().items() if not nn.parameter.is_lazy(value)})
    model.load_state_dict(weights, strict=False)
    try:
        yield
    finally:
        model.load_state_dict(own, strict=False)
