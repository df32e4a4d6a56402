"""Each command's flags, and the one call that does its work.

A command is a function of a parser and the words after the command's name, and it returns the exit status. Its
docstring is its description in `--help`. Whatever needs torch is imported only after the flags have been read, so
that `--help` and a mistyped flag are answered at once.
"""

import dataclasses
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from dtrain.cli.flags import Parser, as_words
from dtrain.cli.process import prepare_process, prepare_training
from dtrain.config import SECTIONS, Config, DataConfig
from dtrain.config.comparing import CompareConfig
from dtrain.config.packing import PackConfig
from dtrain.config.recipes import recipe_names
from dtrain.config.slurm import LocalSweepConfig, SlurmConfig, SuperviseConfig, read_site
from dtrain.config.values import checked
from dtrain.runtime.signals import catch_signals

Words = Sequence[str]

# The settings that each command takes, where that is not all of them.
_DATA_SETTINGS = {field.name for field in dataclasses.fields(DataConfig)}
_INFERENCE_SETTINGS = _DATA_SETTINGS | {
    "batch_size", "eval_batch_size", "workers", "worker_type", "image_size", "eval_image_size", "crop_pct",
    "crop_mode", "interpolation", "mean", "std", "normalize", "eval_transform", "model", "model_args",
    "pretrained", "eval_flip", "loss", "topk", "metric", "device", "precision", "threads", "deterministic",
    "hang_timeout",
}  # fmt: skip
_FOLD_SETTINGS = {"folds", "fold", "fold_field", "group_field", "split_seed"}
_PREDICT_SETTINGS = _INFERENCE_SETTINGS - _FOLD_SETTINGS - {"loss", "metric", "val_data", "test_data", "val_fraction"}
# Packing keeps no decoded images, but it may download shards into the cache.
_PACK_SETTINGS = {name for name in _DATA_SETTINGS - {"data"} if "cache" not in name} | {"cache_dir", "cache_size"}
_REPLAY_SETTINGS = {"data", "data_root", "classes", "cache_dir", "cache_size", "workers", "transform"}
_AVERAGE_SETTINGS = _REPLAY_SETTINGS | {"model", "device", "threads"}


def _read_train_flags(parser: Parser, words: Words) -> dict[str, Any]:
    """Add every flag of a training run to `parser`, and return the settings that `words` give."""
    parser.add_argument("--recipe", metavar="NAME|FILE.toml", help=f"flags override it: {', '.join(recipe_names())}")
    parser.add_settings(SECTIONS)
    return parser.read(words)


def _add_trained_run_flags(parser: Parser, required: bool) -> None:
    parser.add_positional("RUN", "a run's folder (its best weights) or a checkpoint", required)
    _add_ema_flag(parser)


def _add_ema_flag(parser: Parser) -> None:
    parser.add_argument(
        "--no-ema",
        dest="ema",
        action="store_false",
        default=True,
        help="use the trained weights, not their moving average",
    )


def train(parser: Parser, words: Words) -> int:
    """Train a model, or continue the run that this command started before."""
    parser.add_argument(
        "--dry-run", action="store_true", default=False, help="check the run and say what it needs, but do no work"
    )
    given = _read_train_flags(parser, words)
    is_dry_run = given.pop("dry_run")
    config = Config(**given)
    if is_dry_run:
        prepare_process()
        from dtrain.commands.dry_run import dry_run

        dry_run(config)
        return 0
    with catch_signals():  # already during torch's slow import, when a job may be preempted too
        prepare_training(config)
        if config.requeue:
            from dtrain.cluster.requeue import train_and_requeue

            train_and_requeue(config)
        else:
            from dtrain.commands.train import train

            train(config)
    return 0


def evaluate(parser: Parser, words: Words) -> int:
    """Score a run, or a pretrained model, on every sample of a split."""
    _add_trained_run_flags(parser, required=False)
    parser.add_argument(
        "--split", choices=("train", "val", "test"), default=None, help="the split to score (val, otherwise test)"
    )
    parser.add_argument("--json", action="store_true", default=False, help="print one JSON object on stdout")
    parser.add_argument(
        "--out", metavar="DIR", default=None, help="for predictions and per-class results (RUN/eval/SPLIT)"
    )
    parser.add_settings(SECTIONS, _INFERENCE_SETTINGS)
    given = parser.read(words)
    as_json = given.pop("json")
    prepare_process(given.get("device", "auto"))
    from dtrain.commands.evaluate import evaluate_run
    from dtrain.distributed.world import place_from
    from dtrain.runs.parts import Objects
    from dtrain.runtime.tables import to_json

    options = {name: given.pop(name) for name in ("run", "ema", "split", "out")}
    result = evaluate_run(**options, flags=given, objects=Objects())
    if place_from(os.environ).rank == 0:
        print(to_json(result.scores) if as_json else result.text)
    return 0


