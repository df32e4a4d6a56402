"""The `dtrain` command: it picks the subcommand and hands it the remaining words."""

import sys
from collections.abc import Sequence
from importlib import metadata

from dtrain.cli.commands import COMMANDS
from dtrain.cli.exits import run_or_exit
from dtrain.cli.flags import Parser
from dtrain.errors import UserError, did_you_mean
from dtrain.runtime.signals import allow_exit


def main() -> int:
    """The entry point of `dtrain` and `python -m dtrain`. Returns the exit status."""
    with allow_exit():
        return run_or_exit(lambda: run(sys.argv[1:]))


def run(words: Sequence[str]) -> int:
    """Run one command line and return its exit status. Errors are raised, not printed.

    Args:
        words: What follows `dtrain`, such as `["eval", "runs/a"]`. If they name no command, it is `train`.
    """
    if list(words) == ["--version"]:
        print("dtrain", metadata.version("dtrain"))
        return 0

    if words and not words[0].startswith("-"):
        name, words = words[0], words[1:]
        epilogue = ""
    else:
        name = "train"
        others = ", ".join(other for other in COMMANDS if other != name)
        epilogue = f" Other commands, each with its own --help: {others}."
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}.{did_you_mean(name, COMMANDS)} The commands: {', '.join(COMMANDS)}.")

    command = COMMANDS[name]
    show_all = "--help-all" in words
    if show_all:
        words = ["--help"]
    return command(Parser(name, (command.__doc__ or "") + epilogue, show_all=show_all), words)
