"""Write the reference pages from the source. `make docs` runs this.

The pages must come out the same on every machine. So the flags are read from the parsers' own records and not from
argparse's help, which wraps to the terminal, and signatures are copied from the source text and not from `inspect`,
which spells them differently in each Python version.
"""

import argparse
import ast
import dataclasses
import inspect
import re
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import dtrain
from dtrain.cli.commands import COMMANDS
from dtrain.cli.flags import Parser

FOLDER = Path(__file__).parent / "reference"
NOTICE = "<!-- `make docs` writes this page from the source. Edit the source, not this page. -->"

FLAGS_INTRODUCTION = """\
# Commands and flags

This page lists every command and flag. `dtrain COMMAND --help` shows the common flags of a command, and `--help-all`
shows all of them. A value in parentheses is the default.

- A training flag is also a key of a [recipe](../training.md#recipes) and a keyword of
  [`dtrain.Config`](python.md#config), with underscores: `--batch-size 64` is `batch_size = 64`.
- A switch has an opposite that starts with `no-`, as in `--flip` and `--no-flip`.
- The value `none` unsets what a recipe has set, as in `--lr none`.
- `N` is a whole number, and `X` is any number. Three dots mean that the flag takes several values.
- The column *May change* says whether a run [continues](../training.md#continue-a-run) when the flag gets another
  value. Where such a flag names a file, the file may move, but the data in it must stay the same."""

PYTHON_INTRODUCTION = """\
# Python API

These names are the whole public API. Every module below `dtrain` is internal, and may change.
[Python and your own code](../python.md) has worked examples."""


def pages() -> dict[Path, str]:
    """The text that each reference page should have."""
    return {FOLDER / "flags.md": flags_page(), FOLDER / "python.md": python_page()}


def page_of(paragraphs: list[str]) -> str:
    return "\n\n".join([NOTICE, *paragraphs]) + "\n"


# The flags.


class Declared(Exception):
    """A command has declared all its flags, and would parse its words next."""


class DeclaringParser(Parser):
    def read(self, words):
        raise Declared


def parser_of(command: str) -> Parser:
    parser = DeclaringParser(command, inspect.getdoc(COMMANDS[command]), show_all=True)
    with suppress(Declared):
        COMMANDS[command](parser, [])
    return parser


def flags_page() -> str:
    train = parser_of("train")
    paragraphs = [FLAGS_INTRODUCTION, *train_section(train)]
    for command in COMMANDS:
        if command != "train":
            paragraphs += command_section(parser_of(command), train)
    return page_of(paragraphs)


def heading_of(parser: Parser) -> list[str]:
    return [f"## {parser.prog}", f"`{parser.usage}`", parser.description]


def train_section(parser: Parser) -> list[str]:
    fields = {field.name: field for field in dataclasses.fields(dtrain.Config)}
    paragraphs = heading_of(parser)
    for group in parser._action_groups:
        actions = documented(group._group_actions)
        if actions and all(action.dest in fields for action in actions):
            rows = []
            for action in actions:
                may_change = fields[action.dest].metadata["may_change_on_resume"]
                rows.append([*row_of(action), "yes" if may_change else "no"])
            paragraphs += [f"### {group.title}", table(["Flag", "Meaning", "May change"], rows)]
        elif actions:
            paragraphs.append(table(["Flag", "Meaning"], [row_of(action) for action in actions]))
    return paragraphs


def command_section(parser: Parser, train: Parser) -> list[str]:
    """A flag that means what it means in training is only named."""
    # Each command has a `--dry-run` of its own, or none.
    train_rows = [row_of(action) for action in documented(train._actions) if action.dest != "dry_run"]
    own_rows, shared = [], []
    for action in documented(parser._actions):
        if row_of(action) in train_rows:
            shared.append(f"`{action.option_strings[0]}`")
        else:
            own_rows.append(row_of(action))
    paragraphs = [*heading_of(parser), table(["Flag", "Meaning"], own_rows)]
    if len(shared) == len(train_rows):
        paragraphs.append("It also takes every setting of [`dtrain train`](#dtrain-train).")
    elif shared:
        sentence = f"It also takes these flags of [`dtrain train`](#dtrain-train): {', '.join(shared)}."
        paragraphs.append(textwrap.fill(sentence, 120, break_on_hyphens=False))
    return paragraphs