def predict(parser: Parser, words: Words) -> int:
    """Write the likeliest classes of each image in --data, in order."""
    _add_trained_run_flags(parser, required=False)
    parser.add_argument(
        "--out", metavar="FILE", default=None, help="a .csv or .jsonl file; for embeddings also .npz (stdout)"
    )
    parser.add_argument(
        "--embeddings", action="store_true", default=False, help="write the features that the model's head takes in"
    )
    parser.add_argument(
        "--format", choices=("csv", "jsonl"), default=None, help="the kind of file (by --out's name, otherwise csv)"
    )
    parser.add_argument(
        "--split", choices=("train", "val", "test"), default=None, help="one split of the data, or the run's own"
    )
    parser.add_settings(SECTIONS, _PREDICT_SETTINGS)
    given = parser.read(words)
    prepare_process(given.get("device", "auto"))
    from dtrain.commands.predict import predict_run
    from dtrain.runs.parts import Objects

    options = {name: given.pop(name) for name in ("run", "ema", "split", "embeddings", "out", "format")}
    found = predict_run(**options, flags=given, objects=Objects())
    if found and not options["out"]:  # only rank 0 has any
        found.write(sys.stdout.buffer, options["format"] or "csv")
        sys.stdout.buffer.flush()
    return 0


def export(parser: Parser, words: Words) -> int:
    """Write a run's model with its class names and preprocessing, and check the file's outputs."""
    _add_trained_run_flags(parser, required=True)
    parser.add_argument(
        "--format",
        choices=("safetensors", "torch", "onnx", "hub"),
        default=None,
        help="the kind of file (by --out's name); hub is a folder that timm or transformers loads",
    )
    parser.add_argument("--out", metavar="PATH", default=None, help="the file or folder to write (in RUN/export/)")
    parser.add_settings(SECTIONS, {"model", "eval_flip"})
    given = parser.read(words)
    prepare_process()
    from dtrain.commands.export import export

    export(**given)
    return 0


def average(parser: Parser, words: Words) -> int:
    """Write the mean of several checkpoints' weights as a new run."""
    parser.add_positionals("checkpoints", "CHECKPOINT", "a checkpoint, or a run's folder (its best weights)")
    parser.add_argument("--out", metavar="RUN", required=True, help="the new run's folder")
    _add_ema_flag(parser)
    parser.add_settings(SECTIONS, _AVERAGE_SETTINGS, short_help=False)
    given = parser.read(words)
    prepare_process(given.get("device", "auto"))
    from dtrain.commands.average import average

    average(**given)
    return 0


def pack(parser: Parser, words: Words) -> int:
    """Turn any source, with its splits, into shuffled WebDataset shards and an index."""
    parser.add_positional("SOURCE", "anything that --data takes")
    parser.add_positional("OUT_DIR", "valid as --data afterwards")
    parser.add_settings([PackConfig], short_help=False)
    parser.add_settings([DataConfig], _PACK_SETTINGS)
    given = parser.read(words)
    packing = PackConfig(**_pop_settings(given, PackConfig))
    out = given.pop("out_dir")
    config = Config(data=given.pop("source"), **given)
    prepare_process()
    from dtrain.commands.pack import pack

    pack(config, packing, out)
    return 0


def submit(parser: Parser, words: Words) -> int:
    """Queue a run on SLURM. It saves and requeues itself on preemption and at the time limit."""
    parser.add_argument("--site", metavar="FILE.toml", help="SLURM settings ($DTRAIN_SITE); flags override them")
    parser.add_settings([SlurmConfig], short_help=False)
    given = _read_train_flags(parser, words)
    site = read_site(given.pop("site", os.environ.get("DTRAIN_SITE")))
    slurm = _slurm_config(site, flags=_pop_settings(given, SlurmConfig))
    prepare_process()
    from dtrain.cluster.submit import submit

    return submit(slurm, given)


def sweep(parser: Parser, words: Words) -> int:
    """Train a run for every combination of values on this machine, or continue that sweep."""
    parser.add_positionals("sweep", "KEY=A,B", "a setting and its values, as in lr=0.05,0.1 fold=0,1,2")
    parser.add_settings([LocalSweepConfig], short_help=False)
    given = _read_train_flags(parser, words)
    sharing = LocalSweepConfig(**_pop_settings(given, LocalSweepConfig))
    from dtrain.cluster.sweep import combinations

    swept = combinations(given.pop("sweep"))
    configs = {name: Config(**given | settings) for name, settings in swept.items()}
    prepare_process(next(iter(configs.values())).device)
    from dtrain.cluster.local_sweep import run_sweep

    return run_sweep(configs, {name: as_words(given | settings) for name, settings in swept.items()}, sharing)


