"""The walk from an object through all that it holds."""

import enum
import functools
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image

from dtrain.runtime.object_state import code
from dtrain.runtime.object_state.attributes import attributes_of, is_opaque
from dtrain.runtime.object_state.values import are_plain, array_text, scalar_text, short_digest, tensor_text

MAX_DEPTH = 60
MAX_OBJECTS = 200_000
#: A library outside site-packages looks like the user's own code, and reading all of it would take minutes.
MAX_SOURCE_FILES = 100
#: A container with more items than this has one digest, rather than a path for each item.
MAX_ITEMS_WITH_PATHS = 32

_SEQUENCES = (list, tuple, deque)
_DEVICE_NAME = re.compile(r"cpu|mps|cuda(:\d+)?")
_LRU_CACHE = type(functools.cache(len))


@dataclass
class Description:
    """What an object is made of.

    Attributes:
        values: For each path, such as `loss.alpha[0]`, a short text or a digest. No value depends on another, so one
            that differs between ranks can be left out alone.
        uncomparable: The paths of what has no value to compare, such as a lock, or lies past the limits of the walk.
    """

    values: dict[str, str] = field(default_factory=dict)
    uncomparable: list[str] = field(default_factory=list)

    def digest(self) -> str:
        """One digest of all the values."""
        return short_digest(*sorted(self.values.items()))


