"""Saving and loading with `torch.load(weights_only=True)`, which runs no code from the file.

That loader takes only tensors and plain data. This module turns a state into such data before it is written, and
reads the files of other programs, which often hold a little more.
"""

import io
from collections import OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dtrain.errors import UserError

Place = tuple[Any, ...]  # the keys and indices that lead to an entry of nested dicts, lists and tuples

_PLAIN_TYPES = (type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter)
_NUMBER_KINDS = "biufc"  # NumPy's codes for booleans, integers, and real and complex floats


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


def map_entries(value: Any, function: Callable[[Any, Place], Any], place: Place = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with `function(entry, its place)` for each other entry."""
    if isinstance(value, Mapping):
        mapped = {}
        for key, item in value.items():
            plain_key = map_entries(key, _storable, (*place, key))
            mapped[plain_key] = map_entries(item, function, (*place, plain_key))
        return mapped
    if type(value) in (list, tuple):
        return type(value)(map_entries(item, function, (*place, index)) for index, item in enumerate(value))
    return function(value, place)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors in nested dicts, lists and tuples."""
    entries: list[Any] = []
    map_entries(value, lambda entry, _place: entries.append(entry))
    return [entry for entry in entries if isinstance(entry, torch.Tensor)]


def to_storable(state: Mapping[str, Any]) -> tuple[dict[str, Any], dict[Place, str]]:
    """`state` as data that `weights_only=True` loads: NumPy's scalars become Python's, and its arrays tensors.

    Returns:
        The converted state, which shares its tensors with `state`; and the dtype of each NumPy entry by its place,
        for `restore_numpy`.

    Raises:
        UserError: If an entry has no such form.
    """
    numpy_dtypes = {}

    def convert(value: Any, place: Place) -> Any:
        if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in _NUMBER_KINDS:
            numpy_dtypes[place] = value.dtype.name
        return _storable(value, place)

    return map_entries(state, convert), numpy_dtypes


def restore_numpy(state: Mapping[str, Any], numpy_dtypes: Mapping[Place, str]) -> dict[str, Any]:
    """Undo `to_storable`, so that a continued run computes with the very types that an unbroken one has."""

    def restore(value: Any, place: Place) -> Any:
        if place not in numpy_dtypes:
            return value
        if not isinstance(value, torch.Tensor):
            return np.dtype(numpy_dtypes[place]).type(value)
        if place[:2] == ("optimizer", "state"):  # `Optimizer.load_state_dict` fails on an array there
            return value
        return value.numpy()

    return map_entries(state, restore)


def _storable(value: Any, place: Place) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, np.ndarray) and value.dtype.kind in _NUMBER_KINDS:
        value = torch.from_numpy(value.astype(value.dtype.name, order="C"))  # a copy, in this machine's byte order
    if type(value) in _PLAIN_TYPES or _loads_again(value):
        return value
    entry = "state" + "".join(f"[{key!r}]" for key in place)
    raise UserError(
        f"A checkpoint cannot hold {entry}, of type {type(value).__name__}: it could not be read back without "
        "running code. Keep only tensors, NumPy arrays, numbers, text, and lists, tuples and dicts of those in the "
        "state_dict() of the model and the optimizer."
    )


def _loads_again(value: Any) -> bool:
    file = io.BytesIO()
    try:
        torch.save(value, file)
        file.seek(0)
        torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # pickling calls the object's own methods, which may raise anything
        return False
    return True
