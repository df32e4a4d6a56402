"""What a rank sends and holds does not grow with the job."""

import json
from pathlib import Path

import pytest
from support import runs

pytestmark = pytest.mark.processes


def test_an_ordinary_rank_does_no_more_in_a_job_of_64_ranks_than_of_8():
    script = Path(__file__).parents[2] / "benchmarks" / "worlds.py"
    done = runs.run(0, "--ranks", 8, 64, "--shards", target=[script])
    counts = {}
    for line in done.stdout.splitlines()[2:]:
        rank, phase, measure, *by_size = (cell.strip() for cell in line.strip("|").split("|"))
        counts[int(rank), phase, measure] = [int(count.replace(",", "")) for count in by_size]

    for (rank, phase, measure), (small, large) in counts.items():
        if (rank, phase) == (1, "start-up"):
            assert large <= small, measure  # the ranks share the files to check
        elif rank == 1:
            assert large == pytest.approx(small, rel=0.05), (phase, measure)
    images = 64 * 12
    for rank in (0, 1):
        assert images / 64 <= counts[rank, "start-up", "stats"][1] < images / 4
    assert counts[1, "start-up", "bytes"][1] < 200_000  # the summary's 200 starts alone are larger
    assert counts[0, "hang", "store calls"][1] < 64


def test_ranks_pass_on_findings_files_and_a_state_without_copies_of_it():
    script = Path(runs.__file__).with_name("transfers_on_ranks.py")
    runs.run(0, target=[script])
    ranks = [json.loads(Path(f"got-{rank}.json").read_text()) for rank in range(3)]

    def of_each(fact):
        return [got[fact] for got in ranks]

    assert of_each("argmax") == [[1, 7]] * 3
    assert of_each("merged") == [{"one": 1, "two": 2}] * 3
    assert of_each("gathered") == [["", "x", "xx"], [], []]
    assert of_each("delivered") == [None, None, "rank 1's file"]
    assert of_each("sum") == [[3, 111]] * 3
    assert of_each("after a column's broadcast") == [[[rank, 0], [rank, 0]] for rank in range(3)]
    assert of_each("state is equal") == [True] * 3
    assert of_each("strides") == [[12, 1, 6, 3]] * 3  # channels last
    assert max(of_each("growth in states")) < 1.3
