"""Which of the user's own modules a `file.py:function` imports. The files are read, and never run."""

import ast
import warnings
from collections.abc import Iterator
from pathlib import Path


def imported_beside(file: Path) -> list[Path]:
    """The modules in the folder of `file`, or in packages there, that it imports directly or through one another.

    Only the import statements at the top level of a module count. Those run at every start, wherever the files lie.
    """
    found, waiting = {file}, [file]
    while waiting:
        for module in _imported_by(waiting.pop(), file.parent):
            if module not in found and module.is_file():
                found.add(module)
                waiting.append(module)
    return sorted(found - {file})


def _imported_by(file: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that the imports in `file` could mean."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):  # running the file reports that
        return
    package = file.relative_to(root).parts[:-1]
    for statement in statements:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield from _files_along(root, alias.name.split("."))
        elif isinstance(statement, ast.ImportFrom):
            start = package[: len(package) - statement.level + 1] if statement.level else ()
            module = statement.module.split(".") if statement.module else []
            for alias in statement.names:
                yield from _files_along(root, [*start, *module, alias.name])


def _files_along(folder: Path, names: list[str]) -> Iterator[Path]:
    """`import a.b` runs `a` and then `a.b`, and each may be a file or a package."""
    if names[0] == "dtrain":  # a copy of it may lie beside the user's files
        return
    for name in names:
        yield folder / f"{name}.py"
        folder /= name
        yield folder / "__init__.py"
