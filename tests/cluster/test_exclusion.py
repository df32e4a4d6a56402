"""Which spare nodes let a requeued job avoid a faulty one. SLURM's answers are made up."""

import pytest

from dtrain.cluster import exclusion, scheduler


@pytest.mark.parametrize(
    ("spare", "excluded"),
    [
        ("64|2000|gpu:8(S:0-1)|rack2", ["bad"]),
        ("16|2000|gpu:8|rack1", None),
        ("64|500|gpu:8|rack1", None),
        ("64|2000|(null)|rack1", None),
    ],
)
def test_a_spare_needs_enough_resources_and_not_the_same(monkeypatch, spare, excluded):
    def ask(*words):
        return f"bad|allocated|32|1000|gpu:8|rack1\nspare|idle|{spare}" if words[0] == "sinfo" else words[-1]

    monkeypatch.setattr(scheduler, "_ask", ask)
    assert exclusion.excluded_nodes({"NodeList": "bad", "Partition": "gpu"}, "bad") == excluded