def supervise(parser: Parser, words: Words) -> int:
    """In a batch script: run srun, and requeue the job after preemption, its time limit or a fault."""
    parser.usage = "dtrain supervise [flags] -- srun ..."
    parser.add_settings([SuperviseConfig], short_help=False)
    dashes = words.index("--") if "--" in words else len(words)
    settings = SuperviseConfig(**_pop_settings(parser.read(words[:dashes]), SuperviseConfig))
    from dtrain.cluster.supervise import supervise

    return supervise(words[dashes + 1 :], settings)


def status(parser: Parser, words: Words) -> int:
    """Show the state of the runs in a folder."""
    parser.add_positional("DIR", "a run, or a folder of runs (runs)", required=False)
    parser.add_argument("--json", action="store_true", default=False, help="print a JSON list instead")
    given = parser.read(words)
    from dtrain.cluster.status import show_status

    show_status(given["dir"] or "runs", given["json"])
    return 0


def compare(parser: Parser, words: Words) -> int:
    """List runs by the settings that differ, best first, with mean and std over seeds and folds."""
    parser.add_positionals("dirs", "DIR", "a run, or a folder of runs (runs)", required=False)
    parser.add_settings([CompareConfig], short_help=False)
    parser.add_settings(SECTIONS, {"device", "workers", "threads", "cache_dir", "cache_size"}, short_help=False)
    given = parser.read(words)
    dirs, metrics = given.pop("dirs"), given.get("metric", [])
    if not dirs:  # in `--metric f1 runs/a`, argparse gives both words to the flag
        while len(metrics) > 1 and (os.sep in metrics[-1] or os.path.isdir(metrics[-1])):
            dirs.insert(0, metrics.pop())
    settings = CompareConfig(**_pop_settings(given, CompareConfig))
    from dtrain.commands.compare import compare

    compare(dirs or ["runs"], settings, eval_flags=checked(given, Config))
    return 0


def replay(parser: Parser, words: Words) -> int:
    """List and draw the batch that a run trained on at one step."""
    parser.add_positional("RUN", "a run's folder")
    parser.add_argument("--step", type=int, required=True, metavar="K", help="as on the curves: the first is 1")
    parser.add_argument("--out", metavar="DIR", default=None, help="the folder to write (RUN/replay/K)")
    parser.add_settings(SECTIONS, _REPLAY_SETTINGS, short_help=False)
    given = parser.read(words)
    prepare_process()
    from dtrain.commands.replay import replay

    replay(**given)
    return 0


def doctor(parser: Parser, words: Words) -> int:
    """With a run's flags: check its data, time each stage, and name the bottleneck."""
    parser.add_argument(
        "--only",
        choices=("data", "speed", "cluster"),
        default=None,
        help="one examination (data and speed); cluster checks the devices and the network",
    )
    given = _read_train_flags(parser, words)
    only = given.pop("only")
    config = Config(**given)
    prepare_process(config.device)
    from dtrain.commands.doctor import examine

    return examine(config, only)


def job_task(words: Words) -> int:
    """One task of a submitted job. It is not among `COMMANDS`, because only `cluster/job.py` gives this command."""
    from dtrain.cluster.job import carry_out

    return carry_out(int(words[0]), prepare_process)


def _pop_settings(given: dict[str, Any], section: Any) -> dict[str, Any]:
    """Remove the settings of the dataclass `section` from `given`, and return them converted and checked."""
    own = {field.name: given.pop(field.name) for field in dataclasses.fields(section) if field.name in given}
    return checked(own, section)


def _slurm_config(site: dict[str, Any], flags: dict[str, Any]) -> SlurmConfig:
    """A flag replaces the site file's value. A flag that takes a list, such as `--setup`, adds to it."""
    settings = dict(site)
    for name, value in flags.items():
        if isinstance(value, tuple):
            settings[name] = settings.get(name, ()) + value
        else:
            settings[name] = value
    return SlurmConfig(**settings)


COMMANDS: dict[str, Callable[[Parser, Words], int]] = {
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "average": average,
    "pack": pack,
    "sweep": sweep,
    "submit": submit,
    "supervise": supervise,
    "status": status,
    "compare": compare,
    "replay": replay,
    "doctor": doctor,
}
