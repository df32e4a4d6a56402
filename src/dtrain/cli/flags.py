"""Flags and their help, generated from the config's dataclasses."""

import argparse
import dataclasses
import itertools
import os
import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal, NoReturn, get_args, get_origin

from dtrain.config import Config, values
from dtrain.errors import UserError, did_you_mean

_WITHOUT_A_FLAG = {"has_deep_images", "derived", "stored_class_list", "label_form"}


class Parser(argparse.ArgumentParser):
    """It yields only what was typed, as text. The config converts that, and knows the defaults."""

    def __init__(self, command: str, description: str, show_all: bool) -> None:
        super().__init__(
            prog=f"dtrain {command}",
            usage=f"dtrain {command} [flags]",
            description=description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self._show_all = show_all
        self._positionals_declared: list[str] = []

    def add_settings(
        self, sections: Iterable[Any], only: Collection[str] | None = None, short_help: bool = True
    ) -> None:
        """Add a flag for each field of the dataclasses `sections`, or for those in `only`.

        With `short_help`, `--help` lists only the common ones.
        """
        for section in sections:
            group = self.add_argument_group(section.__doc__)
            for field in dataclasses.fields(section):
                if field.name in _WITHOUT_A_FLAG or (only is not None and field.name not in only):
                    continue
                help_text = _help(field)
                if short_help and not self._show_all and not field.metadata["common"]:
                    help_text = argparse.SUPPRESS
                    self.epilog = "--help-all shows every flag."
                group.add_argument(values.flag(field.name), help=help_text, **_syntax(field))
                if field.name == "pretrained":  # it may take a path, so argparse makes no opposite for it
                    opposite = argparse.SUPPRESS if short_help and not self._show_all else "start from random weights"
                    group.add_argument("--no-pretrained", dest=field.name, action="store_false", help=opposite)

    def add_positional(self, name: str, help: str, required: bool = True) -> None:
        self.add_argument(name.lower(), metavar=name, help=help, nargs=None if required else "?", default=None)
        self._positionals_declared.append(name.lower())
        shown = name if required else f"[{name}]"
        self.usage = (self.usage or "").replace("[flags]", f"{shown} [flags]")

    def add_positionals(self, name: str, metavar: str, help: str, required: bool = True) -> None:
        """Like `add_positional`, for a list of words."""
        self.add_argument(name, metavar=metavar, help=help, nargs="+" if required else "*", default=[])
        shown = f"{metavar} ..." if required else f"[{metavar} ...]"
        self.usage = (self.usage or "").replace("[flags]", f"{shown} [flags]")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        """The settings that `words` give. `--batch_size` is taken for `--batch-size`."""
        with_hyphens = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in words]
        namespace, unknown = self.parse_known_args(self._end_label_fields(with_hyphens))
        if unknown:
            self._refuse(unknown)
        given = vars(namespace)
        _take_run_from_metrics(given)
        return given

    def _end_label_fields(self, words: list[str]) -> list[str]:
        """In `dtrain pack --label-field a b SOURCE OUT_DIR`, argparse would give all four words to the flag.

        This moves the flag to the end, with as many of its words as the positionals can spare.
        """
        if "--label-field" not in words:
            return words
        start = len(words) - 1 - words[::-1].index("--label-field")
        names = list(itertools.takewhile(lambda word: not word.startswith("-"), words[start + 1 :]))
        for kept in range(len(names), 0, -1)[: len(self._positionals_declared) + 1]:
            end = start + 1 + kept
            moved = [*words[:start], *words[end:], *words[start:end]]
            with suppress(UserError):  # a required positional is missing
                given = vars(self.parse_known_args(moved)[0])
                has_all = all(given[name] is not None for name in self._positionals_declared)
                if has_all or not _may_be_run(names[kept - 1], given):
                    return moved
        return words

    def _refuse(self, unknown: list[str]) -> NoReturn:
        flags = [word for word in unknown if word.startswith("-")]
        word = (flags or unknown)[0].partition("=")[0]
        hint = did_you_mean(word, self._option_string_actions) or f" See `{self.prog} --help-all`."
        if not flags and os.path.exists(word) and "--data" in self._option_string_actions:
            hint = f" If that is the data, give --data {shlex.quote(word)}."
        raise UserError(f"{'unknown flag' if flags else 'unexpected word'} {word}.{hint}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def as_words(settings: dict[str, Any]) -> list[str]:
    """The flags of `dtrain train` that give `settings`, which are text as `Parser.read` returns it.

    For example, `{"lr": "0.1", "flip": "false"}` gives `["--lr=0.1", "--no-flip"]`.
    """
    switches = {field.name for field in dataclasses.fields(Config) if values.plain_type(field) is bool}
    switches.remove("pretrained")  # it may also take a path
    words = []
    for name, value in settings.items():
        if name in switches:
            is_on = values.checked({name: value}, Config)[name]
            if is_on is not None:
                words.append(values.flag(name if is_on else f"no_{name}"))
        elif isinstance(value, list) and len(value) > 1:
            words += [values.flag(name), *value]
        else:  # with `=`, even a value that starts with a hyphen is no flag
            words.append(f"{values.flag(name)}={value[0] if isinstance(value, list) else value}")
    return words


def _take_run_from_metrics(given: dict[str, Any]) -> None:
    """In `dtrain eval --metric f1 RUN`, argparse gives both words to `--metric`. The last one is then RUN."""
    metrics = given.get("metric", [])
    lacks_its_run = "run" in given and given["run"] is None
    if lacks_its_run and len(metrics) > 1 and not values.names_code(metrics[-1]) and _may_be_run(metrics[-1], given):
        given["run"] = metrics.pop()


def _may_be_run(word: str, given: dict[str, Any]) -> bool:
    """With `--pretrained` there need be no run, so there a word counts as one only if it is a path."""
    return not given.get("pretrained") or os.path.exists(os.path.expanduser(word)) or os.sep in word


def _help(field: dataclasses.Field[Any]) -> str:
    """The field's help, with its default in brackets if it has one."""
    text, default = field.metadata["help"], field.default
    if default is True:
        text += " (on)"
    elif default and isinstance(default, tuple):
        text += f" ({' '.join(f'{number:.4g}' for number in default)})"
    elif default and default is not dataclasses.MISSING:
        text += f" ({default})"
    return text.replace("%", "%%")


def _syntax(field: dataclasses.Field[Any]) -> dict[str, Any]:
    """How many words the flag takes, and what the help calls them, as keywords for `add_argument`."""
    kind, parse = values.plain_type(field), field.metadata["parse"]
    metavar = field.metadata["metavar"] or _metavar(kind)
    if parse is values.switch_or_text:
        return {"nargs": "?", "const": True, "metavar": metavar}
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    takes_words = get_origin(kind) is tuple and get_args(kind)[0] not in (int, float)
    if takes_words or parse in (values.keywords, values.metrics):  # given twice, these add up
        return {"nargs": "+", "action": "extend", "metavar": metavar}
    if get_origin(kind) is tuple or parse is values.locations:
        return {"nargs": "+", "metavar": metavar}
    return {"metavar": metavar}


def _metavar(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return "|".join(get_args(kind))
    if get_origin(kind) is tuple:
        return _metavar(get_args(kind)[0])
    return {int: "N", float: "X"}.get(kind, "NAME")
