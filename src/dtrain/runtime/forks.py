"""Passing an exception between a process and its forked workers."""

import pickle
import traceback


def for_another_process(error: BaseException) -> BaseException:
    """Return `error` fit for pickling, which drops its traceback, and cannot rebuild every kind of exception."""
    where = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"In another of the loader's processes:\n{where}")
    return error
