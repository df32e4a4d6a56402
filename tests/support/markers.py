"""A check that tests which launch processes say so, since `make test-fast` relies on it.

It is off unless DTRAIN_CHECK_MARKERS is set: `DTRAIN_CHECK_MARKERS=1 make test-fast` fails each test that forgot.
"""

import os

import pytest

running_test = None  # pytest's item; conftest.py sets it before a test's fixtures are made


def require_processes_marker():
    """Fail the running test unless it has `@pytest.mark.processes`."""
    if not os.environ.get("DTRAIN_CHECK_MARKERS") or running_test is None:
        return
    if running_test.get_closest_marker("processes") is None:
        pytest.fail(f"{running_test.nodeid} launches a process. Mark it with @pytest.mark.processes.")
