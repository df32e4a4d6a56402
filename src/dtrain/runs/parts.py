"""The user's own code. Each part comes as an object passed to `dtrain.train`, or as `file.py:function` in a setting.

`load_parts` makes the two alike, so that nothing downstream asks where a part came from. A loss or a step that is
a module may have parameters of its own, which `OwnModules` holds.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dtrain.config import Config, ResolvedConfig, values
from dtrain.config.recipes import without_outdated
from dtrain.config.values import flag, name_of, placeholder, refuse_placeholders
from dtrain.errors import UserError
from dtrain.models.adapters import merge_adapters
from dtrain.runtime import user_code
from dtrain.runtime.process_state import without_trace
from dtrain.tasks import Task
from dtrain.tasks.base import LabelledData, Loss, Losses
from dtrain.tasks.metrics.collection import Metrics, plain_key

# The keywords of `dtrain.train` that stand in for the setting of the same name.
REPLACE_A_SETTING = ("model", "data", "transform", "eval_transform", "loss", "optimizer", "train_step", "schedule")


@dataclass(frozen=True)
class Objects:
    """What was passed to `dtrain.train`."""

    by_setting: dict[str, Any] = field(default_factory=dict)  # keyed by some of REPLACE_A_SETTING
    metrics: dict[str, Any] = field(default_factory=dict)  # by name
    callbacks: tuple[Callable[..., Any], ...] = ()
    model_is_pretrained: bool = False  # on rank 0, whose weights DDP gives to all


def take_objects(config: Config, given: Mapping[str, Any], metric: Any, callbacks: Any) -> tuple[Config, Objects]:
    """Sort the keywords of `dtrain.train` into settings and objects. The config gets a placeholder for each object."""
    if not isinstance(config, Config):
        raise UserError(
            f"The first argument of dtrain.train must be a dtrain.Config, not {type(config).__name__}. "
            "Call it like dtrain.train(dtrain.Config(epochs=3), model=model)."
        )
    settings: dict[str, Any] = {name: part for name, part in given.items() if isinstance(part, str)}
    by_setting = {name: part for name, part in given.items() if part is not None and name not in settings}
    _check_objects(by_setting)
    settings |= {name: placeholder(name_of(part)) for name, part in by_setting.items()}

    metric_names, metrics = _sort_metrics(metric)
    if metric is not None:  # the config's built-in metrics stay, and these take the place of its own
        built_in = [name for name in config.metric if not values.names_code(name)]
        settings["metric"] = list(dict.fromkeys([*built_in, *metric_names, *map(placeholder, metrics)]))

    if not isinstance(callbacks, Iterable) or callable(callbacks):
        callbacks = [] if callbacks is None else [callbacks]
    kept = without_outdated(config.given, settings)  # in a run's config.toml, the head's size followed from its data
    return Config(recipe=config.recipe, **kept | settings), Objects(by_setting, metrics, tuple(callbacks))


def _check_objects(by_setting: Mapping[str, Any]) -> None:
    """Refuse what would fail far from its cause."""
    for name, part in by_setting.items():
        is_module_class = isinstance(part, type) and issubclass(part, nn.Module)
        if is_module_class or (name == "model" and not isinstance(part, nn.Module)):
            raise UserError(f"{name}= got {name_of(part)}, which is no torch.nn.Module. Build one, and pass that.")


@contextmanager
def restoring_rates(optimizer: Any) -> Iterator[None]:
    """Give the user's optimizer its learning rates back afterwards, if `optimizer` is one.

    A run takes them for its peak rates, and overwrites them at each step. Left so, they would make the next call with
    this optimizer another run, whose peak is the rate that this one stopped at.
    """
    if not isinstance(optimizer, Optimizer):
        yield
        return
    rates = [group["lr"] for group in optimizer.param_groups]
    try:
        yield
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=False):  # a callback may have added a group
            group["lr"] = rate


@contextmanager
def restoring_trainable(model: nn.Module | None) -> Iterator[None]:
    """Undo any freezing of the user's model afterwards. Left so, the next call would train only that part too."""
    before = [(parameter, parameter.requires_grad) for parameter in model.parameters()] if model is not None else []
    try:
        yield
    finally:
        if model is not None:
            merge_adapters(model)
        for parameter, was_trainable in before:
            parameter.requires_grad = was_trainable


