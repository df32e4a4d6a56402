import ast
from pathlib import Path

import dtrain

LAYERS = [
    {"cli", "__main__"},
    {"cluster"},
    {"training", "inference"},
    {"data", "models", "optim", "checkpoint", "meters", "reporting"},
    {"distributed", "seeding", "preemption", "resources", "messages", "usercode", "run_files", "exits"},
    {"config", "errors", "files", "redaction"},
]


def test_imports_point_down_and_the_parts_know_nothing_of_each_other():
    root = Path(dtrain.__file__).parent
    depth = {name: level for level, layer in enumerate(LAYERS) for name in layer}
    for path in set(root.rglob("*.py")) - {root / "__init__.py"}:
        own = path.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "dtrain":
                for other in node.module.split(".")[1:2] or [alias.name for alias in node.names]:
                    assert other == own or depth[other] >= depth[own] + (depth[own] == 3), f"{path} imports {other}"
