"""A checkpoint's *header*: what it says about its run, without the tensors."""

from dtrain.runs.checkpoint import State

_STATE_OF_TRAINING = {"model", "ema", "optimizer", "optimizer_parameters", "scaler", "progress"}


def header_of(state: State) -> State:
    return {key: value for key, value in state.items() if key not in _STATE_OF_TRAINING}
