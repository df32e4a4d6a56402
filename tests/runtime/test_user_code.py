"""A `file.py:function` imports its neighbours as a script would, and the rest of the process does not see them."""

import importlib
import sys
from pathlib import Path

import pytest
from support.runs import train

from dtrain.runtime import user_code

FILES = {
    "mine.py": (
        "import next_door\n"
        "from down_the_hall.room import TEN\n"
        "def score(outputs, labels):\n"
        "    import late_comer\n"
        "    return next_door.ONE + TEN + late_comer.HUNDRED\n"
        "def transform(image):\n"
        "    import for_workers\n"
        "    return for_workers.unchanged(image)\n"
    ),
    "next_door.py": "ONE = 1\n",
    "down_the_hall/__init__.py": "",
    "down_the_hall/room.py": "from next_door import ONE\nTEN = 10 * ONE\n",
    "late_comer.py": "HUNDRED = 100\n",
    "for_workers.py": "def unchanged(image):\n    return image\n",
    "bystander.py": "",
}


@pytest.fixture(autouse=True)
def project():
    for name, text in FILES.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(text)
    yield
    for name in ("next_door", "down_the_hall", "down_the_hall.room", "late_comer", "for_workers"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("worker_type", ["threads", pytest.param("processes", marks=pytest.mark.processes)])
def test_neighbours_import_at_the_top_and_inside_a_function_with_sys_path_unchanged(worker_type):
    before = list(sys.path)
    parts = {"metric": "project/mine.py:score", "transform": "project/mine.py:transform"}
    assert train(steps=1, workers=1, worker_type=worker_type, **parts).val["score"] == 111
    assert sys.path == before


def test_the_host_program_cannot_import_them():
    user_code.load("project/mine.py:score", "--metric")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("bystander")
