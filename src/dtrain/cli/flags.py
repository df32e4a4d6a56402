"""Flags and help, generated from the config's dataclasses."""

import argparse
import dataclasses
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from dtrain.config import values
from dtrain.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    """Yields only what was typed, as text: the config converts it, and knows the defaults."""

    def __init__(self, command: str, description: str, show_all: bool) -> None:
        super().__init__(
            f"dtrain {command}", f"dtrain {command} [flags]", description,
            allow_abbrev=False, argument_default=argparse.SUPPRESS,
        )  # fmt: skip
        self._show_all = show_all

    def add_settings(
        self, sections: Iterable[Any], only: Collection[str] | None = None, short_help: bool = True
    ) -> None:
        for section in sections:
            group = self.add_argument_group(section.__doc__)
            for field in dataclasses.fields(section):
                if only is None or field.name in only:
                    options = _options(field)
                    if short_help and not self._show_all and not field.metadata["common"]:
                        options["help"] = argparse.SUPPRESS
                        self.epilog = "--help-all shows every flag."
                    group.add_argument(values.flag(field.name), **options)

    def add_positional(self, name: str, help: str, required: bool = True) -> None:
        self.add_argument(name.lower(), metavar=name, help=help, nargs=None if required else "?", default=None)
        self.usage = (self.usage or "").replace("[flags]", f"{name if required else f'[{name}]'} [flags]")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        spelled = [re.sub(r"^--[\w-]+", lambda name: name[0].replace("_", "-"), word) for word in words]
        given, unknown = self.parse_known_args(spelled)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            hint = (
                did_you_mean("--" + word.lstrip("-"), self._option_string_actions) or f" See `{self.prog} --help-all`."
            )
            raise UserError(f"{'unknown flag' if word.startswith('-') else 'unexpected word'} {word}.{hint}")
        return vars(given)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _options(field: dataclasses.Field[Any]) -> dict[str, Any]:
    kind, parse = values.plain_type(field), field.metadata["parse"]
    text, default = field.metadata["help"], field.default
    if default is not dataclasses.MISSING and default:
        shown = (
            " ".join(f"{n:.4g}" for n in default)
            if isinstance(default, tuple)
            else "on"
            if default is True
            else default
        )
        text += f" ({shown})"
    options: dict[str, Any] = {"help": text.replace("%", "%%")}
    if parse is values.switch_or_text:
        options |= {"nargs": "?", "const": True}
    elif kind is bool:
        return options | {"action": argparse.BooleanOptionalAction}
    elif get_origin(kind) is tuple or parse in (values.locations, values.keywords):
        options |= {
            "nargs": "+",
            "action": "extend" if parse is values.keywords or kind == tuple[str, ...] else "store",
        }
    choices = "|".join(get_args(kind)) if get_origin(kind) is Literal else None
    item = get_args(kind)[0] if get_origin(kind) is tuple else kind
    return options | {"metavar": field.metadata["metavar"] or choices or {int: "N", float: "X"}.get(item, "NAME")}
