"""Starting Python programs, and torchrun with its ranks, by a fork from a server that has imported torch.

Importing torch takes longer than most tests' runs, and the tests start hundreds of processes. These are real
processes, with their own environment, output and exit status. They have not imported dtrain.

torchrun also runs this file as its script, with the real program as the arguments.
"""

import gc
import importlib
import multiprocessing
import os
import runpy
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "pytest",  # its script is the main module, which multiprocessing runs again in each fork
        "requests",
        "torchvision",
        "torch.distributed.run",
        "torch.utils.tensorboard",
        "tensorboard.backend.event_processing.plugin_event_accumulator",
    ]
)


def start(words, stdout, stderr, variables=None, set_up=None, imports=()):
    """Start `python WORDS` as the leader of a new process group, and return its `multiprocessing.Process`.

    Args:
        words: What follows `python`: `-m MODULE`, `-c PROGRAM` or a script, and then its arguments.
        stdout: The file to which its output is appended.
        stderr: The same for its errors.
        variables: Changes to its environment. A value of None removes a variable.
        set_up: A picklable function that it calls first.
        imports: Modules that it imports before it runs.
    """
    environment = {name: value for name, value in (os.environ | (variables or {})).items() if value is not None}
    process = SERVER.Process(target=_become, args=(list(map(str, words)), environment, stdout, stderr, set_up, imports))
    process.start()
    return process


def torchrun(flags, words):
    """The words for `start` with which torchrun, given these `flags`, forks ranks that run `python WORDS`."""
    return ["-m", "torch.distributed.run", *flags, "--start-method=fork", "--run-path", __file__, *words]


def end(process):
    """Kill `process` with all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _become(words, environment, stdout, stderr, set_up, imports):
    gc.freeze()  # or each collection would walk, and so copy, all that the server has imported
    os.setpgid(0, 0)
    os.environ.clear()
    os.environ.update(environment)
    for stream, file in ((sys.stdout, stdout), (sys.stderr, stderr)):
        os.dup2(os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream.fileno())
        stream.reconfigure(line_buffering=True)
    if set_up:
        set_up()
    gc.disable()  # an import leaves little garbage, and many objects to walk
    for name in imports:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    _run_as_python_would(words)


def _run_as_python_would(words):
    multiprocessing.set_start_method(None, force=True)
    if words[0] == "-m":
        sys.argv = words[1:]
        sys.path.insert(0, os.getcwd())
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        sys.path.insert(0, "")
        exec(words[1], {"__name__": "__main__"})
    else:
        sys.argv = words
        sys.path.insert(0, os.path.dirname(os.path.abspath(words[0])))
        runpy.run_path(words[0], run_name="__main__")


def _wait_for_the_last_fork():
    """A thread of torchrun looks up the name of each rank that connects to its store, under a lock of the C library.

    A rank that was forked just then would inherit the lock, taken for ever.
    """
    all_forked = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents[1] / "all-forked"  # each attempt has its folder
    if int(os.environ["LOCAL_RANK"]) == int(os.environ["LOCAL_WORLD_SIZE"]) - 1:
        all_forked.touch()
    while not all_forked.exists():
        time.sleep(0.01)


def _be_torchruns_rank(words):
    # A fork inherits torchrun's own signal handlers, which a new interpreter would not have.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["torch.multiprocessing"]._prctl_pr_set_pdeathsig(0)  # nor is it sent SIGINT when torchrun dies
    _wait_for_the_last_fork()
    try:
        _run_as_python_would(words)
    except SystemExit as leaving:
        if leaving.code:  # torchrun waits for a forked rank to return, even if it exits with 0
            raise


if __name__ == "__main__":
    _be_torchruns_rank(sys.argv[1:])
