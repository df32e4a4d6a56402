"""Training only a part of a model: its head (`--freeze-backbone`), its last blocks (`--train-blocks`), or `--lora`."""

from torch import nn

from dtrain.config import ModelConfig
from dtrain.errors import UserError
from dtrain.models.adapters import add_adapters
from dtrain.models.blocks import block_names


def freezing_flag(config: ModelConfig) -> str | None:
    """The flag by which the run trains only a part of its model, or None if it trains all of it."""
    if config.lora:
        return "--lora"
    if config.train_blocks:
        return "--train-blocks"
    return "--freeze-backbone" if config.freeze_backbone else None


def freeze(model: nn.Module, head: set[str], config: ModelConfig) -> None:
    """Freeze what the settings do not train, and add any adapters. `head` names the head's parameters, which train.

    `--train-blocks` also trains what follows its blocks, such as a last norm. With `--lora` too, those blocks are the
    ones that get adapters.
    """
    flag = freezing_flag(config)
    if flag is None:
        return
    if config.freeze_backbone and flag != "--freeze-backbone":
        raise UserError(
            f"--freeze-backbone and --recipe probe train only the head, and {flag} trains more. Give one of the two."
        )

    if config.freeze_backbone:
        model.requires_grad_(False)
    elif config.lora:
        add_adapters(model, _last_blocks(model, head, config.train_blocks, flag), config.lora)
    else:
        first_block, *_ = _last_blocks(model, head, config.train_blocks, flag)
        for name, parameter in model.named_parameters():
            if name.startswith(f"{first_block}."):
                break
            parameter.requires_grad_(False)
    for name in head:
        model.get_parameter(name).requires_grad_(True)


def _last_blocks(model: nn.Module, head: set[str], count: int | None, flag: str) -> list[str]:
    """The names of the backbone's last `count` blocks, or with None of all."""
    blocks = [block for block in block_names(model) if not any(name.startswith(f"{block}.") for name in head)]
    if not blocks:
        raise UserError(
            f"{flag}: this model has no repeated blocks of layers. Give --freeze-backbone, or train it all."
        )
    if count and count > len(blocks):
        raise UserError(f"--train-blocks {count}: this model has {len(blocks)} blocks. Give at most that many.")
    return blocks[-count:] if count else blocks


def stored_once(model: nn.Module, config: ModelConfig) -> list[str]:
    """The names of the frozen parameters that the run keeps in one file, and not in each of its checkpoints."""
    if not (config.lora or config.train_blocks):
        return []
    return [name for name, parameter in model.named_parameters(remove_duplicate=False) if not parameter.requires_grad]
