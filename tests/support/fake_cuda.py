"""A stand-in for a GPU, on which a whole run takes dtrain's CUDA paths.

A fake `cuda` tensor is a CPU tensor whose memory carries a mark. It says that its device is `cuda:0`, and whatever is
computed from it gets the mark too. Unlike those of torch's `FakeTensorMode`, these tensors have values, so the
backward pass, the optimizers, validation and checkpoints are the real ones.

It enforces two of CUDA's rules:

- A call that mixes tensors of the host and of the device raises, as does `.numpy()` on the device.
- A call that would make the host wait for the device is noted in `FakeCuda.waits`.

It cannot see races between streams, NCCL, CUDA's own kernels or its autocast.
"""

import functools
import threading
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_HOST = torch.device("cpu")
_MOST_BUFFERED_BYTES = 64 * 1024  # a larger copy from memory that is not pinned may block, even with `non_blocking`

_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "__format__", "__repr__", "__contains__"}
_NEEDS_HOST_MEMORY = {"numpy", "__array__"}
_FROM_PYTHON_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
_COMPUTES_NOTHING = {"device", "_parse_to", "_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as"}
_TAKES_NO_HOST_SCALAR = {"stack", "cat"}


def _place(tensor):
    """Where the tensor lies: "device", "pinned" or None. The mark is on the memory, so views share it."""
    with torch._C.DisableTorchFunction():
        if torch.nn.parameter.is_lazy(tensor):
            return None
        return getattr(tensor.untyped_storage(), "fake_place", None)


def _is_on_device(tensor):
    return _place(tensor) == "device"


