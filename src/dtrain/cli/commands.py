"""Each command: its flags, and the one call that does the work. Imports wait until the flags are good."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from dtrain.cli.flags import Parser
from dtrain.config import SECTIONS, Config, DataConfig
from dtrain.config.packing import PackConfig
from dtrain.config.recipes import recipe_names
from dtrain.config.slurm import SlurmConfig, read_site
from dtrain.config.values import checked
from dtrain.runtime.resources import import_torch_quickly
from dtrain.runtime.signals import catch_signals

Words = Sequence[str]
_READING = {field.name for field in dataclasses.fields(DataConfig)}
_INFERENCE = _READING | {
    "batch_size", "eval_batch_size", "workers", "worker_type", "image_size", "eval_image_size", "crop_pct",
    "crop_mode", "interpolation", "mean", "std", "normalize", "eval_transform", "model", "model_args",
    "pretrained", "eval_flip", "loss", "topk", "metric", "device", "precision", "threads", "deterministic",
}  # fmt: skip


def _train_flags(parser: Parser, words: Words) -> dict[str, Any]:
    parser.add_argument("--recipe", metavar="NAME|FILE.toml", help=f"flags override it: {', '.join(recipe_names())}")
    parser.add_settings(SECTIONS)
    return parser.read(words)


def _add_trained_run(parser: Parser, required: bool) -> None:
    parser.add_positional("RUN", "a run's folder (its best weights) or a checkpoint", required)
    parser.add_argument("--no-ema", dest="ema", action="store_false", default=True, help="not the moving average")


def train(parser: Parser, words: Words) -> int:
    """Train a model, or continue the run that this command started before."""
    config = Config(**_train_flags(parser, words))
    with catch_signals():  # from before torch's slow import
        import_torch_quickly()
        from dtrain.cluster.requeue import train_and_requeue

        train_and_requeue(config)
    return 0


def evaluate(parser: Parser, words: Words) -> int:
    """Score a run, or a pretrained model, on every sample of a split."""
    _add_trained_run(parser, required=False)
    parser.add_argument("--split", choices=("train", "val", "test"), default=None, help="(val, otherwise test)")
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object on stdout")
    parser.add_argument("--out", metavar="DIR", default=None, help="for per-class results (RUN/eval/SPLIT)")
    parser.add_settings(SECTIONS, _INFERENCE)
    given = parser.read(words)
    as_json = given.pop("json")
    import_torch_quickly()
    from dtrain.commands.evaluate import evaluate_run
    from dtrain.runtime.tables import to_json
    from dtrain.trackers.console import scores

    if result := evaluate_run(**given):
        print(to_json(result) if as_json else scores(result))
    return 0


def predict(parser: Parser, words: Words) -> int:
    """Write the likeliest classes of each image in --data, in order."""
    _add_trained_run(parser, required=False)
    parser.add_argument("--out", metavar="FILE", default=None, help="a .csv or .jsonl file (stdout)")
    parser.add_argument("--format", choices=("csv", "jsonl"), default=None, help="(by --out's name, otherwise csv)")
    parser.add_argument("--split", choices=("train", "val", "test"), default=None, help="if the data has splits")
    parser.add_settings(SECTIONS, _INFERENCE - {"loss", "metric", "val_data", "test_data", "val_fraction"})
    given = parser.read(words)
    import_torch_quickly()
    from dtrain.commands.predict import predict

    predict(**given)
    return 0


def export(parser: Parser, words: Words) -> int:
    """Write a run's model with its class names and preprocessing, and check the file's outputs."""
    _add_trained_run(parser, required=True)
    parser.add_argument("--format", choices=("safetensors", "torch", "onnx"), default=None, help="(by --out's name)")
    parser.add_argument("--out", metavar="FILE", default=None, help="(RUN/export/model.safetensors, .pt2 or .onnx)")
    parser.add_settings(SECTIONS, {"model", "eval_flip"})
    given = parser.read(words)
    import_torch_quickly()
    from dtrain.commands.export import export

    export(**given)
    return 0


def pack(parser: Parser, words: Words) -> int:
    """Turn any source, with its splits, into shuffled WebDataset shards and an index."""
    parser.add_positional("SOURCE", "anything that --data takes")
    parser.add_positional("OUT_DIR", "valid as --data afterwards")
    parser.add_settings([PackConfig], short_help=False)
    parser.add_settings(
        [DataConfig], {name for name in _READING - {"data"} if "cache" not in name} | {"cache_dir", "cache_size"}
    )
    given = parser.read(words)
    packing, out = _take(given, PackConfig), given.pop("out_dir")
    config = Config(data=given.pop("source"), **given)
    import_torch_quickly()
    from dtrain.commands.pack import pack

    pack(config, packing, out)
    return 0


def submit(parser: Parser, words: Words) -> int:
    """Queue a run on SLURM. It saves and requeues itself on preemption and at the time limit."""
    parser.add_argument("--site", metavar="FILE.toml", help="SLURM settings ($DTRAIN_SITE); flags override them")
    parser.add_settings([SlurmConfig], short_help=False)
    given = _train_flags(parser, words)
    slurm = _take(given, SlurmConfig, read_site(given.pop("site", os.environ.get("DTRAIN_SITE"))))
    import_torch_quickly()
    from dtrain.cluster.submit import submit

    return submit(slurm, given)


def status(parser: Parser, words: Words) -> int:
    """Show the state of the runs in a folder."""
    parser.add_positional("DIR", "a run, or a folder of runs (runs)", required=False)
    parser.add_argument("--json", action="store_true", default=False, help="print a JSON list instead")
    given = parser.read(words)
    from dtrain.cluster.status import show_status

    show_status(given["dir"] or "runs", given["json"])
    return 0


def replay(parser: Parser, words: Words) -> int:
    """List and draw the batch that a run trained on at one step."""
    parser.add_positional("RUN", "a run's folder")
    parser.add_argument("--step", type=int, required=True, metavar="K", help="as on the curves: the first is 1")
    parser.add_argument("--out", metavar="DIR", default=None, help="(RUN/replay/K)")
    parser.add_settings(
        SECTIONS, {"data", "data_root", "classes", "cache_dir", "cache_size", "workers", "transform"}, False
    )
    given = parser.read(words)
    import_torch_quickly()
    from dtrain.commands.replay import replay

    replay(**given)
    return 0


def doctor(parser: Parser, words: Words) -> int:
    """With a run's flags: check its data, time each stage, and name the bottleneck."""
    parser.add_argument("--only", choices=("data", "speed"), default=None, help="one of the two examinations")
    given = _train_flags(parser, words)
    only = given.pop("only")
    config = Config(**given)
    import_torch_quickly()
    from dtrain.commands.doctor import examine

    return examine(config, only)


def _take(given: dict[str, Any], kind: Any, base: dict[str, Any] | None = None) -> Any:
    """Move the settings of the dataclass `kind` out of `given`."""
    own = {field.name: given.pop(field.name) for field in dataclasses.fields(kind) if field.name in given}
    merged = dict(base or {})
    for name, value in checked(own, kind).items():
        merged[name] = merged.get(name, ()) + value if isinstance(value, tuple) else value
    return kind(**merged)


COMMANDS: dict[str, Callable[[Parser, Words], int]] = {
    "train": train, "eval": evaluate, "predict": predict, "export": export, "pack": pack,
    "submit": submit, "status": status, "replay": replay, "doctor": doctor,
}  # fmt: skip
