"""Saving and loading with `torch.load(weights_only=True)`, which runs no code from the file.

That loader takes only tensors and plain data. This module turns a state into such data before it is written, and
reads the files of other programs, which often hold a little more.
"""

import io
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtrain.errors import UserError

_PLAIN_TYPES = (type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter)


def _numpy_globals() -> list[Any]:
    """What a pickle of NumPy's numbers, text and arrays refers to. Arrays of Python objects are left out."""
    allowed: list[Any] = [np.ndarray, np.dtype]
    allowed += {type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDU"}
    for example in (np.float64(0), np.zeros(0)):
        rebuild: Any = example.__reduce__()[0]
        for package in ("numpy.core", "numpy._core"):  # NumPy 1 and NumPy 2
            allowed.append((rebuild, f"{package}.multiarray.{rebuild.__name__}"))
    return allowed


class _Skipped:
    """Stands in for every class and function that a file names, and gives an empty dict in place of its result."""

    def __new__(cls, *_arguments: Any) -> Any:
        return OrderedDict()  # the one type to which torch's loader can add both items and attributes


def load(source: bytes | Path, skip_objects: bool = False) -> Any:
    """Load what `torch.save` wrote, onto the CPU. Besides tensors and plain data it takes NumPy's numbers.

    Args:
        source: The file's bytes; or its path, to map it into memory without reading the tensors.
        skip_objects: Put a dict in the place of any other object, such as the `argparse.Namespace` of a training
            script, instead of failing. The object's class is neither imported nor called.

    Raises:
        Exception: Nearly any, if the file is damaged. `pickle.UnpicklingError` if it holds other objects.
    """

    def opened() -> Any:
        return io.BytesIO(source) if isinstance(source, bytes) else source

    # Leaving the block takes the entries off torch's list again, so those that the user put there are not passed.
    users_own = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in _numpy_globals() if entry not in users_own]):
        has_pickle_to_inspect = isinstance(source, Path) or source.startswith(b"PK")  # not the format before 1.6
        names = []
        if skip_objects and has_pickle_to_inspect:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(opened())
        with torch.serialization.safe_globals([(_Skipped, name) for name in names]):
            return torch.load(opened(), map_location="cpu", weights_only=True, mmap=isinstance(source, Path))


def storable(value: Any, copy: bool, entry: str = "state") -> Any:
    """Nested dicts, lists and tuples as data that `weights_only=True` loads. NumPy's numbers become Python's.

    Args:
        value: The state.
        copy: Whether each tensor is copied to the CPU. A `state_dict` refers to the live weights, which the next step
            would change while they were being written.
        entry: The name of `value`, for the message.

    Raises:
        UserError: If an entry has no such form.
    """
    if isinstance(value, Mapping):
        return {storable(key, copy, entry): storable(item, copy, f"{entry}[{key!r}]") for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(storable(item, copy, f"{entry}[{index}]") for index, item in enumerate(value))
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) not in _PLAIN_TYPES and not _loads_again(value):
        raise UserError(
            f"A checkpoint cannot hold {entry}, of type {type(value).__name__}: it could not be read back without "
            "running code. Keep only tensors, numbers, text, and lists, tuples and dicts of those in the "
            "state_dict() of the model and the optimizer."
        )
    return value.detach().to("cpu", copy=True) if copy and isinstance(value, torch.Tensor) else value


def _loads_again(value: Any) -> bool:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # pickling calls the object's own methods, which may raise anything
        return False
    return True