def _tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _marked(result, place):
    for tensor in _tensors_in(result):
        tensor.untyped_storage().fake_place = place
    return result


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class FakeCuda:
    """Inside `with FakeCuda().installed() as gpu:`, torch has one GPU.

    Attributes:
        waits: For each time that the installing thread waited for the device, what it did and where.
    """

    def __init__(self):
        self.waits = []
        self._thread = threading.current_thread()

    def note_wait(self, what):
        if threading.current_thread() is not self._thread:
            return
        callers = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
        own_code = [frame for frame in callers if "site-packages" not in frame.filename]
        self.waits.append(f"{what} at {Path(own_code[-1].filename).name}:{own_code[-1].lineno}")

    @contextmanager
    def installed(self):
        run_thread = threading.Thread.run

        def run_thread_with_gpu(thread):  # torch's modes hold for one thread only
            with _Placement(self):
                run_thread(thread)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.multiple(torch.cuda, **self._runtime()))
            stack.enter_context(mock.patch.object(Tensor, "record_stream", _record_stream))
            stack.enter_context(mock.patch.object(threading.Thread, "run", run_thread_with_gpu))
            stack.enter_context(mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", _group_tensors))
            stack.enter_context(mock.patch.object(torch.accelerator, "current_accelerator", lambda **_: None))
            stack.enter_context(_Placement(self))
            yield self

    def _runtime(self):
        """Stand-ins for the functions of `torch.cuda`. All work is done at once, so streams have nothing to order."""

        def returns(value):
            return lambda *args, **kwargs: value

        def synchronize(*args):
            self.note_wait("synchronize()")

        event = SimpleNamespace(record=returns(None), wait=returns(None), query=returns(True), synchronize=synchronize)
        stream = SimpleNamespace(
            wait_stream=returns(None), wait_event=returns(None), record_event=returns(event), synchronize=synchronize
        )
        return {
            "is_available": returns(True),
            "init": returns(None),
            "device_count": returns(1),
            "current_device": returns(0),
            "set_device": returns(None),
            "device": returns(nullcontext()),
            "get_device_name": returns("fake GPU"),
            "is_bf16_supported": returns(True),
            "mem_get_info": returns((2**28, 2**28)),
            "memory_allocated": returns(0),
            "memory_reserved": returns(0),
            "max_memory_allocated": returns(3 * 10**9),
            "max_memory_reserved": returns(5 * 10**9),
            "reset_peak_memory_stats": returns(None),
            "manual_seed": returns(None),  # random numbers come from the CPU's generator
            "get_rng_state_all": returns([]),
            "set_rng_state_all": returns(None),
            "is_current_stream_capturing": returns(False),
            "Stream": returns(stream),
            "current_stream": returns(stream),
            "stream": returns(nullcontext()),
            "Event": returns(event),
            "synchronize": synchronize,
        }


def _group_tensors(lists, with_indices=False, _real=torch._C._group_tensors_by_device_and_dtype):
    """torch's optimizers learn their tensors' devices from this function, which looks past `Tensor.device`."""
    groups = {}
    for (_, dtype), group in _real(lists, with_indices).items():
        devices = {tensor.device for tensor in _tensors_in(group[0]) if tensor.ndim > 0} or {group[0][0][0].device}
        if len(devices) > 1:
            raise _mixed_devices("an optimizer")
        groups[devices.pop(), dtype] = group
    return groups


def _record_stream(tensor, stream):
    if not _is_on_device(tensor):
        raise RuntimeError("Expected all tensors to be on the same device as their stream, but got one on the cpu")


def _mixed_devices(name):
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got both cuda:0 and cpu")


class _Placement(TorchFunctionMode):
    """Sees each call of a torch function or a tensor's method, and decides on which side its result lies."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _COMPUTES_NOTHING:
            return function(*args, **kwargs)
        special = {
            "to": self._to,
            "cpu": functools.partial(self._move, to_device=False),
            "cuda": lambda tensor, device=None, **options: self._move(tensor, to_device=True, **options),
            "copy_": self._copy,
            "pin_memory": lambda tensor: _marked(tensor.clone(), "pinned"),
            "is_pinned": lambda tensor: _place(tensor) == "pinned",
        }
        if name in special:
            return special[name](*args, **kwargs)
        if kwargs.pop("pin_memory", False):
            return _marked(function(*args, **kwargs), "pinned")

        tensors = _tensors_in(args, kwargs)
        on_device = any(map(_is_on_device, tensors))
        if kwargs.get("device") is not None:
            if name in _FROM_PYTHON_DATA and tensors:
                return self._move(tensors[0], _is_gpu(kwargs["device"]), dtype=kwargs.get("dtype"))
            on_device = _is_gpu(kwargs["device"])
            kwargs["device"] = _HOST
        elif on_device:
            self._check_arguments(name, args, tensors)
        if not on_device:
            return function(*args, **kwargs)
        if name in _READS or (name in _FROM_PYTHON_DATA and not tensors):
            self._gpu.note_wait(name)
            return _marked(function(*args, **kwargs), "device")
        with _HiddenWaits(self._gpu):
            return _marked(function(*args, **kwargs), "device")

    def _attribute(self, getter, tensor):
        if not _is_on_device(tensor):
            return getter(tensor)
        answers = {"device": GPU, "is_cuda": True, "is_cpu": False}
        name = getter.__self__.__name__
        if name in answers:
            return answers[name]
        return _marked(getter(tensor), "device")  # such as `.grad`, which the backward pass has made

    def _check_arguments(self, name, args, tensors):
        """The rules for a call that has at least one tensor on the device."""
        if name in _NEEDS_HOST_MEMORY:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        on_host = [tensor for tensor in tensors if not _is_on_device(tensor)]
        if name in ("__getitem__", "__setitem__") and _is_on_device(args[0]):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            for index in indices:
                is_array = isinstance(index, list) or getattr(index, "ndim", 0) > 0
                if is_array and not (isinstance(index, Tensor) and _is_on_device(index)):
                    self._gpu.note_wait("a blocking copy of an index")
            return
        if not on_host:
            return
        # A scalar on the host may join in arithmetic, as a Python number does, but cannot take the result.
        is_written = name.endswith("_") and not name.endswith("__") and any(tensor is args[0] for tensor in on_host)
        if any(tensor.ndim > 0 for tensor in on_host) or name in _TAKES_NO_HOST_SCALAR or is_written:
            raise _mixed_devices(name)
        if name == "where":
            self._gpu.note_wait("a blocking copy of a scalar")

    def _to(self, tensor, *args, copy=False, **kwargs):
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        to_device = _is_on_device(tensor) if device is None else _is_gpu(device)
        if args and isinstance(args[0], Tensor):
            to_device = _is_on_device(args[0])
        return self._move(tensor, to_device, non_blocking, dtype, memory_format, copy)

    def _move(self, tensor, to_device, non_blocking=False, dtype=None, memory_format=None, copy=False):
        crosses = _is_on_device(tensor) != to_device
        if crosses:
            self._note_transfer(tensor, non_blocking)
        layout = memory_format or torch.preserve_format
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout)
        return _marked(result, "device") if to_device else result

    def _copy(self, target, source, non_blocking=False):
        if _is_on_device(target) != _is_on_device(source):
            self._note_transfer(source if _is_on_device(target) else target, non_blocking, source)
        return target.copy_(source)

    def _note_transfer(self, tensor, non_blocking, source=None):
        """`tensor` is the host's end of the copy, if it exists yet."""
        direction = "from" if _is_on_device(tensor if source is None else source) else "to"
        if not non_blocking:
            self._gpu.note_wait(f"a blocking copy {direction} the device")
        elif _place(tensor) is None and tensor.nbytes > _MOST_BUFFERED_BYTES:
            self._gpu.note_wait(f"a copy {direction} the device with memory that is not pinned")


class _HiddenWaits(TorchDispatchMode):
    """Sees the operators inside one call, such as `backward`. Some have to read values to know their result's size."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default):
            is_masked_fill = operator.__name__.startswith("index_put") and args[2].ndim == 0
            reads_values = any(index.dtype == torch.bool for index in _tensors_in(args[1])) and not is_masked_fill
        else:
            reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        if reads_values:
            self._gpu.note_wait(str(operator))
        return operator(*args, **(kwargs or {}))
