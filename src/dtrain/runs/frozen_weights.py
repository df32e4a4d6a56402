"""The weights that `--lora` or `--train-blocks` leaves frozen: stored once, beside checkpoints that lack them.

They never change, and are most of the model. A state lists their names under "frozen", and a checkpoint's file names
their file under "frozen_file". That name is a hash of the tensors. So it verifies them, no checkpoint can be completed
with another run's, and nodes that each write a copy agree on it.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtrain.errors import UserError
from dtrain.runs import pickling

_HASH_DIGITS = 16


def taken_from(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """The frozen weights of a whole state, on the CPU. Its moving average has the same ones."""
    return {name: state["model"][name].detach().cpu().contiguous() for name in state["frozen"]}


def left_out(state: dict[str, Any], file: str | None) -> dict[str, Any]:
    """`state` without its frozen weights, which are in the `file` of that name."""
    frozen = set(state.get("frozen", ()))
    if not frozen:
        return state
    kinds = [kind for kind in ("model", "ema") if state[kind]]
    trained = {kind: {name: value for name, value in state[kind].items() if name not in frozen} for kind in kinds}
    return state | trained | {"frozen_file": file}


def put_back(state: dict[str, Any], checkpoint: Path) -> dict[str, Any]:
    """Undo `left_out`, for the `state` that was read from the file `checkpoint`."""
    if "frozen_file" not in state:
        return state
    path = checkpoint.resolve().with_name(state["frozen_file"])
    frozen = read(path)
    if frozen is None:
        raise UserError(
            f"{checkpoint} holds only what its run trained. The other weights belong beside it, in {path.name}, which "
            f"is {'damaged' if path.exists() else 'missing'}. Copy that file from the run's checkpoints/ folder. "
            "`dtrain export` makes one file that has all the weights."
        )
    whole = {kind: frozen | state[kind] for kind in ("model", "ema") if state[kind]}
    return {key: value for key, value in (state | whole).items() if key != "frozen_file"}


def file_name(tensors: Mapping[str, Tensor]) -> str:
    """It does not end in `.pt`, so that `checkpoints/*.pt` are all checkpoints."""
    hasher = hashlib.sha256()
    for name, tensor in tensors.items():
        hasher.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        hasher.update(tensor.flatten().view(torch.uint8).numpy().data)
    return f"frozen-{hasher.hexdigest()[:_HASH_DIGITS]}.pth"


def files_in(folder: Path) -> list[Path]:
    """Those in a run's `checkpoints/` folder."""
    return sorted(folder.glob(f"frozen-{'[0-9a-f]' * _HASH_DIGITS}.pth"))


def read(path: Path) -> dict[str, Tensor] | None:
    """None if the file is missing or damaged."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UserError(f"Cannot read the frozen weights {path}: {error.strerror}.") from error
    try:
        tensors = pickling.load(data)
        return tensors if file_name(tensors) == path.name else None
    except MemoryError:
        raise
    except Exception:  # torch raises nearly anything on damaged input
        return None
