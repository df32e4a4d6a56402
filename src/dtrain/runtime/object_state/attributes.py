"""Which attributes of an object say what it is, as opposed to what it has done so far or where it runs."""

import functools
import inspect
from contextlib import suppress
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from dtrain.runtime.object_state.code import is_users_class
from dtrain.runtime.object_state.values import short_digest

# Objects of these packages belong to one process, and hold its times, ids and addresses.
_PROCESS_PACKAGES = (
    *("asyncio", "concurrent", "logging", "multiprocessing", "os", "queue", "socket", "subprocess", "tempfile"),
    *("threading", "loguru", "mlflow", "rich", "tensorboardX", "tqdm", "wandb"),
    *("torch.cuda", "torch.distributed", "torch.profiler", "torch.utils.hooks", "torch.utils.tensorboard"),
)
_MODULE_BOOKKEEPING = {*vars(nn.Module()), "_compiled_call_impl", "_is_hf_initialized"}
_DOWNLOAD_DETAILS = {"default_cfg", "pretrained_cfg"}  # timm's addresses and licences, which its releases edit
_METRIC_BOOKKEEPING = {
    *("update", "compute", "_update_signature", "_update_count", "_computed", "_forward_cache", "_cache", "_device"),
    *("_dtype", "_to_sync", "_should_unsync", "_is_synced", "_enable_grad", "_defaults", "_persistent", "_reductions"),
}
_OPTIMIZER_BOOKKEEPING = {"defaults", "state", "step", "_opt_called", "_warned_capturable_if_run_uncaptured"}
# An Albumentations transform's latest draw, and its generators, which dtrain replaces for each sample.
_ALBUMENTATIONS_STATE = {"params", "random_generator", "py_random", "seed", "_base_seed"}
_NOT_HYPERPARAMETERS = {"params", "param_names", "foreach", "fused", "capturable"}


def derives_from(kind: type, *packages: str) -> bool:
    """Whether a library's class from one of `packages` is among the bases. This imports none of them."""
    prefixes = tuple(f"{package}." for package in packages)
    return any(f"{base.__module__}.".startswith(prefixes) and not is_users_class(base) for base in kind.__mro__)


@functools.lru_cache(maxsize=1024)
def is_opaque(kind: type) -> bool:
    """Whether attributes fail to tell what such an object is: a lock, a file, a generator, a logger, a device."""
    if derives_from(kind, *_PROCESS_PACKAGES):
        return True
    # A class that is written in C, which its __new__ shows, keeps its state where Python cannot see it.
    bases = [base for base in kind.__mro__ if base not in (object, SimpleNamespace)]
    if any(isinstance(vars(base).get("__new__"), BuiltinFunctionType) for base in bases):
        return True
    return kind is not object and not any(
        "__dict__" in vars(base) or "__slots__" in vars(base) for base in kind.__mro__
    )


def attributes_of(value: Any, with_weights: bool) -> dict[str, Any]:
    """The attributes that count, by name. `with_weights` includes a module's parameters, buffers and mode."""
    kind = type(value)
    found = _stored_attributes(value)
    if isinstance(value, nn.Module):
        found = _of_module(value, found, with_weights)
    if derives_from(kind, "torchmetrics"):
        found = _of_metric(value, found)
    if callable(value) and derives_from(kind, "albumentations"):
        found = {name: item for name, item in found.items() if name not in _ALBUMENTATIONS_STATE}
    if isinstance(value, torch.optim.Optimizer):
        found = _of_optimizer(value, found)
    return _without_defaults(kind, found)


def _stored_attributes(value: Any) -> dict[str, Any]:
    found = {str(name): item for name, item in getattr(value, "__dict__", {}).items()}
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, functools.cached_property):
                found.pop(name, None)  # it is there only once it has been asked for
            elif isinstance(member, MemberDescriptorType) and "__slots__" in vars(base):
                with suppress(AttributeError):  # an empty slot
                    found[name] = member.__get__(value)
    return found


def _of_module(module: nn.Module, stored: dict[str, Any], with_weights: bool) -> dict[str, Any]:
    found = {name: item for name, item in stored.items() if name not in _MODULE_BOOKKEEPING | _DOWNLOAD_DETAILS}
    for name in list(found):
        if f"{name}_orig" in module._parameters or f"{name}_v" in module._parameters:
            del found[name]  # pruning and weight normalisation compute it from those parameters
    found |= module._modules.items()
    if isinstance(module, nn.Sequential | nn.ModuleDict):
        found["(order)"] = " ".join(module._modules.keys())
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]
    own_hooks = [hook for hook in hooks if not _is_dtrains(hook)]
    if own_hooks:
        found["(hooks)"] = own_hooks
    if with_weights:
        tensors = [*module._parameters.items(), *module._buffers.items()]  # a scripted module's are not dicts
        found |= {name: item for name, item in tensors if item is not None}
        if not module.training:
            found["training"] = False
    return found


def _is_dtrains(hook: Any) -> bool:
    function = hook.func if isinstance(hook, functools.partial) else hook
    return str(getattr(function, "__module__", "")).startswith("dtrain.")


def _of_metric(metric: Any, stored: dict[str, Any]) -> dict[str, Any]:
    left_out = {*_METRIC_BOOKKEEPING, *vars(metric).get("_defaults", ()), "training"}  # _defaults names its state
    kind: type = type(metric)
    if not is_users_class(kind):
        left_out |= {name for name in stored if name.startswith("_")}
    return {name: item for name, item in stored.items() if name not in left_out}


def _of_optimizer(optimizer: torch.optim.Optimizer, stored: dict[str, Any]) -> dict[str, Any]:
    found = {
        name: item
        for name, item in stored.items()
        if name not in _OPTIMIZER_BOOKKEEPING and not name.startswith(("_optimizer_", "_zero_grad_"))
    }
    found["param_groups"] = []
    for group in optimizer.param_groups:
        settings = {name: item for name, item in group.items() if name not in _NOT_HYPERPARAMETERS}
        # The shapes show which parameters these settings are for.
        shapes = [list(parameter.shape) for parameter in group["params"] if not nn.parameter.is_lazy(parameter)]
        found["param_groups"].append(_without_defaults(type(optimizer), settings) | {"shapes": short_digest(shapes)})
    return found


def _without_defaults(kind: type, found: dict[str, Any]) -> dict[str, Any]:
    """Leave out the settings that are at a library's default, so that its next release may add settings."""
    defaults = _library_defaults(kind)
    return {
        name: item
        for name, item in found.items()
        if not (name in defaults and type(item) is type(defaults[name]) and item == defaults[name])
    }


@functools.lru_cache(maxsize=1024)
def _library_defaults(kind: type) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for base in reversed(kind.__mro__):
        constructor = vars(base).get("__init__")
        if inspect.isfunction(constructor) and not is_users_class(base):
            defaults |= {name: item.default for name, item in inspect.signature(constructor).parameters.items()}
    return {name: item for name, item in defaults.items() if isinstance(item, bool | int | float | str | None)}
