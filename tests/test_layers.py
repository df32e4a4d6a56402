import ast
from pathlib import Path

import dtrain

ROOT = Path(dtrain.__file__).parent
PARTS = {"tasks", "data", "models", "optim", "trackers"}
LAYERS = [
    {"cli", "__main__"},
    {"commands", "cluster"},
    {"engine"},
    {"runs"},
    PARTS,
    {"distributed", "runtime"},
    {"config"},
    {"errors"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
# A submitted job starts in this file, which therefore owns its process as the command line does.
JOB_ENTRY_POINT = ROOT / "cluster" / "job.py"


def imports():
    """(file, its package, a package of dtrain that it imports) for the whole source."""
    for path in sorted(set(ROOT.rglob("*.py")) - {ROOT / "__init__.py", JOB_ENTRY_POINT}):
        own = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "dtrain":
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    yield path, own, other


def test_imports_point_down():
    assert [(path, other) for path, own, other in imports() if DEPTH[other] < DEPTH[own]] == []


def test_the_parts_know_nothing_of_each_other():
    assert [(path, other) for path, own, other in imports() if own != other and {own, other} <= PARTS] == []
