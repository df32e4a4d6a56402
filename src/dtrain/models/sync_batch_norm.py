"""`--sync-bn`: making a model's batch norms take their statistics over the samples of all ranks.

torch's `convert_sync_batchnorm` puts a new `SyncBatchNorm` in place of each batch norm. Whatever else the old layer
did is lost without a word: its hooks, and a subclass's own `forward`, such as the activation in timm's
`BatchNormAct2d`. Here each layer stays the same object, with its tensors, hooks and children, and only its class
changes. A layer for which no class does the same work is refused.
"""

import sys
from collections.abc import Callable

from torch import Tensor, nn

from dtrain.errors import UserError
from dtrain.models.modes import BatchNorm


# Each is still an instance of its plain class, for code that looks for batch norms with `isinstance`.
class SyncBatchNorm1d(nn.SyncBatchNorm, nn.BatchNorm1d):
    """A `BatchNorm1d` over all ranks."""


class SyncBatchNorm2d(nn.SyncBatchNorm, nn.BatchNorm2d):
    """A `BatchNorm2d` over all ranks."""


class SyncBatchNorm3d(nn.SyncBatchNorm, nn.BatchNorm3d):
    """A `BatchNorm3d` over all ranks."""


class SyncBatchNormAct2d(SyncBatchNorm2d):
    """timm's `BatchNormAct2d` over all ranks: the norm, and then its dropout and its activation."""

    drop: Callable[[Tensor], Tensor]
    act: Callable[[Tensor], Tensor]

    def forward(self, input: Tensor) -> Tensor:
        return self.act(self.drop(super().forward(input)))


def synchronize_batch_norms(model: nn.Module) -> None:
    """Change the batch norms that are in training mode, in place. The state dict stays as it is.

    Put the model in training mode first. A norm that is in evaluation mode even then is frozen: it takes no
    statistics, and is left alone.

    Raises:
        UserError: If a layer would compute something else afterwards. No layer has been changed then.
    """
    changes = []
    for name, layer in model.named_modules():
        if layer.training and _is_batch_norm(layer) and not isinstance(layer, nn.SyncBatchNorm):
            synchronized = _synchronized_class(layer)
            if synchronized is None:
                raise UserError(
                    f"--sync-bn cannot convert the layer {name}, a {type(layer).__name__}, without changing what it "
                    "computes. Build it from torch.nn.SyncBatchNorm yourself, or leave out --sync-bn."
                )
            changes.append((layer, synchronized))
    for layer, synchronized in changes:
        layer.__class__ = synchronized
        layer.process_group = None  # all ranks


def _is_batch_norm(layer: nn.Module) -> bool:
    name_before_scripting = getattr(layer, "original_name", "")
    return isinstance(layer, BatchNorm) or str(name_before_scripting).startswith("BatchNorm")


def _synchronized_class(layer: nn.Module) -> type[nn.SyncBatchNorm] | None:
    """The class that does the work of `layer` over all ranks, or None if there is none."""
    known: dict[type, type[nn.SyncBatchNorm]] = {
        nn.BatchNorm1d: SyncBatchNorm1d,
        nn.BatchNorm2d: SyncBatchNorm2d,
        nn.BatchNorm3d: SyncBatchNorm3d,
    }
    timm_layers = sys.modules.get("timm.layers")  # whoever built one of timm's layers has imported it
    if timm_layers:
        known[timm_layers.BatchNormAct2d] = SyncBatchNormAct2d
    if "forward" in vars(layer):
        return None
    for ancestor in type(layer).__mro__:
        if ancestor in known:
            return known[ancestor]
        if _adds_behaviour(ancestor):
            return None
    return None


def _adds_behaviour(subclass: type) -> bool:
    """Whether a class defines more than a constructor, which has done its work by the time of the conversion."""
    for name, member in vars(subclass).items():
        is_bookkeeping = name.startswith("__") and not callable(member)  # such as `__doc__` and `__module__`
        if name != "__init__" and not is_bookkeeping:
            return True
    return False
