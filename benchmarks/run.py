"""Time the trainer beside plain loops, and dtrain's work on large data sets. Run nothing else meanwhile.

    python benchmarks/run.py DATA [--only trainer scale]

DATA holds photos/CLASS/*.JPEG (ImageNet's, as distributed) and cifar10-jpeg.tar.xz. `loaders.py` times the loader.
"""

import argparse
import os
import tempfile
from pathlib import Path

import scale
import trainer
from measuring import markdown, spread

PARTS = ["trainer", "scale"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--work", type=Path, default=Path(tempfile.gettempdir(), "dtrain-benchmarks"))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    os.environ["DTRAIN_CACHE"] = str(arguments.work / "cache")
    os.environ["DTRAIN_TABLES"] = str(arguments.work / "tables")

    if "trainer" in arguments.only:
        rows = [
            [row["work"], row["peer"], f"{row['ours']:,.1f}", f"{row['theirs']:,.1f}", spread(row)]
            for row in trainer.measure(arguments.data, arguments.work, arguments.rounds)
        ]
        print(markdown(["Training", "Compared with", "dtrain", "The other", "Ratio"], rows, text_columns=2), end="\n\n")
    if "scale" in arguments.only:
        rows = scale.measure(arguments.data, arguments.work, arguments.rounds)
        print(markdown(["Work", "Cost"], rows, text_columns=2))


if __name__ == "__main__":
    main()
