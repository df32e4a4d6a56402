"""`make test-gpu` runs from end to end on the CPU, so that it works the first time that it meets a GPU."""

import runpy
import sys
from pathlib import Path

import pytest
from support.runs import run

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


@pytest.mark.processes
def test_the_rehearsal_runs_every_check_and_says_that_it_used_no_gpu():
    run(0, "--rehearse", "--report", "report.md", target=[SCRIPT])
    report = Path("report.md").read_text()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("| ")]
    checks = rows[1:-3]
    passed = ["all-reduce", "speed", "ddp", "fp32", "bf16", "fp16", "compile", "cuda-graphs"]
    passed += ["resume", "resume-attention", "micro-batch", "shard-optimizer"]

    assert report.startswith("# CPU rehearsal")
    assert "No GPU was used" in report
    assert [row[0] for row in checks if row[2] == "passed"] == passed
    assert [row[0] for row in checks if row[2] == "not checked"] == ["sync-bn", "tests"]
    assert [row[1] for row in rows[-2:]] == ["a bare step loop", "timm's loader"]


# It takes the place of torchrun and the ranks, which the test above starts.
JOB = """
import json, sys
ranks, script, backend, work, results, *checks = sys.argv[1:]
for check in checks:
    assert check != "broken"
    print(json.dumps({"check": check, "verdict": "passed", "seconds": 0, "finding": ""}), file=open(results, "a"))
"""


def test_a_check_that_ends_its_job_is_reported_and_the_next_still_runs(tmp_path):
    script = runpy.run_path(str(SCRIPT))
    script["TORCHRUN"][:] = [sys.executable, "-c", JOB]
    outcomes = script["run_checks"](["first", "broken", "last"], 1, "gloo", tmp_path, tmp_path)
    assert [outcome.check for outcome in outcomes] == ["first", "broken", "last"]
    assert [outcome.verdict for outcome in outcomes] == ["passed", "FAILED", "passed"]
