"""Deciding which run a command means: one that is stored already, or a new one."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtrain.config import Config
from dtrain.config.python_objects import is_placeholder
from dtrain.config.recipes import stored
from dtrain.config.values import flag
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.models.weights import Weights
from dtrain.runs import identity, parents, trained, trained_on
from dtrain.runs.comparison import Run
from dtrain.runs.dataset import open_for_training
from dtrain.runs.earlier import DEFAULT_ROOT, EarlierRun, find_earlier_runs
from dtrain.runs.image_digests import sample_digests
from dtrain.runs.parts import Objects
from dtrain.runs.plan import Plan, make_plan
from dtrain.runs.resolve import with_absolute_paths
from dtrain.runtime.logs import log, quiet
from dtrain.runtime.object_state import parameters_digest
from dtrain.runtime.seeding import digest


def look_up(
    given: Config,
    objects: Objects,
    world: World,
    *,
    start: dict[str, Any] | None = None,
    places: Sequence[Path] | None = None,
) -> Run:
    """Every rank must call this. It plans the run, and finds its folder. Nothing is written.

    Args:
        given: The user's settings.
        objects: What was passed in from Python.
        world: The ranks.
        start: This start's description, if it is one. A launcher's restart must not repeat `--fresh`.
        places: Without `--out`, the folders in which the run may be stored. The default is those in `runs/`.
    """
    given = with_absolute_paths(given)
    missing_parents = parents.find_missing(given, world)
    earlier_runs = find_earlier_runs(given, world, places, start)
    continuable = [run for run in earlier_runs if run.is_restarting or not given.fresh]
    if not given.out and any(run.format == 1 for run in continuable):
        continuable = world.broadcast(_with_this_data(continuable, given, objects) if world.rank == 0 else [])

    # A stored run must be planned by the rules of its own format, before it can be compared.
    planned: dict[int, Run] = {}
    for data_format in sorted({run.format for run in continuable}, reverse=True):
        candidates = [run for run in continuable if run.format == data_format]
        run = _plan(replace(given, data_format=data_format), objects, world, missing_parents, candidates)
        match = candidates[0] if given.out else _best_match(run, candidates)
        if match:
            return replace(run, folder=match.folder)
        planned[data_format] = run
    if 1 in planned:
        log.info("No run of dtrain 0.1.0 is the same as this one after all. It is a new run, read by today's rules.")

    new_run = planned.get(identity.FORMAT)
    if new_run is None or "pretrained" in missing_parents:  # a stand-in for lost weights cannot start a run
        new_run = _plan(given, objects, world, missing_parents, candidates=[])
    _check_can_start(new_run, world)
    return replace(new_run, folder=_folder_of_new_run(new_run, earlier_runs, world))


def _folder_of_new_run(run: Run, earlier_runs: list[EarlierRun], world: World) -> Path:
    """Every rank must call this. With `--fresh`, it is the folder of the run that this one replaces."""
    replaced = _best_match(run, earlier_runs)
    if replaced:
        return replaced.folder
    is_taken = any(one.folder == run.folder and run.replaced_splits(one.header) for one in earlier_runs)
    if is_taken and not run.plan.config.out:  # by a run with the same identity, but other images under the same names
        return world.broadcast(_default_folder(run.plan, run.identity.values | {"images": run.image_digests}))
    return run.folder


def _with_this_data(runs: list[EarlierRun], given: Config, objects: Objects) -> list[EarlierRun]:
    """The runs whose training set is what their own rules read from `--data`. It uses no collective."""
    fingerprints = {}
    for data_format in {run.format for run in runs}:
        try:
            with quiet():
                config = replace(given, data_format=data_format)
                dataset = open_for_training(config, World(), objects.by_setting.get("data"))
        except UserError:  # then it is not that run's data
            continue
        fingerprints[data_format] = dataset.splits["train"].fingerprint
    return [run for run in runs if run.header["identity"]["train"] == fingerprints.get(run.format)]


def _plan(
    given: Config, objects: Objects, world: World, missing_parents: frozenset[str], candidates: list[EarlierRun]
) -> Run:
    weights = None
    if "pretrained" in missing_parents:
        for candidate in candidates:
            if parents.names_same_path(given, "pretrained", candidate.header["config"]):
                weights = _stand_in_for_lost_weights(candidate)
                given = replace(given, pretrained=candidate.header["config"]["pretrained"])
    plan = make_plan(given, objects, world, weights)
    found = parents.read_parents(plan, missing_parents, world)
    branch = found.get("resume_from")
    own_identity = identity.identity_of(plan, digest(branch.run_id, branch.step) if branch else None, world)
    folder = Path(given.out).expanduser() if given.out else _default_folder(plan, own_identity.values)
    digests = sample_digests(plan.dataset, plan.config) if world.rank == 0 else {}
    has_own_model = "model" in objects.by_setting and not plan.weights and not given.resume_from
    initial_weights = parameters_digest(plan.model) if has_own_model and world.rank == 0 else None
    return Run(
        plan=plan,
        identity=own_identity,
        parents=found,
        missing_parents=missing_parents,
        folder=world.broadcast(folder),
        image_digests=world.broadcast(digests),
        initial_weights=world.broadcast(initial_weights),
    )


def _stand_in_for_lost_weights(run: EarlierRun) -> Weights:
    """A run that has begun needs only its parent's architecture and preprocessing, and has those itself."""
    own = trained.run_weights(run.folder)
    chosen_by_dtrain = run.header["config"].get("derived", own.preprocessing)
    preprocessing = {name: value for name, value in own.preprocessing.items() if name in chosen_by_dtrain}
    return replace(own, preprocessing=preprocessing, digest=run.header["identity"]["weights"])


def _best_match(run: Run, candidates: list[EarlierRun]) -> EarlierRun | None:
    """One whose parents are unchanged, if there is such a one."""
    matches = [one for one in candidates if not run.differences(one.header, one.summary)]
    return min(matches, key=lambda one: len(run.outdated_parents(one.header, one.summary)), default=None)


def _check_can_start(run: Run, world: World) -> None:
    config = run.plan.config
    if config.resume_from:
        trained.checkpoint_in(config.resume_from, "last.pt")
    if world.rank == 0:
        trained_on.warn_of_overlap(run.plan.dataset)
        for setting, parent in run.parents.items():
            origin = f"{flag(setting)} {getattr(config, setting)}"
            trained_on.check_held_out(run.plan.dataset, config, parent.records, origin)
    world.all_reduce_max(0)  # no rank goes on to make the folder before rank 0 has agreed


def _default_folder(plan: Plan, values: dict[str, Any]) -> Path:
    """`runs/MODEL-DATA-HASH`. Only the hash counts, so the folder is found again after the data has moved."""
    code = digest(json.dumps(values, sort_keys=True))[:10]
    existing = sorted(DEFAULT_ROOT.glob(f"*-{code}"))
    if existing:
        return existing[0]
    settings = stored(plan.config)  # without credentials
    return DEFAULT_ROOT / f"{_short_name(settings['model'])}-{_short_name(settings['data'])}-{code}"


def _short_name(setting: str) -> str:
    """The last word of a path, a URL or `file.py:function`; or the first word of `cifar10:DIR` or of a command."""
    if setting.startswith("/") or "://" in setting or is_placeholder(setting):
        location = re.split(r"::|\?", setting)[0]
    else:
        location = setting.partition(":")[0]
    last_word = re.split(r"[/:]", location.rstrip("/"))[-1]
    return re.sub(r"[^\w.]+", "-", last_word).strip("-.")[:30]
