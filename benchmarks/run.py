"""Run the benchmarks, print their tables, and draw the chart. Run nothing else meanwhile.

    python benchmarks/run.py DATA [--only loaders trainer scale]

DATA holds photos/CLASS/*.JPEG (ImageNet's, as distributed) and cifar10-jpeg.tar.xz.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import loaders
import scale
import trainer
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

PARTS = {"loaders": loaders, "trainer": trainer, "scale": scale}


def table(rows):
    lines = ["| work | beside | dtrain | peer | ratio (range) | target |", "|---|---|--:|--:|---|---|"]
    for row in rows:
        target = f"{row['target']:g}" + ("" if row["ratio"] >= row["target"] else ", missed") if row["target"] else ""
        ratio = f"{row['ratio']:.2f} ({row['low']:.2f} to {row['high']:.2f})"
        lines.append(
            f"| {row['work']} | {row['peer']} | {row['ours']:,.0f} | {row['theirs']:,.0f} | {ratio} | {target} |"
        )
    return "\n".join(lines)


def chart(rows, path):
    figure = Figure((8, 0.9 + 0.3 * len(rows)), layout="constrained")
    axes, ratios = figure.subplots(), [row["ratio"] for row in rows]
    spread = [[row["ratio"] - row["low"] for row in rows], [row["high"] - row["ratio"] for row in rows]]
    names = [f"{row['work']}: {row['peer']}" for row in rows]
    axes.barh(names, [ratio - 1 for ratio in ratios], left=1, xerr=spread, color="#3572b0", ecolor="#444")
    for place, row in enumerate(rows):
        axes.text(max(1, row["high"]) * 1.05, place, f"{row['ratio']:.2f}", va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="dtrain's speed over the peer's (median and range)",
        xlim=(0.5, 1.6 * max(row["high"] for row in rows)),
    )
    axes.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dtrain-benchmarks"))
    parser.add_argument("--chart", type=Path, default=Path(__file__).parents[1] / "docs" / "benchmarks.png")
    arguments = parser.parse_args()
    (work := arguments.work).mkdir(parents=True, exist_ok=True)
    os.environ["DTRAIN_CACHE"] = str(work / "cache")
    for name in arguments.only:  # kept, so that the parts can be run one at a time
        (work / f"{name}.json").write_text(
            json.dumps(PARTS[name].measure(arguments.data.absolute(), work, arguments.rounds))
        )
    found = {name: json.loads(path.read_text()) for name in PARTS if (path := work / f"{name}.json").exists()}
    if rows := found.get("loaders", []) + found.get("trainer", []):
        print(table(rows), end="\n\n")
        chart([row for row in rows if row["target"]], arguments.chart)
    print(*(f"| {what} | {result} |" for what, result in found.get("scale", [])), sep="\n")


if __name__ == "__main__":
    main()
