"""The text that stands for a value without parts: a number, a string, an array or a tensor."""

import datetime
import decimal
import fractions
import hashlib
import re
from collections.abc import Collection
from itertools import chain
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from dtrain.runtime.seeding import digest

#: An array or tensor that is larger than this is not read.
MAX_ARRAY_BYTES = 2**31

_MAX_TEXT = 60
_MAX_PRINTED_BITS = 1000  # Python refuses to print very long integers
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_SHOWN_AS_THEY_PRINT = {
    *(type(None), type(Ellipsis), bool, range, decimal.Decimal, fractions.Fraction),
    *(datetime.date, datetime.timedelta, torch.dtype, torch.layout, torch.memory_format),
}


def short_digest(*parts: object) -> str:
    """64 bits of `digest`: plenty to tell experiments apart, and short enough to show."""
    return digest(*parts)[:16]


def scalar_text(value: Any) -> str | None:
    """A short text for a number, a string or the like, and None for anything else."""
    text = _full_text(value)
    if text is not None and len(text) > _MAX_TEXT:
        return f"{text[:20]}... {short_digest(text)}"
    return text


def _full_text(value: Any) -> str | None:
    if type(value) in _SHOWN_AS_THEY_PRINT:
        return repr(value)
    if isinstance(value, np.generic):  # how these print depends on NumPy's version
        return _full_text(value.item()) if value.dtype.char not in "gG" else str(value)
    if isinstance(value, int) and int.bit_length(value) > _MAX_PRINTED_BITS:
        return hex(value)
    for kind in (int, float, complex, str, bytes, bytearray):
        if isinstance(value, kind):
            return kind.__repr__(value)  # not a subclass's, which is the user's code
    if isinstance(value, PurePath):
        return repr(PurePath.__str__(value))
    if isinstance(value, np.dtype):
        return f"numpy.{value}"
    if isinstance(value, re.Pattern):
        return f"pattern {value.pattern!r} {value.flags}"
    if type(value) is datetime.datetime:
        return value.isoformat()
    return None


def are_plain(items: Collection[Any]) -> bool:
    """Whether these are built-in scalars, or flat tuples or lists of them, so that `repr` says all about them."""
    kinds = set(map(type, items))
    if kinds <= {tuple, list}:
        items = list(chain.from_iterable(items))
        kinds = set(map(type, items))
    if int in kinds and any(type(item) is int and item.bit_length() > _MAX_PRINTED_BITS for item in items):
        return False
    return kinds <= _SCALARS


def array_text(array: np.ndarray) -> str | None:
    """An array's dtype, shape and a digest of its values. None if it is too large to read."""
    if array.nbytes > MAX_ARRAY_BYTES:
        return None
    return f"{array.dtype}{list(array.shape)} {_bytes_digest(array)}"


def tensor_text(tensor: torch.Tensor) -> str | None:
    """Like `array_text`, whatever the device and the memory layout. None too if the tensor has no values to read."""
    if torch.nn.parameter.is_lazy(tensor):
        return None
    with torch._C.DisableTorchFunctionSubclass():  # a subclass's __torch_function__ is the user's code
        if tensor.is_meta or tensor.is_nested or tensor.numel() * tensor.element_size() > MAX_ARRAY_BYTES:
            return None
        dense = tensor.detach().cpu()
        dense = dense.dequantize() if dense.is_quantized else dense.to_dense()
        flat = torch.empty(dense.shape, dtype=dense.dtype, device="cpu").copy_(dense).reshape(-1)
        # As bytes, because NumPy has no bfloat16.
        return f"{tensor.dtype}{list(tensor.shape)} {_bytes_digest(flat.view(torch.uint8).numpy())}"


def _bytes_digest(array: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()[:16]
