"""timm's optimizers, as `--optimizer timm/NAME`."""

from typing import Any

from torch.optim import Optimizer

from dtrain.config import OptimConfig
from dtrain.errors import UserError, did_you_mean
from dtrain.runtime.logs import log

PREFIX = "timm/"


def check_name(name: str) -> None:
    """Refuse a name, such as `timm/lion` or `timm/lookahead_adam`, that timm does not know or dtrain cannot step."""
    if _info(name).second_order:
        raise UserError(
            f"--optimizer {name} needs second derivatives, which DDP does not average over the ranks. Choose another."
        )


def build(groups: list[dict[str, Any]], config: OptimConfig, lr: float) -> Optimizer:
    """The optimizer that `config.optimizer` names, with `--momentum` and `--betas` if it has a use for them.

    Betas that suit Adam do not suit every optimizer. So unless `--betas` was changed, each keeps its own.
    """
    import timm.optim

    info = _info(config.optimizer)
    keywords: dict[str, Any] = {"lr": lr, "weight_decay": config.weight_decay, "momentum": config.momentum}
    if config.betas != OptimConfig.betas:
        if not info.has_betas or info.num_betas != 2:
            raise UserError(f"--optimizer {config.optimizer} does not take two betas. Leave out --betas.")
        keywords["betas"] = config.betas
    if "kron" in info.name:  # or it draws from torch's generator, which differs between the ranks
        keywords["deterministic"] = True
    if config.nesterov:
        raise UserError("--nesterov is for --optimizer sgd. In timm the name tells, as in timm/nesterov. Leave it out.")

    try:
        optimizer = timm.optim.create_optimizer_v2(groups, config.optimizer.removeprefix(PREFIX), **keywords)
    except (ImportError, AssertionError, ValueError) as error:  # some need apex or bitsandbytes, and a GPU
        raise UserError(f"timm cannot build --optimizer {config.optimizer} here: {error}") from None
    if "betas" in optimizer.defaults:
        log.info(f"Optimizer {config.optimizer}, with betas {optimizer.defaults['betas']}.")
    return optimizer


def _info(name: str) -> Any:
    import timm.optim

    known = timm.optim.list_optimizers()
    base = name.removeprefix(PREFIX).lower().removeprefix("lookahead_")
    if base not in known:
        hint = did_you_mean(PREFIX + base, (f"{PREFIX}{other}" for other in known))
        raise UserError(f"--optimizer {name}: timm has no such optimizer.{hint}")
    return timm.optim.get_optimizer_info(base)
