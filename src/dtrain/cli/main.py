"""The `dtrain` command."""

import sys
from collections.abc import Sequence
from importlib import metadata

from dtrain.cli.commands import COMMANDS
from dtrain.cli.exits import guarded
from dtrain.cli.flags import Parser
from dtrain.errors import UserError, did_you_mean


def run(words: Sequence[str]) -> int:
    """Without a command's name, the words are `train`'s."""
    if list(words) == ["--version"]:
        print("dtrain", metadata.version("dtrain"))
        return 0
    named = bool(words) and not words[0].startswith("-")
    name, words = (words[0], words[1:]) if named else ("train", words)
    if name not in COMMANDS:
        raise UserError(f"unknown command {name}.{did_you_mean(name, COMMANDS)} The commands: {', '.join(COMMANDS)}.")
    description = COMMANDS[name].__doc__ or ""
    if not named:
        description += f" Other commands, each with its own --help: {', '.join(list(COMMANDS)[1:])}."
    parser = Parser(name, description, show_all="--help-all" in words)
    return COMMANDS[name](parser, ["--help"] if "--help-all" in words else words)


def main() -> int:
    return guarded(lambda: run(sys.argv[1:]))
