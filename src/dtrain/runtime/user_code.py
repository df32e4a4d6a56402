"""Loading `file.py:function`."""

import inspect
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dtrain.errors import UserError, did_you_mean

_loaded: dict[tuple[Path, bytes], types.ModuleType] = {}


def split_reference(text: object) -> tuple[Path, str] | None:
    """(file, function) if `text` names a function in a file. The function is '' if it was left out."""
    if not isinstance(text, str) or text.startswith("pipe:"):
        return None
    file, _, function = (text, "", "") if text.endswith(".py") else text.rpartition(":")
    return (Path(file).expanduser().absolute(), function) if file.endswith(".py") else None


def load(reference: str, flag: str) -> Any:
    path, name = split_reference(reference) or (None, "")
    if path is None or not name:
        raise UserError(f"{flag} {reference}: name a function in a file, as in file.py:function.")
    if not path.is_file():
        raise UserError(f"{flag}: there is no file {path}. Check the path.")
    module = _run(path)
    if not hasattr(module, name):
        raise UserError(f"{flag}: {path} defines no {name!r}.{did_you_mean(name, vars(module))}")
    return getattr(module, name)


def _run(path: Path) -> types.ModuleType:
    # Compiled from the text: a .pyc can hide an edit of the same length within the same second.
    text = path.read_bytes()
    if (path, text) not in _loaded:
        module = types.ModuleType(f"dtrain_user_{len(_loaded)}_{path.stem.replace('.', '_')}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module
        sys.path.insert(0, str(path.parent))  # so that it can import its neighbours, as a script can
        exec(compile(text, str(path), "exec"), vars(module))
        _loaded[path, text] = module
    return _loaded[path, text]


def load_callable(reference: str | None, flag: str) -> Callable[..., Any] | None:
    """A transform, loss or metric. A class, or a function without parameters, is called to make it."""
    if reference is None:
        return None
    found = load(reference, flag)
    makes_it = inspect.isclass(found) or (inspect.isfunction(found) and not parameters(found))
    return found() if makes_it else found


def parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def name_of(part: Any) -> str:
    return getattr(part, "__name__", type(part).__name__)
