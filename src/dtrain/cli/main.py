"""The `dtrain` command: it picks the subcommand, and ends with a message for a mistake and a traceback for a bug."""

import os
import shlex
import sys
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from dtrain.cli.commands import COMMANDS, job_task
from dtrain.cli.flags import Parser
from dtrain.config.redaction import redact
from dtrain.errors import PeerFailed, UserError, did_you_mean
from dtrain.runtime.resources import limit_reached
from dtrain.runtime.signals import allow_exit

_FAILED = 1
_USER_ERROR = 2  # as argparse has it
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def main() -> int:
    """The entry point of `dtrain` and `python -m dtrain`. Returns the exit status, or reports an error and exits."""
    try:
        with allow_exit():
            return run(sys.argv[1:])
    except (PeerFailed, BrokenPipeError):  # another rank has said why, or the reader of the output has gone
        _exit_now(_FAILED)
    except KeyboardInterrupt:
        _exit_now(_INTERRUPTED)
    except Exception as error:
        if cure := limit_reached(error):  # it can come from anywhere, under another error's name
            error = UserError(cure)
        if _another_rank_reports():
            time.sleep(5)  # the launcher would kill that rank as soon as this one exits
        else:
            with suppress(OSError):  # the console may have gone
                print(redact(_format_error(error)), file=sys.stderr)
        _exit_now(_USER_ERROR if isinstance(error, UserError) else _FAILED)


def run(words: Sequence[str]) -> int:
    """Run one command line and return its exit status. Errors are raised, not printed.

    Args:
        words: What follows `dtrain`, such as `["eval", "runs/a"]`. If they name no command, it is `train`.
    """
    if list(words) == ["--version"]:
        from importlib import metadata

        print("dtrain", metadata.version("dtrain"))
        return 0
    if words and words[0] == "job-task":
        return job_task(words[1:])

    if words and not words[0].startswith("-"):
        name, words = words[0], words[1:]
        epilogue = ""
    else:
        name = "train"
        others = ", ".join(other for other in COMMANDS if other != name)
        epilogue = f" Other commands, each with its own --help: {others}."
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}.{_hint(name)} The commands: {', '.join(COMMANDS)}.")

    command = COMMANDS[name]
    show_all = "--help-all" in words
    if show_all:
        words = ["--help"]
    return command(Parser(name, (command.__doc__ or "") + epilogue, show_all=show_all), words)


def _hint(word: str) -> str:
    """A word that is no command is a slip, or else the data."""
    slip = "" if os.path.exists(word) or "/" in word else did_you_mean(word, COMMANDS)
    return slip or f" To train on it, run `dtrain --data {shlex.quote(word)}`."


def _another_rank_reports() -> bool:
    """Every rank finds the same mistake in the flags, so only each node's first rank prints it.

    That holds until the flags are accepted and `launch` is imported. From there on, the ranks settle among themselves
    which of them failed first.
    """
    local_rank = os.environ.get("LOCAL_RANK", os.environ.get("SLURM_LOCALID", "0"))
    return local_rank != "0" and "dtrain.distributed.launch" not in sys.modules


def _format_error(error: Exception) -> str:
    if isinstance(error, UserError):
        return f"dtrain: error: {error}"
    return "".join(traceback.format_exception(error)).rstrip()


def _exit_now(status: int) -> NoReturn:
    """End the process at once. An orderly exit would wait for downloads, and for collectives that will never end."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
