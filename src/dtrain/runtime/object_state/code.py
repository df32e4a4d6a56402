"""Functions and classes: whose they are, what their source says, and which names they use."""

import ast
import dis
import functools
import linecache
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from dtrain.runtime.seeding import digest
from dtrain.runtime.user_code import is_installed

_DTRAIN = f"{Path(__file__).parents[2]}/"
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def _is_library_file(file: str) -> bool:
    return is_installed(file) or file.startswith((_DTRAIN, _STANDARD_LIBRARY, "<frozen"))


def is_users_module(module: ModuleType) -> bool:
    """Whether a module is the user's own, rather than Python's, dtrain's or an installed library's."""
    file = vars(module).get("__file__")
    if file:
        return not _is_library_file(file)
    folders = list(vars(module).get("__path__", ()))  # a package without an __init__.py has these alone
    return module.__name__ == "__main__" or any(not _is_library_file(f"{folder}/") for folder in folders)


def is_users_function(function: FunctionType) -> bool:
    """Whether the user wrote it. The methods that `dataclass` and `namedtuple` generate are not the user's."""
    code = function.__code__
    module_name = function.__globals__.get("__name__", "")
    if code.co_qualname.startswith("__create_fn__") or module_name.startswith("namedtuple_"):
        return False
    if code.co_filename.startswith("<") and _is_library_file(function.__globals__.get("__file__") or ""):
        return False
    return not _is_library_file(code.co_filename)


@functools.lru_cache(maxsize=1024)
def is_users_class(kind: type) -> bool:
    """Whether the user defined it. A class from `exec` has no module, and is known by its bases or methods."""
    module = sys.modules.get(kind.__module__)
    if module is not None and is_users_module(module):
        return True
    if any(map(is_users_class, kind.__bases__)):
        return True
    return any(isinstance(member, FunctionType) and is_users_function(member) for member in vars(kind).values())


def library_name(definition: Any) -> str:
    """The qualified name of a library's function or class, less the private modules that a release may rename."""
    module = getattr(definition, "__module__", None) or ""
    public_module = re.split(r"\._", module)[0]
    return f"{public_module}.{getattr(definition, '__qualname__', definition.__name__)}"


def source_digest(code: CodeType) -> str:
    """A digest of a function's source, without its comments, its layout or its place in the file.

    The bytecode stands in where there is no source, as under `python -c`, and where the file has been edited since
    the function was defined. That digest holds for one version of Python only.
    """
    definitions, compiled = _parse(_text_of(code.co_filename))
    place = (code.co_firstlineno, code.co_name)
    bytecode = _bytecode_digest(code)
    if bytecode not in map(_bytecode_digest, compiled.get(place, [])):
        return bytecode
    candidates: Sequence[_Definition] = definitions.get(place, [])
    if len(candidates) > 1:  # several lambdas on one line
        candidates = [node for node in candidates if isinstance(node, ast.Lambda) and _is_body_of(code, node)][-1:]
    if not candidates:
        return bytecode
    return digest(ast.unparse(candidates[0]))


def _text_of(file: str) -> bytes | str:
    try:
        return Path(file).read_bytes()
    except OSError:
        return "".join(linecache.getlines(file))  # a notebook keeps its cells here


@functools.lru_cache(maxsize=128)
def _parse(text: bytes | str) -> tuple[dict[tuple[int, str], list[_Definition]], dict[tuple[int, str], list[CodeType]]]:
    """A file's functions as syntax trees and as code objects, both by first line and name. Outer ones come first."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file
            tree = ast.parse(text)
            module = compile(tree, "", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return {}, {}
    definitions: dict[tuple[int, str], list[_Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            definitions.setdefault((node.lineno, "<lambda>"), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
            definitions.setdefault((first_line, node.name), []).append(node)
    compiled: dict[tuple[int, str], list[CodeType]] = {}
    for code in with_nested(module):
        compiled.setdefault((code.co_firstlineno, code.co_name), []).append(code)
    return definitions, compiled


def _is_body_of(code: CodeType, node: ast.Lambda) -> bool:
    """Whether every instruction of `code` comes from the body of this lambda."""
    start = (node.body.lineno, node.body.col_offset)
    end = (node.body.end_lineno or 0, node.body.end_col_offset or 0)
    spans = [
        ((line or 0, column or 0), (end_line or 0, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column  # instructions that the compiler adds have no width
    ]
    return bool(spans) and all(start <= first and last <= end for first, last in spans)


def with_nested(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of the functions, lambdas and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from with_nested(constant)


def _bytecode_digest(code: CodeType) -> str:
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(_bytecode_digest(constant))
        elif isinstance(constant, frozenset):  # its order depends on the hash seed
            constants.append(str(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    return digest(code.co_code, code.co_names, code.co_varnames, code.co_freevars, *constants)


def used_values(function: FunctionType) -> dict[str, Any]:
    """The captured and module-level values that a function uses, by name.

    Of `args.gamma` only `gamma` is taken, under that dotted name, so that a change to `args.workers` does not count.
    """
    captured = captured_values(function)
    used = {}
    for is_global, name, attributes in _loads(function.__code__):
        scope = function.__globals__ if is_global else captured
        if name not in scope or name.startswith("__"):  # a built-in, a local, or the likes of __file__
            continue
        value = scope[name]
        for attribute in attributes:
            if not _holds(value, attribute):
                break
            name, value = f"{name}.{attribute}", vars(value)[attribute]
        used[name] = value
    return used


def captured_values(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that a function has captured."""
    captured = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:  # it has not been assigned yet
            continue
    return captured


def _holds(owner: Any, attribute: str) -> bool:
    """Whether `owner` is a namespace of the user's with this attribute. What a callable holds is part of it."""
    if isinstance(owner, ModuleType):
        return is_users_module(owner) and attribute in vars(owner)
    return not callable(owner) and attribute in getattr(owner, "__dict__", ())


@functools.lru_cache(maxsize=8192)
def _loads(code: CodeType) -> list[tuple[bool, str, list[str]]]:
    """For each read such as `a.b.c` of a variable from outside: whether it is global, `a`, and `[b, c]`."""
    loads: list[tuple[bool, str, list[str]]] = []
    for block in with_nested(code):
        attributes: list[str] = []
        for instruction in dis.get_instructions(block):
            if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                attributes = []
                if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                    loads.append((True, instruction.argval, attributes))
                elif instruction.opname in ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"):
                    loads.append((False, instruction.argval, attributes))
    return loads


def class_members(kind: type) -> dict[str, Any]:
    """The methods and class attributes that the user wrote in the body of a class."""
    members = {}
    for name, member in vars(kind).items():
        member = function_of(member)
        is_written = isinstance(member, FunctionType) and is_users_function(unwrapped(member))
        is_pythons = name.startswith(("__", "_abc_")) or hasattr(type(member), "__set__")  # or the place of a slot
        if is_written or not is_pythons:
            members[name] = member
    return members


def function_of(member: Any) -> Any:
    """The function behind a property, a static method or a class method. Any other member of a class is itself."""
    if isinstance(member, staticmethod | classmethod):
        return member.__func__
    if isinstance(member, property):
        return member.fget
    if isinstance(member, functools.cached_property):
        return member.func
    return member


def unwrapped(function: FunctionType) -> FunctionType:
    """The function under any decorators of libraries, such as `torch.no_grad()`."""
    inner = vars(function).get("__wrapped__")
    if isinstance(inner, FunctionType) and not is_users_function(function):
        return unwrapped(inner)
    return function
