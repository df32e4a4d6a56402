"""The docs' commands run, their flags exist, and their links lead somewhere."""

import re
import shlex
import textwrap
from pathlib import Path

import pytest

from dtrain.cli import main
from dtrain.cli.commands import COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
OTHERS = {"--nproc_per_node", "--logdir", "--max-restarts", "--nnodes", "--help-all", "--strikes", "--rounds"}


def blocks(page):
    return [
        (kind, textwrap.dedent(text)) for kind, text in re.findall(r"(?s)```(sh|python)\n(.*?) *```", page.read_text())
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_examples_run(page):
    for kind, text in blocks(page):
        if kind == "python":
            exec(text, {})
        for line in text.splitlines() if kind == "sh" else ():
            program, *words = shlex.split(line, comments=True)
            assert (program, main.run(words)) == ("dtrain", 0)


def test_flags_and_links_exist(capsys):
    for name in COMMANDS:
        with pytest.raises(SystemExit):
            main.run([name, "--help-all"])
    known = set(re.findall(r"--[\w-]+", capsys.readouterr().out)) | OTHERS
    for page in PAGES:
        text = page.read_text()
        ours = re.sub(r"(?m)^\|.*\|(?=.*\|$)", "", text) if page.name == "migrating.md" else text
        assert not set(re.findall(r"--[a-z][\w-]+", ours)) - known, page
        for target in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / target).exists(), (page, target)
