"""The limits on a process's files: raising the soft one, and naming the one that was reached."""

import resource
from functools import partial

import pytest
from support.jobs import job, set_limit
from support.runs import tiny_flags

pytestmark = pytest.mark.processes


def limit(kind, soft, hard):
    return partial(set_limit, kind, soft, hard)


def test_a_job_raises_a_soft_limit_on_open_files_that_is_too_low():
    with job(2, *tiny_flags(epochs=1), set_up={0: limit(resource.RLIMIT_NOFILE, 32, 1024)}) as ranks:
        assert ranks.statuses() == [0, 0], ranks.said()


@pytest.mark.parametrize(
    ("kind", "most", "flag"), [(resource.RLIMIT_NOFILE, 32, "ulimit -n"), (resource.RLIMIT_FSIZE, 8192, "ulimit -f")]
)
def test_a_hard_limit_is_named_first_and_without_a_traceback(kind, most, flag):
    with job(2, *tiny_flags(epochs=1), set_up={0: limit(kind, most, most)}) as ranks:
        assert ranks.statuses()[0] == 2, ranks.said()
    assert "Traceback" not in ranks.said(), ranks.said()
    error = next(line for line in ranks.said().splitlines() if line.startswith("dtrain: error"))
    assert f"{most:,}" in error and flag in error
