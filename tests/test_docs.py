"""The manual is true: its examples run, and its excerpts, paths, flags, links and references match the source.

The words after a code block's opening fence say what is done with it:

    sh                   each line is a `dtrain` command, which must succeed
    python               it is run
    python file=NAME     it is saved as NAME, for the blocks after it; so is `toml file=NAME`
    python from=PATH     it is an excerpt, and must still stand in that file
    anything else        it is only shown, as `sh notest` is
"""

import re
import runpy
import shlex
import shutil
import textwrap
from pathlib import Path

import pytest

from dtrain.cli import main

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "dtrain"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))

# Flags of torchrun, TensorBoard and the benchmarks, and one that dtrain answers before it parses.
OTHER_FLAGS = {"--nproc_per_node", "--max-restarts", "--nnodes", "--logdir", "--strikes", "--rounds", "--help-all"}
OTHER_FLAGS |= {"--force-reinstall", "--no-deps", "--rehearse", "--other"}
# Files that the reader writes, or that other projects have.
OTHER_FILES = {"file.py", "train.py", "validate.py"}
BLOCK = re.compile(r"(?ms)^ *```(?P<kind>[^\n]*)\n(?P<text>.*?)^ *```$")


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    """(the words after the opening fence, the text) of each code block."""
    return [(block["kind"], textwrap.dedent(block["text"])) for block in BLOCK.finditer(page.read_text())]


def prose(page):
    return BLOCK.sub("", page.read_text())


def has_examples(page):
    return any(kind in ("sh", "python") for kind, _ in blocks(page))


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_the_examples_run(page):
    if "examples/" in page.read_text():
        shutil.copytree(ROOT / "examples", "examples")
    variables = {}
    for kind, text in blocks(page):
        if kind == "python":
            exec(text, variables)
        elif kind.startswith(("python file=", "toml file=")):
            Path(kind.partition("=")[2]).write_text(text)
        elif kind == "sh":
            for line in text.replace("\\\n", " ").splitlines():
                program, *words = shlex.split(line, comments=True)
                assert program == "dtrain", line
                assert main.run(words) == 0, line


def stripped_lines(text):
    return "\n" + "\n".join(line.strip() for line in text.strip().splitlines()) + "\n"


@each_page
def test_excerpts_stand_in_their_files(page):
    for kind, text in blocks(page):
        if kind.startswith("python from="):
            file = ROOT / kind.removeprefix("python from=")
            is_there = stripped_lines(text) in stripped_lines(file.read_text())
            assert is_there, f"{name_of(file)} does not have this excerpt:\n{text}"


def is_source_path(text):
    """Whether a code span names a Python file, or something in one of the repository's or the package's folders."""
    if not re.fullmatch(r"[\w./-]+", text):
        return False
    if text.endswith(".py"):
        return text != ".py"
    first, slash, _ = text.partition("/")
    if slash and first in ("src", "tests", "docs", "examples", "benchmarks", "slurm", ".ci"):
        return True
    return text.endswith("/") and first != "runs" and (PACKAGE / first).is_dir()


@each_page
def test_source_paths_exist(page):
    saved = {kind.removeprefix("python file=") for kind, _ in blocks(page)}
    named = set(filter(is_source_path, re.findall(r"`([^`\n]+)`", prose(page)))) - saved - OTHER_FILES
    missing = [path for path in named if not (ROOT / path).exists() and not (PACKAGE / path).exists()]
    assert missing == []


@each_page
def test_flags_exist(page):
    known = set(OTHER_FLAGS)
    for command in REFERENCE["COMMANDS"]:
        known |= REFERENCE["parser_of"](command)._option_string_actions.keys()
    text = page.read_text()
    if page.name == "migrating.md":  # only the last column of its table is dtrain's
        text = re.sub(r"(?m)^\|.*\|(?=.*\|$)", "", text)
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]+", text)) - known == set()


def anchors(page):
    """What may follow `#` in a link to this page, by GitHub's rule."""
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", (ROOT / "README.md").read_text())}
    assert set(PAGES) - linked == {ROOT / "README.md"}


@pytest.mark.parametrize("columns", ["40", "200"])
def test_the_references_are_up_to_date(columns, monkeypatch):
    monkeypatch.setenv("COLUMNS", columns)
    for path, text in REFERENCE["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, f"{name_of(path)} is stale. Run `make docs`."
