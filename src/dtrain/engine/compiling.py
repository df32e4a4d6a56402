"""`--compile`: running the train step through `torch.compile`, with kernels made for each exact image size.

Left to itself, the compiler takes a size that changes once for a size that will keep changing, and builds slower
kernels that fit any. `dynamic=False` stops that, but it also fixes every Python number, so a train step that reads
`batch.step` would be compiled again in each step. Here the batch's tensors are marked as static instead, and the
compiler starts afresh at each stage of progressive resizing. Images only grow, so the old kernels are of no more use,
and however many stages there are, they do not add up to the compiler's limit of recompilations.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dtrain.engine.train_step import StepOutput, TrainBatch
from dtrain.runtime.logs import log
from dtrain.runtime.progress import note_progress

_SECONDS_BETWEEN_LOOKS = 0.2


class CompiledStep:
    """`module`, which takes a `TrainBatch`, compiled. Call it, and run its backward pass, inside `watched()`."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._compiled: Any = None
        self._image_size: torch.Size | None = None
        self._progress = _CompilerProgress()
        self._limit_warning = _LimitWarning()

    def __call__(self, batch: TrainBatch) -> StepOutput:
        for tensor in (batch.images, batch.labels, batch.targets):
            torch._dynamo.mark_static(tensor)
        return self._compiled(batch)

    @contextmanager
    def watched(self, image_size: torch.Size) -> Iterator[None]:
        """Within this, compiling counts as progress, and a step that the compiler gives up on is reported."""
        if image_size != self._image_size:
            torch.compiler.reset()
            self._compiled = torch.compile(self._module)
            self._image_size = image_size
        callbacks = torch._dynamo.callback_handler
        compilers_log = logging.getLogger("torch._dynamo.convert_frame")
        callbacks.register_start_callback(self._progress.start)
        callbacks.register_end_callback(self._progress.stop)
        compilers_log.addFilter(self._limit_warning)
        try:
            yield
        finally:
            compilers_log.removeFilter(self._limit_warning)
            callbacks.remove_end_callback(self._progress.stop)
            callbacks.remove_start_callback(self._progress.start)


class _CompilerProgress:
    """Tells the hang watchdog that a compilation, which can take minutes, is getting on.

    The compiler reports only its start and its end. In between, a thread looks at which line the compiling thread has
    reached. One that is stuck, say on a lock in the compiler's cache, stays on one line, and so still counts as hung.
    """

    def __init__(self) -> None:
        self._has_ended = threading.Event()

    def start(self, _details: object) -> None:
        self._has_ended = threading.Event()
        arguments = (threading.get_ident(), self._has_ended)
        threading.Thread(target=self._follow, args=arguments, name="compiler progress", daemon=True).start()

    def stop(self, _details: object) -> None:
        self._has_ended.set()
        note_progress()

    @staticmethod
    def _follow(thread_id: int, has_ended: threading.Event) -> None:
        last_place = None
        while not has_ended.wait(_SECONDS_BETWEEN_LOOKS):
            place = _place_of(thread_id)
            if place != last_place:
                note_progress()
            last_place = place


def _place_of(thread_id: int) -> tuple[str, int] | None:
    """The file and the line that a thread is running."""
    frame = sys._current_frames().get(thread_id)
    if frame is None:
        return None
    return frame.f_code.co_filename, frame.f_lineno


class _LimitWarning(logging.Filter):
    """Puts it in the run's log, once, when the compiler stops compiling a function that keeps changing."""

    def __init__(self) -> None:
        super().__init__()
        self._has_warned = False

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and "recompile_limit" in record.getMessage() and not self._has_warned:
            self._has_warned = True
            log.warning(
                "--compile: a part of the step was compiled so often that torch gave up, and it runs uncompiled from "
                "here on. That happens to code that depends on Python values which keep changing, such as a "
                "look-up by `batch.step`. TORCH_LOGS=recompiles names it. Look the value up in a tensor instead."
            )
        return True
