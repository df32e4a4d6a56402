"""Jobs whose ranks start at once, because they are forked from a server that has imported torch.

There is no launcher: rank 0 hosts the store, and nobody passes a signal on or kills the ranks that are left.
"""

import ctypes
import os
import resource
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from support import forking
from support.markers import require_processes_marker
from support.runs import free_port


class Job:
    """`ranks` has each started rank's process, by the rank's number."""

    def __init__(self, ranks, log):
        self.ranks = ranks
        self._log = log

    def said(self):
        """Everything that the ranks have printed so far."""
        return self._log.read_text()

    def statuses(self):
        """Wait for the ranks to end, and return the exit status of each."""
        for process in self.ranks.values():
            process.join(240)
        return [process.exitcode for process in self.ranks.values()]

    def signal(self, rank, number):
        os.kill(self.ranks[rank].pid, number)


@contextmanager
def job(size, *words, ranks=None, env=None, set_up=None):
    """Start a job of `size` ranks that runs `dtrain WORDS`, and yield its `Job`. It is killed after the block.

    Args:
        size: The job's number of ranks.
        words: dtrain's command line.
        ranks: Those to start, if not all.
        env: More variables. A value of None removes one.
        set_up: For each rank, a picklable function that it calls first.
    """
    require_processes_marker()
    log = Path("said").absolute()
    log.write_text("")
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
    processes = {}
    try:
        for rank in ranks or range(size):
            variables = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (env or {})
            processes[rank] = forking.start(["-m", "dtrain", *words], log, log, variables, (set_up or {}).get(rank))
        yield Job(processes, log)
    finally:
        for process in processes.values():
            forking.end(process)


def set_limit(kind, soft, hard):
    """Limit a resource of this process."""
    # Under a limit on a file's size, Python 3.11 leaves a cut .pyc, and no later process can import that module.
    sys.dont_write_bytecode = True
    resource.setrlimit(kind, (soft, hard))


def move_to_node(namespace, name, hosts_file):
    """Make this process one on another node: in a network namespace, with its own host name and /etc/hosts."""
    new_mounts, new_host_name, new_network = 0x20000, 0x4000000, 0x40000000  # CLONE_NEWNS, _NEWUTS and _NEWNET
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{namespace}") as file:
        if libc.setns(file.fileno(), new_network) or libc.unshare(new_mounts | new_host_name):
            raise OSError(ctypes.get_errno(), "cannot enter the namespaces")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)  # so that only this process sees the next mount
    subprocess.run(["mount", "--bind", hosts_file, "/etc/hosts"], check=True)
    socket.sethostname(name)
