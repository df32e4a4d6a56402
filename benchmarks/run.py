"""Run the benchmarks, print their tables, and draw the chart. Run nothing else meanwhile.

    python benchmarks/run.py DATA [--only cpu wall trainer scale] [--contests "crop and flip" deit-small]

DATA holds photos/CLASS/*.JPEG (ImageNet's, as distributed) and cifar10-jpeg.tar.xz. `cpu` times the loaders on one
core, and `wall` on two. Every result is kept in --work, so the parts can be run one at a time.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import loaders
import scale
import trainer
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from measuring import markdown, spread

CORES = {"cpu": 1, "wall": 2}
OTHER_PARTS = {"trainer": trainer, "scale": scale}


def chart(rows, path):
    figure = Figure((8, 0.9 + 0.22 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row["ratio"] for row in rows]
    spread = [[row["ratio"] - row["low"] for row in rows], [row["high"] - row["ratio"] for row in rows]]
    names = [f"{row['work']}: {row['peer']}" for row in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, xerr=spread, color="#3572b0", ecolor="#444")
    for place, row in enumerate(rows):
        axes.text(max(1, row["high"]) * 1.05, place, f"{row['ratio']:.2f}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="The peer's CPU time over dtrain's (median and range)",
        xlim=(0.5, 1.6 * max(row["high"] for row in rows)),
    )
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def parse_arguments():
    parts = [*CORES, *OTHER_PARTS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="*", choices=parts, default=parts, help="with no part, print what is kept")
    parser.add_argument("--contests", nargs="+", choices=list(loaders.contests(Path(), Path())), metavar="NAME")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dtrain-benchmarks"))
    parser.add_argument("--chart", type=Path, default=Path(__file__).parents[1] / "docs" / "benchmarks.png")
    return parser.parse_args()


def measure(arguments, keep):
    """Run the parts that were asked for, and call `keep(part, name, result)` with each result."""
    contests = loaders.contests(arguments.data, arguments.work)
    missing = loaders.import_peers() if CORES.keys() & arguments.only else ()
    for part in arguments.only:
        if part in OTHER_PARTS:
            keep(part, "rows", OTHER_PARTS[part].measure(arguments.data, arguments.work, arguments.rounds))
            continue
        for name in arguments.contests or contests:
            print(f"{part}: {name}", file=sys.stderr)
            keep(part, name, loaders.measure(contests[name], CORES[part], arguments.rounds, missing))


def report(results, chart_path):
    for part in CORES:
        if part in results:
            print(loaders.tables(results[part], CORES[part]), end="\n\n")
    if "cpu" in results:
        chart([row for item in results["cpu"].items() for row in loaders.comparisons(*item)], chart_path)
    if "trainer" in results:
        rows = [
            [row["work"], row["peer"], f"{row['ours']:,.1f}", f"{row['theirs']:,.1f}", spread(row)]
            for row in results["trainer"]["rows"]
        ]
        print(markdown(["Training", "Compared with", "dtrain", "The other", "Ratio"], rows, text_columns=2), end="\n\n")
    if "scale" in results:
        print(markdown(["Work", "Cost"], results["scale"]["rows"], text_columns=2))


def main():
    arguments = parse_arguments()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ["DTRAIN_CACHE"] = str(arguments.work / "cache")
    os.environ["DTRAIN_TABLES"] = str(arguments.work / "tables")
    kept = arguments.work / "results.json"
    results = json.loads(kept.read_text()) if kept.exists() else {}

    def keep(part, name, result):
        results.setdefault(part, {})[name] = result
        kept.write_text(json.dumps(results))

    measure(arguments, keep)
    report(results, arguments.chart)


if __name__ == "__main__":
    main()
