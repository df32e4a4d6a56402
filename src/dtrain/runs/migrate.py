"""Turning what an older release stored into today's form, as it is opened. No other module knows of those releases.

    release   checkpoint   Loader state
    0.1.0     format 1     format 1
    0.2.0     format 2     format 2

Their checkpoints hold an *identity*: a flat dict of the settings that differed from the defaults, each split's
fingerprint, and digests of the user's files and of the parents' weights. They have neither the images' digests nor the
code's behaviour, and get those when the run first continues.

`dtrain status` uses this module, so torch is imported only inside functions.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dtrain.config import Config
from dtrain.config.labels import AS_PACKED
from dtrain.config.recipes import names_file, stored_values
from dtrain.config.values import checked
from dtrain.runtime import user_code
from dtrain.runtime.files import json_in

# The settings that 0.1.0 did not have, with the values by which it worked. Those that are off when None are left out.
_ADDED_IN_FORMAT_2 = {
    "label_field": [],
    "vflip": False,
    "rot90": False,
    "zero_head": False,
    "eval_flip": False,
    "distill_weight": 0.5,
    "temperature": 2.0,
}
_REMOVED_SETTINGS = ("data_format", "classes_text", "superseded_by")
# The settings whose values the releases chose, unless the user did. 0.1.0 did not record which it was.
_LEFT_OPEN = {
    "augment", "best_by", "channels", "crop_mode", "crop_pct", "eval_image_size", "flip", "image_size",
    "interpolation", "loss", "lr", "mean", "model", "model_args", "num_classes", "shuffle", "std", "task",
}  # fmt: skip
_PARENT_KEYS = {"pretrained": "weights", "resume_from": "branched from", "teacher": "teacher"}
_NO_LONGER_STORED = ("identity", "left_out", "initial_weights", "trained_on", "image_digests")


def checkpoint(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1 or 2 in today's form."""
    identity = state["identity"]
    config = stored_values(checked(_ADDED_IN_FORMAT_2 | state["config"], Config))
    classes = state["classes"]
    has_made_up_names = list(classes) == [str(number) for number in range(len(classes))]
    of_format_1 = {
        "class_list": [] if has_made_up_names else classes,
        "classes_text": None,
        "outputs": len(classes) or 1,
        "hub_config": None,
    }
    kept = {key: value for key, value in (of_format_1 | state).items() if key not in _NO_LONGER_STORED}
    fingerprints = {name: identity[name] for name in ("train", "val", "test") if name in identity}
    may_be_misread = "format" not in identity and not os.path.isdir(config["data"])  # 0.1.0 misread some manifests
    migrated: dict[str, Any] = kept | {
        "config": config | {"has_deep_images": True},  # it may have, and must then go on reading them as it did
        "id": _run_id(identity),
        "given": _given(config, identity),
        "given_is_known": False,
        "recipe": None,
        "code": _texts_of_files(config, identity),
        "parents": _parents(config, identity, state.get("parents", {})),
        "split": {"fingerprints": fingerprints, "may_be_misread": may_be_misread},
        "starting_weights": {},
        "structure": identity.get("structure"),
        "behaviour": {},
        "trial_losses": [],
        "picks_best": "val" in fingerprints,  # even if that was the test set
        "trains_own_modules": False,
        "own_modules": {},
        "platform": {},
        "numerics": {"dtrain": "0.1.0"} | state["numerics"],
    }
    if "progress" in state:  # unreadable images without a place are counted again as they are met
        migrated["progress"] = {"placed_bad_samples": []} | state["progress"]
    if not config.get("group_field"):  # no column was the group by its title
        derived = sorted({*config.get("derived", ()), "group_field"})
        migrated["config"] |= {"group_field": AS_PACKED, "derived": derived}
    return migrated


def _run_id(identity: Mapping[str, Any]) -> str:
    """The one by which a run's children know it, and its curves in Weights & Biases or MLflow."""
    from dtrain.runtime.seeding import digest

    without_length = {key: value for key, value in identity.items() if key not in ("epochs", "steps")}
    return digest(json.dumps(without_length, sort_keys=True))


