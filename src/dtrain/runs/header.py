"""A checkpoint's *header*: what it says about its run, without the tensors."""

from pathlib import Path

from dtrain.errors import UserError
from dtrain.runs import checkpoint
from dtrain.runs.checkpoint import State

_STATE_OF_TRAINING = {"model", "ema", "optimizer", "optimizer_parameters", "scaler", "progress"}


def header_of(state: State) -> State:
    return {key: value for key, value in state.items() if key not in _STATE_OF_TRAINING}


def read_header(path: Path) -> State | None:
    """None if the file is no checkpoint of dtrain's, such as a file of plain weights."""
    try:
        return header_of(checkpoint.read(path))
    except UserError:
        return None
