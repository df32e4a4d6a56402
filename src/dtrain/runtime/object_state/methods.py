"""What calling a method does with an object's attributes, as read from its bytecode. The method is never called."""

import dis
import functools
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

from dtrain.runtime.object_state import code

_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_CHANGING_METHODS = {"add", "append", "appendleft", "clear", "extend", "insert", "pop", "put", "setdefault", "update"}


class Usage(NamedTuple):
    """The methods that a call may run, the attributes that they read, and the attributes that they change."""

    methods: list[FunctionType]
    read: set[str]
    changed: set[str]


@functools.lru_cache(maxsize=1024)
def usage(kind: type, *entry_points: str) -> Usage:
    """Follow the methods `entry_points` of a class through all the methods and properties that they use.

    Attributes are known by name alone, so `other.count += 1` is taken for a change to `self.count` as well.
    """
    found = Usage(methods=[], read=set(entry_points), changed=set())
    waiting = list(entry_points)
    while waiting:
        for method in _definitions(kind, waiting.pop()):
            found.methods.append(method)
            for block in code.with_nested(method.__code__):
                waiting += sorted(set(block.co_names) - found.read)
                found.read.update(block.co_names)
                found.changed.update(_changed_by(block))
    return found


def _definitions(kind: type, name: str) -> Iterator[FunctionType]:
    """The method of this name in the class and in each of its bases, which `super()` may reach."""
    for base in kind.__mro__:
        member = code.function_of(vars(base).get(name))
        member = getattr(member, "__wrapped__", member) if callable(member) else None
        if isinstance(member, FunctionType):
            yield member


def _changed_by(block: CodeType) -> Iterator[str]:
    """The attribute of each `self.count = ...`, `self.seen.append(...)` and `self.cache[index] = ...`."""
    instructions = [item for item in dis.get_instructions(block) if item.opname != "EXTENDED_ARG"]
    # `self.cache[index]` starts at the same place in the source as `self.cache` does.
    item_assignments = {_start(item) for item in instructions if item.opname == "STORE_SUBSCR"}
    for instruction, following in pairwise(instructions):
        if instruction.opname == "STORE_ATTR":
            yield instruction.argval
        elif instruction.opname in _LOADS:
            calls_changing_method = following.opname in _LOADS and following.argval in _CHANGING_METHODS
            if calls_changing_method or _start(instruction) in item_assignments:
                yield instruction.argval


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