def _sort_metrics(metric: Any) -> tuple[list[str], dict[str, Any]]:
    """(names, objects by name), from one metric, a list of them, or a dict that names them."""
    if metric is None:
        return [], {}
    if isinstance(metric, Mapping) and not callable(metric):
        if any(isinstance(part, str) for part in metric.values()):
            raise UserError("metric= cannot rename a built-in metric. Give its name in a list.")
        return [], {str(name): part for name, part in metric.items()}
    listed = list(metric) if isinstance(metric, list | tuple) else [metric]
    objects: dict[str, Any] = {}
    for part in listed:
        if not isinstance(part, str):
            _add_metric(objects, name_of(part).strip("<>"), part)
    return [part for part in listed if isinstance(part, str)], objects


def _add_metric(metrics: dict[str, Any], name: str, metric: Any) -> None:
    if name in metrics:
        raise UserError(f"Two metrics are called {name}. Rename one, or pass metric={{'a': first, 'b': second}}.")
    metrics[name] = metric


def check_objects_are_given(config: Config, objects: Objects) -> None:
    """A stored config may name an object that this call lacks, and an optimizer needs the model that it is for."""
    missing = [name for name in REPLACE_A_SETTING if name not in objects.by_setting]
    refuse_placeholders(config, missing, "Pass it again, or give {flag} file.py:function.")
    optimizer = objects.by_setting.get("optimizer")
    if isinstance(optimizer, Optimizer) and config.lora:
        raise UserError(
            "optimizer= cannot hold the adapters that --lora adds. Pass a function of (groups, lr) instead."
        )
    if isinstance(optimizer, Optimizer) and not user_code.split_reference(config.model):
        of_model = set(objects.by_setting.get("model", nn.Module()).parameters())
        if not any(parameter in of_model for group in optimizer.param_groups for parameter in group["params"]):
            raise UserError(
                "optimizer= holds none of the model's parameters, so nothing would be trained. Build it from the very "
                "model that you pass as model=, or pass a function of (parameter_groups, lr) that returns an optimizer."
            )


def refuse_settings_without_effect(command: Config) -> None:
    """A train step takes the place of the built-in loss. A loss of the user's still serves in evaluation."""
    names = ["label_smoothing", "class_weights", "balance_loss"]
    if not values.names_code(command.loss or ""):
        names.append("loss")
    chosen = command.given.keys() - set(command.derived)
    unused = [flag(name) for name in names if name in chosen and getattr(command, name)]
    if command.train_step and unused:
        raise UserError(
            f"--train-step computes its own loss, so {' and '.join(unused)} would have no effect. Leave that out, and "
            "do it in your step."
        )


@dataclass(frozen=True)
class Parts:
    """Each is None, or empty, if the run uses dtrain's own."""

    transform: Callable[[Any], Any] | None
    eval_transform: Callable[[Any], Any] | None
    optimizer: Any
    train_step: Callable[..., Any] | None
    schedule: Callable[[int, int], float] | None
    callbacks: tuple[Callable[..., Any], ...]


def load_parts(config: ResolvedConfig, objects: Objects) -> Parts:
    """It runs the files that the config names. The model, the data, the loss and the metrics load by themselves."""
    callbacks = (user_code.load_callable(text, "--callback") for text in config.callback)
    return Parts(  # callbacks come last, so that a module which they share with another part counts as that part's
        transform=load_part("transform", config, objects),
        eval_transform=load_part("eval_transform", config, objects),
        optimizer=objects.by_setting.get("optimizer"),
        train_step=_takes(load_part("train_step", config, objects), "--train-step", "model", "batch"),
        schedule=_takes(load_part("schedule", config, objects), "--schedule", "step", "total_steps"),
        callbacks=tuple(_takes(one, "--callback", "report") for one in (*callbacks, *objects.callbacks)),
    )


def load_part(name: str, config: Config, objects: Objects | None = None) -> Any:
    """The object that was passed for the setting `name`, or the function that it names, or else None."""
    if objects and name in objects.by_setting:
        return objects.by_setting[name]
    refuse_placeholders(config, [name])
    text = getattr(config, name)
    has_built_in_choices = name in ("loss", "schedule")
    if has_built_in_choices and not user_code.split_reference(text):
        return None
    return user_code.load_callable(text, flag(name))


def _takes(function: Any, flag: str, *arguments: str) -> Any:
    """`function`, once it is known that it can be called with so many arguments."""
    if function is None or (user_code.accepts(function, len(arguments)) and not isinstance(function, type)):
        return function
    raise UserError(f"{flag} {name_of(function)} must be a function of ({', '.join(arguments)}).")


def load_losses(config: ResolvedConfig, task: Task, objects: Objects, train_data: LabelledData | None) -> Losses:
    """The task's loss of that name; or the user's own, which then serves in evaluation too."""
    own = load_part("loss", config, objects)
    if own is None:
        task.check_loss_name(config.loss)
        return task.losses(config.loss, config, train_data)
    return Losses(train=OwnLoss(own), evaluation=OwnLoss(own))