class Walk:
    """Describes one object.

    Args:
        skip: Objects that count as a fixed token.
        with_weights: Whether the parameters, buffers and training mode of modules count.
    """

    def __init__(self, skip: Iterable[object] = (), with_weights: bool = True) -> None:
        # Both tables hold the objects too, so that none is freed and its id given to another.
        self._skipped = {id(item): item for item in skip}
        self._first_met: dict[int, tuple[str, object]] = {}
        self._with_weights = with_weights
        self._found = Description()
        self._depth = 0
        self._objects_left = MAX_OBJECTS
        self._source_files: set[str] = set()
        self._source_digest = functools.cache(code.source_digest)  # each item of a long list meets its class anew

    def describe(self, value: Any, path: str) -> Description:
        """The description of `value` alone, with paths that start at `path`."""
        outer, self._found = self._found, Description()
        self.visit(value, path)
        found, self._found = self._found, outer
        return found

    def visit(self, value: Any, path: str) -> None:
        """Add `value` and its parts to the description."""
        self._objects_left -= 1
        if id(value) in self._skipped:
            self.record(path, "(skipped)")
        elif self._depth >= MAX_DEPTH or self._objects_left < 0:
            self.record(path, None)
        elif id(value) in self._first_met:
            self.record(path, f"as {self._first_met[id(value)][0]}")
        else:
            self._depth += 1
            self._visit_by_kind(value, path)
            self._depth -= 1

    def record(self, path: str, text: str | None) -> None:
        """Note the text for a path. None means that it cannot be compared."""
        if text is None:
            self._found.uncomparable.append(path)
        else:
            self._found.values[path] = text

    def remember(self, value: object, path: str) -> None:
        """From here on, `value` counts as a reference to `path`. This is what ends cycles."""
        self._first_met[id(value)] = (path, value)

    def _visit_by_kind(self, value: Any, path: str) -> None:
        if isinstance(value, enum.Enum):
            self.record(path, f"{type(value).__name__}.{value._name_}")
            if code.is_users_class(type(value)):
                self.visit(value._value_, f"{path}.value")
        elif type(value) is str and _DEVICE_NAME.fullmatch(value):
            self.record(path, None)
        elif (text := scalar_text(value)) is not None:
            self.record(path, text)
        elif isinstance(value, torch.Tensor):
            self.visit_tensor(value, path)
        elif isinstance(value, np.ndarray):
            self.visit_array(np.asarray(value), path)
        elif isinstance(value, (*_SEQUENCES, dict, MappingProxyType, set, frozenset)):
            self._visit_container(value, path)
        elif isinstance(value, type):
            self._visit_class(value, path)
        elif isinstance(value, FunctionType):
            self._visit_function(code.unwrapped(value), path)
        else:
            self._visit_other(value, path)

    def visit_tensor(self, tensor: torch.Tensor, path: str) -> None:
        """Add a tensor, by value."""
        if not self._with_weights and tensor.grad_fn is not None:
            self.record(path, "None")  # an activation that a model has kept, where a new model has None
        else:
            self.record(path, tensor_text(tensor))

    def visit_array(self, array: np.ndarray, path: str) -> None:
        """Add an array, by value."""
        if array.dtype.hasobject:  # its bytes are addresses
            self.visit(array.tolist(), path)
        else:
            self.record(path, array_text(array))

    def _visit_container(self, container: Any, path: str) -> None:
        """The built-in class's methods are called throughout, because a subclass's are the user's code."""
        self.remember(container, path)
        if isinstance(container, dict | MappingProxyType):
            self.visit_mapping(container, path)
        elif isinstance(container, set | frozenset):
            self._visit_set(container, path)
        else:
            kind: Any = next(kind for kind in _SEQUENCES if isinstance(container, kind))
            self.visit_items(list(kind.__iter__(container)), path, kind.__name__)
        # Only a cycle refers back to a container. Whether two equal tuples are one object is up to the compiler.
        del self._first_met[id(container)]
        own_kind: type = type(container)
        if code.is_users_class(own_kind):
            self.visit(own_kind, f"{path}.(class)")
            self.visit_named(attributes_of(container, self._with_weights), f"{path}.(attributes)")

    def visit_items(self, items: list[Any], path: str, kind: str) -> None:
        """Add the items of a sequence. `kind` is what to call it."""
        label = f"{kind} of {len(items)}"
        if len(items) <= MAX_ITEMS_WITH_PATHS:
            self.record(path, label)
            for index, item in enumerate(items):
                self.visit(item, f"{path}[{index}]")
        elif are_plain(items):
            self.record(path, f"{label} {short_digest(items)}")
        else:
            self._record_as_one(path, label, self._digests(items, path))

    def visit_mapping(self, mapping: Any, path: str) -> None:
        """Add a dict. As in `==`, only an `OrderedDict`'s order counts: a plain one's may come from a set."""
        is_ordered = isinstance(mapping, OrderedDict)
        kind: Any = next(kind for kind in (OrderedDict, dict, MappingProxyType) if isinstance(mapping, kind))
        keys, items = list(kind.keys(mapping)), list(kind.values(mapping))
        label = f"dict of {len(keys)}"
        if are_plain(keys):
            names: list[str] | None = list(map(repr, keys))
        else:
            names = self._digests(keys, f"{path}.(keys)")
        if names is None:
            self.record(path, None)
            return
        order = list(range(len(names)))
        if is_ordered:
            label += f" in the order {short_digest(names)}"
        else:
            order.sort(key=names.__getitem__)
        if len(order) > MAX_ITEMS_WITH_PATHS or len(set(names)) < len(names):
            self.record(path, f"{label} {short_digest(sorted(names))}")
            self.visit([items[index] for index in order], f"{path}.(values)")
        else:
            self.record(path, label)
            for index in order:
                self.visit(items[index], f"{path}[{names[index]}]")
        if isinstance(mapping, defaultdict):
            self.visit(mapping.default_factory, f"{path}.default_factory")

    def _visit_set(self, members: Any, path: str) -> None:
        kind: Any = set if isinstance(members, set) else frozenset
        items = list(kind.__iter__(members))
        if are_plain(items):
            texts: list[str] | None = list(map(repr, items))
        else:
            texts = self._digests(items, path)
        self._record_as_one(path, f"set of {len(items)}", texts and sorted(texts))

    def _digests(self, items: list[Any], path: str) -> list[str] | None:
        """A digest of each item that does not depend on the items before it. None past the limit of the walk."""
        if len(items) > self._objects_left:
            return None
        digests = []
        uncomparable = set()
        met_before = len(self._first_met)
        for item in items:
            description = self.describe(item, f"{path}[*]")
            if self._objects_left < 0:
                return None
            digests.append(description.digest())
            uncomparable.update(description.uncomparable)
            while len(self._first_met) > met_before:
                self._first_met.popitem()
        self._found.uncomparable += sorted(uncomparable)
        return digests

    def _record_as_one(self, path: str, label: str, texts: list[str] | None) -> None:
        self.record(path, None if texts is None else f"{label} {short_digest(texts)}")

    def _visit_class(self, kind: type, path: str) -> None:
        if not code.is_users_class(kind):
            self.record(path, code.library_name(kind))
            return
        self.remember(kind, path)
        self.record(path, f"class {kind.__name__}")
        if issubclass(kind, enum.Enum):
            self.visit_named(kind.__members__, path)
            return
        self.visit_named(code.class_members(kind), path)
        if kind.__bases__ != (object,):
            self.visit(kind.__bases__, f"{path}.(bases)")

    def _visit_function(self, function: FunctionType, path: str) -> None:
        if code.is_users_function(function):
            self._visit_users_function(function, path)
            return
        self.record(path, code.library_name(function))
        if "<locals>" in function.__qualname__:  # a library's factory made it, from the user's arguments
            self.remember(function, path)
            self.visit_named(code.captured_values(function), path)

    def _visit_users_function(self, function: FunctionType, path: str) -> None:
        file = function.__code__.co_filename
        if file not in self._source_files and len(self._source_files) >= MAX_SOURCE_FILES:
            self.record(path, None)
            return
        self._source_files.add(file)
        self.remember(function, path)
        self.record(path, f"function {self._source_digest(function.__code__)[:16]}")
        arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
        defaults = dict(zip(reversed(arguments), reversed(function.__defaults__ or ()), strict=False))
        self.visit_named(code.used_values(function) | defaults | (function.__kwdefaults__ or {}), path)
        self.visit_named(vars(function), f"{path}.(attributes)")

    def _visit_other(self, value: Any, path: str) -> None:
        kind: type = type(value)
        if isinstance(value, ModuleType):
            # Of the user's module, the names that a function spells out are followed. Any others are unknown.
            self.record(path, None if code.is_users_module(value) else f"module {value.__name__}")
        elif isinstance(value, functools.partial):
            self.remember(value, path)
            self.record(path, "partial")
            self.visit_named({"(function)": value.func, "(arguments)": value.args, **value.keywords}, path)
        elif isinstance(value, MethodType):
            self.record(path, "method")
            self.visit_named({"(function)": value.__func__, "self": value.__self__}, path)
        elif isinstance(value, BuiltinFunctionType):
            self.record(path, code.library_name(value))
            if not isinstance(value.__self__, ModuleType | None) and not value.__module__:  # as in `table.get`
                self.visit(value.__self__, f"{path}.self")
        elif isinstance(value, _LRU_CACHE):
            self.visit(value.__wrapped__, path)
        elif isinstance(value, np.ufunc):
            self.record(path, f"numpy.{value.__name__}")
        elif isinstance(value, slice):
            self.visit_items([value.start, value.stop, value.step], path, "slice")
        elif isinstance(value, Image.Image):
            self.visit_array(np.asarray(value), path)
        elif kind.__module__.partition(".")[0] == "pandas" and hasattr(value, "to_numpy"):
            self._visit_table(value, path)
        elif is_opaque(kind):
            self.record(path, None)
        else:
            self.visit_object(value, path)

    def _visit_table(self, table: Any, path: str) -> None:
        """A pandas `DataFrame`, `Series` or `Index`, whose own attributes are caches and blocks of memory."""
        self.record(path, type(table).__name__)
        if hasattr(table, "index"):
            self.visit(table.index.to_numpy(), f"{path}.index")
        if table.ndim == 1:
            self.visit(table.to_numpy(), f"{path}.values")
            return
        for position, (name, column) in enumerate(table.items()):
            self.visit(column.to_numpy(), f"{path}[{position}: {name}]")

    def visit_object(self, value: Any, path: str, left_out: Collection[str] = ()) -> None:
        """Add an ordinary object: its class, and its attributes but for those `left_out`."""
        self.remember(value, path)
        kind: type = type(value)
        if code.is_users_class(kind):
            self.record(path, kind.__name__)
            self.visit(kind, f"{path}.(class)")
        else:
            self.record(path, code.library_name(kind))
        attributes = attributes_of(value, self._with_weights)
        self.visit_named({name: item for name, item in attributes.items() if name not in left_out}, path)

    def visit_named(self, parts: Mapping[str, Any], path: str) -> None:
        """Add each part, under `path` and its name."""
        for name in sorted(parts):
            self.visit(parts[name], f"{path}.{name}")
