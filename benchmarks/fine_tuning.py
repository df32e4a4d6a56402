"""Accuracy against CPU time: the default, the probe and LoRA, beside a short script with frozen features.

    python benchmarks/fine_tuning.py CLOTHING WORK [--chart docs/fine-tuning.png]

CLOTHING has `train/CLASS/` and `test/CLASS/`. Each contender is a new process, which gets the first 30 training photos
of each class and is scored once, on the test set. Its CPU time includes its start. The download is made beforehand.
"""

import argparse
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
from matplotlib.figure import Figure
from measuring import markdown
from scipy.stats import binomtest

PHOTOS_OF_A_CLASS = 30
SCRIPT = "frozen features and scikit-learn"
FLAGS = {"--recipe probe": ["--recipe", "probe"], "the default": [], "--lora 8": ["--lora", "8"]}


def copy_subset(clothing, data):
    shutil.copytree(clothing / "test", data / "test", dirs_exist_ok=True)
    for folder in (clothing / "train").iterdir():
        (data / "train" / folder.name).mkdir(parents=True, exist_ok=True)
        for photo in sorted(folder.iterdir())[:PHOTOS_OF_A_CLASS]:
            shutil.copyfile(photo, data / "train" / folder.name / photo.name)


def timed(*words):
    """The output of `python WORDS`, and the CPU seconds of that process with its children."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run([sys.executable, *words], check=True, stdout=subprocess.PIPE, text=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(output, file=sys.stderr)
    return output, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure(data, work):
    output, seconds = timed(Path(__file__).with_name("frozen_features.py"), data / "train", data / "test")
    results = {SCRIPT: {"top1": float(output), "seconds": seconds, "megabytes": None}}
    for number, (name, flags) in enumerate(FLAGS.items()):
        run = work / f"run-{number}"
        _, seconds = timed("-m", "dtrain", "--data", data, "--out", run, "--fresh", *flags)
        results[name] = {
            "top1": json.loads((run / "summary.json").read_text())["test"]["top1"],
            "seconds": seconds,
            "megabytes": (run / "checkpoints" / "last.pt").stat().st_size / 1e6,
        }
    return results


def chart(results, path):
    figure = Figure((7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        top1, (low, high) = result["top1"], result["interval"]
        style = {"color": "#666", "marker": "s"} if name == SCRIPT else {"marker": "o"}
        axes.errorbar(result["seconds"], top1, [[top1 - low], [high - top1]], capsize=3, ls="", label=name, **style)
    axes.set(xlabel="CPU seconds, start-up included", ylabel="Test top-1 (%), with its 95% interval")
    axes.set_xlim(left=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clothing", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--chart", type=Path, default=Path(__file__).parents[1] / "docs" / "fine-tuning.png")
    arguments = parser.parse_args()
    data = arguments.work / "data"
    copy_subset(arguments.clothing, data)
    huggingface_hub.hf_hub_download("timm/vit_small_patch14_dinov2.lvd142m", "model.safetensors")

    results = measure(data, arguments.work)
    count = len(list(data.glob("test/*/*")))
    rows = []
    for name, result in results.items():
        share = binomtest(round(result["top1"] * count / 100), count).proportion_ci(method="wilson")
        low, high = result["interval"] = 100 * share.low, 100 * share.high
        ratio = result["seconds"] / results[SCRIPT]["seconds"]
        size = f"{result['megabytes']:.1f}" if result["megabytes"] else ""
        score = f"{result['top1']:.1f} ({low:.1f} to {high:.1f})"
        rows.append([name, score, f"{result['seconds']:.0f}", f"{ratio:.2f}", size])
    print(markdown(["", "Top-1", "CPU seconds", "Over the script's", "A checkpoint, MB"], rows, text_columns=1))
    (arguments.work / "results.json").write_text(json.dumps(results))
    chart(results, arguments.chart)


if __name__ == "__main__":
    main()
