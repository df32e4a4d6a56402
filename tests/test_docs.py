"""The manual is true: its examples give the right results, and its excerpts, flags and links match the source.

The words after a code block's opening fence say what is done with it:

    sh check=NAME        its `dtrain` commands are run, and then NAME in support/manual.py checks their result
    python check=NAME    it is run, and checked in the same way
    python file=NAME     it is saved as NAME, for the blocks after it; so is `toml file=NAME`
    python from=PATH     it is an excerpt, and must still stand in that file
    sh notest            it needs a cluster or a large download, so its `dtrain` commands are only parsed
"""

import re
import runpy
import shlex
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import manual

from dtrain.cli import main
from dtrain.cli.flags import Parser
from dtrain.runs import fitting

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "dtrain"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")), ROOT / "benchmarks" / "README.md"]
REFERENCE = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))

# Flags of torchrun, TensorBoard and srun, and one that dtrain answers before it parses.
OTHER_FLAGS = {"--nproc_per_node", "--max-restarts", "--nnodes", "--logdir", "--help-all"}
OTHER_FLAGS |= {"--container-image", "--container-mounts", "--nv"}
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
    return any("check=" in kind for kind, _ in blocks(page))


each_page = pytest.mark.parametrize("page", PAGES, ids=name_of)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=name_of)
def test_the_examples_give_their_results(page, monkeypatch, capsys, need):
    monkeypatch.setattr(fitting, "_TUNING_EPOCHS", (1, 1))  # these few images would get 20
    if page.name == "fine-tuning.md":  # the real default is costly, so one page runs it, on a handful of photos
        need(manual.has_dinov2(), "needs DINOv2 from the Hugging Face hub")
        manual.write_the_readers_files(per_class=5)
    else:
        manual.write_the_readers_files(per_class=80)
        manual.make_the_default_backbone_tiny(monkeypatch)
    if page.name == "evaluating.md":
        assert main.run(["--data", "photos", "--out", "runs/photos"]) == 0

    for kind, text in blocks(page):
        _, _, check = kind.partition(" check=")
        if " file=" in kind:
            Path(kind.partition("=")[2]).write_text(text)
        elif check:
            capsys.readouterr()
            variables = {}
            if kind.startswith("python"):
                exec(text, variables)
            else:
                for program, *words in commands(text):
                    assert (program, main.run(words)) == ("dtrain", 0), words
            getattr(manual, check)(SimpleNamespace(**variables, printed=capsys.readouterr().out))


def commands(text):
    return [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]


@each_page
def test_no_example_goes_unchecked_by_oversight(page):
    assert [text for kind, text in blocks(page) if kind in ("sh", "python")] == []


@each_page
def test_commands_that_are_only_shown_have_the_right_flags(page):
    shown = [words for kind, text in blocks(page) if kind == "sh notest" for words in commands(text)]
    for words in shown:
        if "dtrain" in words:
            arguments = words[words.index("dtrain") + 1 :]
            command = "train" if arguments[0].startswith("-") else arguments.pop(0)
            Parser.read(REFERENCE["parser_of"](command), arguments)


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
