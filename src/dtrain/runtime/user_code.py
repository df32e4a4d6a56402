"""Loading `file.py:function`."""

import inspect
import os
import sys
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.config.redaction import is_command
from dtrain.errors import UserError, did_you_mean


class Reference(NamedTuple):
    file: Path  # absolute
    function: str  # empty if it was left out

    def __str__(self) -> str:
        return f"{self.file}:{self.function}"


def is_installed(file: str) -> bool:
    """Whether `file` is part of an installed library, in `site-packages` or `dist-packages`."""
    return "-packages/" in file


def split_reference(text: object) -> Reference | None:
    """The file and the function that `text` names, or None if it names something else."""
    if not isinstance(text, str) or is_command(text):
        return None
    if text.endswith(".py"):
        return Reference(Path(text).expanduser().absolute(), "")
    file, _, function = text.rpartition(":")
    return Reference(Path(file).expanduser().absolute(), function) if file.endswith(".py") else None


def rewrite_references(settings: Mapping[str, Any], rewrite: Callable[[Reference], Reference]) -> dict[str, Any]:
    """Those of `settings` that name the user's functions, with each such name put through `rewrite`."""

    def rewritten(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rewritten, value))
        reference = split_reference(value)
        return str(rewrite(reference)) if reference else value

    after = {name: rewritten(value) for name, value in settings.items()}
    return {name: value for name, value in after.items() if value != settings[name]}


def load(text: str, flag: str) -> Any:
    """The object that `file.py:function` names. `flag` is the setting that gave it, for messages."""
    reference = split_reference(text)
    if reference is None or not reference.function:
        raise UserError(f"{flag} {text.removesuffix(':')}: name a function in a file, as in file.py:function.")
    file, function = reference
    if not file.is_file():
        raise UserError(f"{flag}: there is no file {file}. Check the path.")
    module = _run_file(file)
    if not hasattr(module, function):
        raise UserError(f"{flag}: {file} defines no {function!r}.{did_you_mean(function, vars(module))}")
    return getattr(module, function)


def load_callable(text: str | None, flag: str, **offered: Any) -> Any:
    """The function that `text` names, or what a factory of that name returns. None if `text` is None.

    A factory is a class, or a function that takes no arguments besides some of `offered`.
    """
    if text is None:
        return None
    found = load(text, flag)
    if inspect.isclass(found) or inspect.isfunction(found):
        accepted = parameters(found)
        if inspect.isclass(found) or set(accepted) <= offered.keys():
            return found(**{name: value for name, value in offered.items() if name in accepted})
    return found


def parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def accepts(function: Any, count: int) -> bool:
    """Whether `function` can be called with `count` positional arguments."""
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # some built-in functions do not tell
        pass
    return True


_modules: dict[tuple[Path, bytes], types.ModuleType] = {}
_first_imported_by: dict[str, Path] = {}  # by a module's name, the user's file that was running then


def _run_file(file: Path) -> types.ModuleType:
    # It is compiled from its text, because a .pyc can hide an edit of the same length within the same second.
    text = file.read_bytes()
    if (file, text) not in _modules:
        module = types.ModuleType(f"dtrain_user_{len(_modules)}_{file.stem.replace('.', '_')}")
        module.__file__ = str(file)
        sys.modules[module.__name__] = module
        _NeighbourFinder.allow(file.parent)
        before = set(sys.modules)
        exec(compile(text, str(file), "exec"), vars(module))
        _first_imported_by.update(dict.fromkeys(set(sys.modules) - before, file))
        _modules[file, text] = module
    return _modules[file, text]


def imported_beside(file: Path, but_not_by: Collection[Path] = ()) -> list[Path]:
    """The modules and packages next to `file` that have been imported, unless by one of the files `but_not_by`."""
    folder, found = os.path.abspath(file.parent), set()
    neighbours = {name.removesuffix(".py") for name in os.listdir(folder)} - {"dtrain"}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] not in neighbours or _first_imported_by.get(name) in but_not_by:
            continue
        # Not `module.__file__`: asking a lazy module for an attribute would import it.
        path = os.path.abspath(getattr(module, "__dict__", {}).get("__file__") or "")
        relative = Path(os.path.relpath(path, folder))
        if relative.suffix == ".py" and relative.parts[0].removesuffix(".py") == name.partition(".")[0]:
            found.add(file.parent / relative)
    return sorted(found - {file})


class _NeighbourFinder:
    """Lets a user's file import the modules beside it, as a script can, at its top or inside a function.

    Putting the folder on `sys.path` would do that too, but would also change what the rest of the process imports.
    This finder answers only while code from that very folder is running.
    """

    _folders: tuple[str, ...] = ()

    @classmethod
    def allow(cls, folder: Path) -> None:
        cls._folders = tuple({*cls._folders, str(folder)})
        if cls not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), cls)

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if path is not None:  # a submodule, which its package finds
            return None
        frame = inspect.currentframe()
        while frame:
            file = frame.f_code.co_filename
            folders = [folder for folder in cls._folders if file.startswith(f"{folder}/")]
            if folders and not is_installed(file):  # an environment may lie inside the user's folder
                return PathFinder.find_spec(name, [*sorted(folders, reverse=True), *sys.path])
            frame = frame.f_back
        return None