def own_metric_origins(config: Config, objects: Objects) -> dict[str, Any]:
    """For each metric of the user's, by name: the object itself, or the text `file.py:function`."""
    origins = dict(objects.metrics)
    for text in config.metric:
        reference = user_code.split_reference(text)
        if reference:
            _add_metric(origins, reference.function, text)
        elif values.names_code(text) and text not in map(placeholder, objects.metrics):
            raise UserError(f"This run's metric {text} was passed in from Python. Pass it again, or give --metric.")
    return origins


def load_metrics(config: ResolvedConfig, task: Task, loss: Loss, objects: Objects) -> Metrics:
    """Everything that `--metric` names, and a built-in metric that only `--best-by` does."""
    own = {}
    for name, origin in own_metric_origins(config, objects).items():
        if isinstance(origin, str):
            origin = user_code.load_callable(origin, "--metric", num_classes=task.num_outputs)
        own[name] = origin
    names = [text for text in config.metric if not values.names_code(text)]
    metrics = Metrics(task, loss, config.topk, names, own)
    if plain_key(config.best_by) in task.metric_names and not metrics.reports(config.best_by):
        return Metrics(task, loss, config.topk, [*names, config.best_by], own)
    return metrics


@dataclass(frozen=True)
class OwnLoss:
    """The user's loss, as a mean over the samples."""

    function: Callable[[Tensor, Tensor], Tensor]

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.function(outputs, targets).mean()


class OwnModules:
    """The loss and the train step, where they are modules or methods of modules. It moves them to the device.

    Their state is what training changes. Constants, such as class weights or a frozen teacher, are not stored, so
    another value of one shows as another behaviour, and is not overwritten by the checkpoint's.

    Args:
        loss: The run's loss.
        train_step: The user's step, if any.
        device: This rank's.
        are_trained: False leaves `modules` empty.
    """

    def __init__(self, loss: Loss, train_step: Any, device: torch.device, are_trained: bool = True) -> None:
        parts = {"loss": loss.function if isinstance(loss, OwnLoss) else None, "train_step": train_step}
        owners = {name: part.__self__ if inspect.ismethod(part) else part for name, part in parts.items()}
        self._holders = [one for one in owners.values() if hasattr(one, "__dict__") and not inspect.isclass(one)]
        modules = {name: owner for name, owner in owners.items() if isinstance(owner, nn.Module) and are_trained}
        self.modules = nn.ModuleDict(modules).to(device)
        self.are_trained = are_trained
        self._unchanged = {
            name: value.to("cpu", copy=True)
            for name, value in self.modules.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and not value.requires_grad and not nn.parameter.is_lazy(value)
        }

    def trainable(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """By name, the trainable parameters that are not also the model's."""
        of_model = set(model.parameters())
        named = self.modules.named_parameters(prefix="own")
        return {name: parameter for name, parameter in named if parameter.requires_grad and parameter not in of_model}

    def without_trace(self, for_backward: bool = False) -> AbstractContextManager[None]:
        """Undoes what a trial or a validation does to the loss and the step."""
        return without_trace(*self._holders, for_backward=for_backward)

    def state_dict(self) -> dict[str, Any]:
        state = self.modules.state_dict()
        self._unchanged = {name: old for name, old in self._unchanged.items() if torch.equal(state[name].cpu(), old)}
        return {name: value for name, value in state.items() if name not in self._unchanged}

    def fits(self, state: Mapping[str, Any]) -> bool:
        """Whether `state` is of modules with this structure."""
        own = self.modules.state_dict(keep_vars=True)
        tensors = {name: value for name, value in own.items() if isinstance(value, Tensor)}
        trainable = {name for name, value in tensors.items() if value.requires_grad}
        shaped = [name for name in state if name in tensors and not nn.parameter.is_lazy(own[name])]
        return trainable <= state.keys() <= own.keys() and all(own[name].shape == state[name].shape for name in shaped)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.modules.load_state_dict(state, strict=False)
        self._unchanged = {name: value for name, value in self._unchanged.items() if name not in state}


def prepare_for_evaluation(loss: Loss, name: str, header: Mapping[str, Any] | None, device: torch.device) -> None:
    """Give the loss called `name` what it has learnt in the run of `header`, if it is that run's loss."""
    own = OwnModules(loss, None, device)
    own.modules.eval()
    if header and header.get("config", {}).get("loss") == name:
        own.load_state_dict(header.get("own_modules", {}))