def _given(config: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting that the user may have given: a recipe's too, and in format 1 those that dtrain chose."""
    fields = Config.__dataclass_fields__
    may_change = {name for name in config if fields[name].metadata["may_change_on_resume"]} - {"derived"}
    outside_the_identity = {"pretrained", "resume_from", "teacher", "teacher_classes", "max_upscale"}
    names = may_change | identity.keys() | {name for name in outside_the_identity if config.get(name)}
    return {name: value for name, value in config.items() if name in names and name not in config.get("derived", ())}


def _texts_of_files(config: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, str]:
    """A file's text counted as it does today. An object from Python counted in another way, and is left out."""
    names = [name for name, value in config.items() if user_code.split_reference(value)]
    return {name: identity[f"{name} code"] for name in names if identity.get(f"{name} code")}


def _parents(config: Mapping[str, Any], identity: Mapping[str, Any], ids: Mapping[str, str]) -> dict[str, Any]:
    """Format 1 recorded no parent's id, and of `--resume-from` only the path."""
    parents = {}
    for setting, key in _PARENT_KEYS.items():
        if config.get(setting):
            parents[setting] = {"weights": identity.get(key)}
            if "format" in identity:
                parents[setting]["run"] = ids.get(setting)
    return parents


def completed_header(header: dict[str, Any], folder: Path, starts: list[dict[str, Any]]) -> dict[str, Any]:
    """`header`, with what only the run's `folder` and its `starts` can tell of an older run."""
    if header["given_is_known"]:
        return header
    header = header | {"config": _with_label_column(header["config"], folder)}
    flags = _flags_of_train(starts[0].get("command", "")) if starts else {}
    recipe = flags.pop("recipe", None)
    if not (flags or recipe) or (recipe and names_file(recipe)):  # the file may have changed since
        return header
    fields, config = Config.__dataclass_fields__, header["config"]
    given = {name: value for name, value in header["given"].items() if name not in _LEFT_OPEN}
    if recipe:
        given = {name: given[name] for name in given if fields[name].metadata["may_change_on_resume"]}
        given.pop("data")
    given |= {name: config.get(name) for name in flags if name in fields}
    return header | {"given": stored_values(given), "given_is_known": True, "recipe": recipe}


def command_for(header: Mapping[str, Any], command: Config) -> Config:
    """`command`, as it is compared with the run of `header`. No recipe was implied before runs stored their command."""
    return command if header["given_is_known"] else Config(**command.keywords())


def _with_label_column(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """0.2.0 took a manifest's last unused column for the label, and said so only in its log."""
    found = None
    with suppress(OSError), (folder / "log.txt").open(errors="replace") as log:
        found = re.search(r"the label is in column '([^']*)' \(the only column left\)", log.read(100_000))
    if not found or config["label_field"]:
        return config
    return config | {"label_field": [found[1]], "derived": sorted({*config.get("derived", ()), "label_field"})}


def _flags_of_train(command: str) -> dict[str, str]:
    """Each setting that a `dtrain train` names, with the word after its flag. A script's or a sweep's gives none."""
    words = shlex.split(command)
    place = next((place for place, word in enumerate(words) if os.path.basename(word) == "dtrain"), len(words))
    words = [part for word in words[place + 1 :] for part in word.split("=", 1)]
    if not words or not (words[0] == "train" or words[0].startswith("--")):
        return {}
    flags = {}
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word.startswith("--"):
            flags[word.removeprefix("--").replace("-", "_").removeprefix("no_")] = following
    return flags


def was_wrongly_set_aside(path: Path) -> bool:
    """0.1.0 renamed every checkpoint that held a NumPy number to `NAME.damaged`, though it was intact."""
    from dtrain.runs.checkpoint import is_whole

    is_first_of_its_name = path.suffixes == [".damaged"] and not path.with_suffix(".pt").exists()
    return is_first_of_its_name and is_whole(path)


def job_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `Config`, from the settings that any release has pickled for a queued job."""
    return {name: value for name, value in settings.items() if name not in _REMOVED_SETTINGS}


def loader_state(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """An older state says no more of its data than the fingerprint. A `Loader` compares what the state has."""
    if state["format"] == 1:
        kept = ("format", "epoch", "step", "seed", "batch_size", "shuffle", "data")
        return {name: state[name] for name in kept if name in state}
    if state["format"] == 2:
        return {name: value for name, value in state.items() if name != "content"}
    return state


def events_of(folder: Path) -> list[dict[str, Any]]:
    """What the event log of an older run would hold, from the files that stood in its place."""
    summary = json_in(folder / "summary.json")
    history = {}
    if any((folder / name).exists() for name in ("summary.json", "config.toml", "checkpoints")):
        history = json_in(folder / ".history.json")  # by itself, it is only what `rm -r RUN/*` has left behind
    starts: list[dict[str, Any]]
    starts = max(history.get("starts", []), summary.get("starts", []) if "status" in summary else [], key=len)
    events = [{"event": "start", **start} for start in starts]

    # 0.1.0 kept no history. It updated the summary and saved at the end of each epoch.
    has_stepped = starts and summary.get("step", 0) > starts[0].get("step", 0)
    if history.get("has_saved") or (has_stepped and not history):
        events.append({"event": "saved"})

    job = json_in(folder / "job.json")
    if not {"job", "local", "submitted"} <= job.keys():
        return events
    has_run_since = starts and summary.get("updated", 0) > job["submitted"]
    earlier_events = len(starts) - 1 if has_run_since else len(events)
    events.append({"event": "submitted", "job": job["job"], "local": job["local"], "earlier_events": earlier_events})
    error = folder / "job-error.txt"
    if (folder / ".job-done").exists():
        events.append({"event": "job finished"})
    elif error.exists() and (summary.get("status") == "failed" or error.stat().st_mtime > summary.get("updated", 0)):
        events.append({"event": "job failed", "error": error.read_text(), "restart": 0})
    return events