def documented(actions: list[argparse.Action]) -> list[argparse.Action]:
    return [action for action in actions if action.dest != "help"]


def row_of(action: argparse.Action) -> list[str]:
    meaning = action.help.replace("%%", "%")
    meaning = re.sub(r"--[a-z][\w-]*|\$[A-Z_]+", r"`\g<0>`", meaning)
    return [f"`{spelling_of(action)}`", meaning]


def spelling_of(action: argparse.Action) -> str:
    """How the flag is typed, such as `--mean X ...`."""
    if not action.option_strings:
        return action.metavar
    flag = action.option_strings[0]
    if action.nargs == 0:
        return flag
    value = action.metavar or "|".join(action.choices or [action.dest.upper()])
    if action.nargs == "?":
        return f"{flag} [{value}]"
    if action.nargs == "+":
        return f"{flag} {value} ..."
    return f"{flag} {value}"


def table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"

    return "\n".join([line(header), line(["---"] * len(header)), *map(line, rows)])


# The Python API.


def python_page() -> str:
    paragraphs = [PYTHON_INTRODUCTION]
    for name in sorted(dtrain.__all__, key=str.lower):
        source = inspect.getsource(sys.modules[getattr(dtrain, name).__module__])
        (definition,) = [node for node in ast.parse(source).body if getattr(node, "name", None) == name]
        paragraphs.append(f"## {name}")
        if isinstance(definition, ast.ClassDef):
            paragraphs += class_section(definition, source)
        else:
            paragraphs += [code(signature(f"dtrain.{name}", definition, source)), *prose(definition)]
    return page_of(paragraphs)


def class_section(definition: ast.ClassDef, source: str) -> list[str]:
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    if "__init__" in methods:
        lines = [signature(f"dtrain.{definition.name}", methods["__init__"], source)]
    else:  # a record that dtrain builds, so its fields say more than its constructor
        lines = [f"class dtrain.{definition.name}:"]
        for node in definition.body:
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                lines.append(f"    {node.target.id}: {ast.get_source_segment(source, node.annotation)}")
    paragraphs = [code("\n".join(lines)), *prose(definition)]

    for name, method in methods.items():
        if name.startswith("_") or not ast.get_docstring(method):
            continue
        is_property = any("property" in ast.get_source_segment(source, node) for node in method.decorator_list)
        if is_property:
            usage = f"{name}: {ast.get_source_segment(source, method.returns)}"
        else:
            usage = signature(name, method, source)
        paragraphs += [f"### {definition.name}.{name}", code(usage), *prose(method)]
    return paragraphs


def signature(name: str, function: ast.FunctionDef, source: str) -> str:
    """The function's header as the source has it, under the name that users call it by, and without `self`."""
    lines = source.splitlines()[function.lineno - 1 : function.body[0].lineno - 1]
    header = textwrap.dedent("\n".join(lines))
    arguments = re.match(r"(?s)def \w+(\(.*?\)( -> [^\n]+)?):$", header, re.MULTILINE)[1]
    arguments = re.sub(r"^\(\n    self,", "(", arguments)
    arguments = re.sub(r"\bself\b(, )?", "", arguments, count=1)
    return name + arguments.removesuffix(" -> None")


def prose(definition: ast.ClassDef | ast.FunctionDef) -> list[str]:
    """A docstring with sections such as `Args:` and `Example:`, as Markdown paragraphs."""
    docstring = ast.get_docstring(definition) or ""
    introduction, *sections = re.split(r"(?m)^(\w+):\n", docstring)
    paragraphs = [introduction.strip()]
    for title, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if title.startswith("Example"):
            body = code(body)
        elif title in ("Args", "Attributes", "Raises"):
            body = re.sub(r"(?m)^([\w*]+): ", r"- `\1`: ", body).replace("\n    ", "\n  ")
        paragraphs += [f"**{'Arguments' if title == 'Args' else title}**", body]
    return paragraphs


def code(text: str) -> str:
    return f"```py notest\n{text}\n```"


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
