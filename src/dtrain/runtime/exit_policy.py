"""Whether dtrain may end the process that it runs in.

A rank that is stuck in a collective cannot be reached by an exception, because its main thread is waiting inside
NCCL or gloo. The only way out is for another thread to call `os._exit`. That is right in two cases:

- The process is dtrain's own: the `dtrain` command, or a submitted job.
- The run has several ranks, where one that stays behind would block all the others.

Anywhere else, such as in a notebook that calls `dtrain.train`, dtrain is a guest. It may warn or raise, and the
process lives on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

_allowed = False


def may_exit() -> bool:
    """Whether `os._exit` is allowed at the moment. Any thread may ask."""
    return _allowed


@contextmanager
def allow_exit() -> Iterator[None]:
    """Within this block, a hang, a second Ctrl-C or another rank's failure ends the process."""
    global _allowed
    before, _allowed = _allowed, True
    try:
        yield
    finally:
        _allowed = before
