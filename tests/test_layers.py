"""Imports point down the table of packages."""

import ast
import functools
from pathlib import Path

import dtrain

ROOT = Path(dtrain.__file__).parent
LAYERS = [
    {"__main__"},
    {"cli"},
    {"cluster"},
    {"commands"},
    {"engine"},
    {"runs"},
    {"data"},
    {"tasks", "models", "optim", "trackers"},
    {"distributed", "runtime"},
    {"config", "recipes"},
    {"errors"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
PARTS = {"tasks", "models", "optim", "trackers"}


@functools.cache
def imports():
    """(file, its package, a package of dtrain that it imports) for all but `dtrain/__init__.py`, the public names."""
    found = []
    for path in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py"}):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            names = []
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            found += [(path, own, name.split(".")[1]) for name in names if name.startswith("dtrain.")]
    return found


def test_imports_point_down():
    assert [(path, other) for path, own, other in imports() if DEPTH[other] < DEPTH[own]] == []


def test_the_parts_know_nothing_of_each_other_and_the_data_nothing_of_them():
    apart = PARTS | {"data"}
    assert [(path, other) for path, own, other in imports() if own != other and {own, other} <= apart] == []
