"""Deciding which run a command means: one that is stored already, or a new one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dtrain.config import Config
from dtrain.config.python_objects import is_placeholder
from dtrain.config.recipes import stored
from dtrain.config.values import flag
from dtrain.data.sources.class_list import class_list_text
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.models.weights import Weights
from dtrain.runs import identity, parents, provenance, trained, trained_on
from dtrain.runs.checkpoint import State
from dtrain.runs.dataset import open_for_training
from dtrain.runs.earlier import DEFAULT_ROOT, EarlierRun, find_earlier_runs
from dtrain.runs.identity import PARENT_KEYS, Identity
from dtrain.runs.image_digests import ImageDigests, replaced_splits, sample_digests
from dtrain.runs.parents import Parent
from dtrain.runs.parts import Objects
from dtrain.runs.plan import Plan, make_plan
from dtrain.runs.resolve import with_absolute_paths
from dtrain.runtime.logs import log, quiet
from dtrain.runtime.seeding import digest


@dataclass(frozen=True)
class Run:
    """A plan, with what is needed to tell whether a stored run is the same one."""

    plan: Plan
    identity: Identity
    parents: dict[str, Parent]  # by the setting that names each
    folder: Path
    image_digests: ImageDigests

    def outdated_parents(self, state: State, summary: dict[str, Any]) -> list[str]:
        """The settings whose checkpoint has gone, or has moved on, since the stored run `state` started from it.

        That is no reason to abandon a run. But a finished run is not the answer to a command that would now start
        from better weights.
        """
        config = self.plan.config
        has_same_length = all(state["config"].get(name) == getattr(config, name) for name in identity.LENGTH)
        is_finished = summary.get("status") == "finished" and has_same_length
        outdated = []
        for setting, key in PARENT_KEYS.items():
            if not parents.names_same_path(config, setting, state["config"]):
                continue
            parent = self.parents.get(setting)
            is_same_run = parent and state.get("parents", {}).get(setting, parent.run_id) == parent.run_id
            has_moved_on = is_same_run and state["identity"].get(key) != self.identity.values.get(key)
            if parents.is_gone(config, setting) or (has_moved_on and not is_finished):
                outdated.append(setting)
        return outdated

    def differences(self, state: State, summary: dict[str, Any]) -> list[str]:
        ignored = [PARENT_KEYS[setting] for setting in self.outdated_parents(state, summary)]
        found = identity.differences(state, self.plan, self.identity, ignored)
        return found or [f"the images of the {name} set, under the same names" for name in self.replaced_splits(state)]

    def replaced_splits(self, state: State) -> list[str]:
        """The splits whose images are not those that the stored run `state` had."""
        return replaced_splits(state.get("image_digests", {}), self.image_digests)

    def check_continues(self, state: State, summary: dict[str, Any]) -> None:
        """Refuse if the stored run `state`, which is in this run's folder, is another run."""
        found = self.differences(state, summary)
        if found:
            listed = "".join(f"  {difference}\n" for difference in found[:20])
            raise UserError(
                f"{self.folder} holds a different run. What differs:\n{listed}"
                "Undo that to continue it; or choose another --out; or add --fresh to move it aside; or branch "
                f"from it with --resume-from {self.folder / 'checkpoints' / 'last.pt'} and another --out."
            )

    def new_header(self, world: World) -> State:
        """Every rank must call this. It returns what the checkpoints of a new run say about who it is."""
        record = trained_on.record_of(self.plan.dataset, self.plan.config) if world.rank == 0 else None
        inherited = [record for parent in self.parents.values() for record in parent.records]
        return {
            "identity": self.identity.values,
            "left_out": self.identity.left_out,
            "parents": {setting: parent.run_id for setting, parent in self.parents.items()},
            "trained_on": [world.broadcast(record), *inherited],
            "image_digests": self.image_digests,
            "classes_text": class_list_text(self.plan.config),
        }

    def continued_header(self, state: State) -> State:
        """The same for a run that goes on from `state`. It remembers the parents as they were when it began."""
        values = {key: value for key, value in self.identity.values.items() if key not in PARENT_KEYS.values()}
        values |= {key: value for key, value in state["identity"].items() if key in PARENT_KEYS.values()}
        return {
            "identity": values,
            "left_out": sorted({*self.identity.left_out, *state.get("left_out", ())}),
            "parents": state.get("parents", {}),
            "trained_on": trained_on.records_in(state),
            "image_digests": self.image_digests,
            "classes_text": class_list_text(self.plan.config),
        }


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
    earlier_runs = find_earlier_runs(given, world, places)
    continuable = [run for run in earlier_runs if not _is_to_be_replaced(run, given, start)]
    if not given.out and any(run.format == 1 for run in continuable):
        continuable = world.broadcast(_with_this_data(continuable, given, objects) if world.rank == 0 else [])

    # A stored run must be planned by the rules of its own format, before it can be compared.
    planned: dict[int, Run] = {}
    for data_format in sorted({run.format for run in continuable}, reverse=True):
        candidates = [run for run in continuable if run.format == data_format]
        planned[data_format] = _plan(replace(given, data_format=data_format), objects, world, candidates)
        match = candidates[0] if given.out else _best_match(planned[data_format], candidates)
        if match:
            return replace(planned[data_format], folder=match.folder)
    if 1 in planned:
        log.info("No run of dtrain 0.1.0 is the same as this one after all. It is a new run, read by today's rules.")

    run = planned.get(identity.FORMAT)
    if run is None or parents.is_gone(given, "pretrained"):  # a stand-in for lost weights cannot start a run
        run = _plan(given, objects, world, [])
    _check_can_start(run, world)
    replaced = _best_match(run, earlier_runs)
    if replaced:
        return replace(run, folder=replaced.folder)
    if not given.out and any(one.folder == run.folder and run.replaced_splits(one.header) for one in earlier_runs):
        values = run.identity.values | {"images": run.image_digests}  # the identity alone names that other run's folder
        return replace(run, folder=world.broadcast(_default_folder(run.plan, values)))
    return run


def _is_to_be_replaced(run: EarlierRun, config: Config, start: dict[str, Any] | None) -> bool:
    is_restart = start is not None and provenance.is_automatic_restart(start, run.summary.get("starts", []))
    return config.fresh and not is_restart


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


def _plan(given: Config, objects: Objects, world: World, candidates: list[EarlierRun]) -> Run:
    weights = None
    if parents.is_gone(given, "pretrained"):
        for candidate in candidates:
            if parents.names_same_path(given, "pretrained", candidate.header["config"]):
                weights = _stand_in_for_lost_weights(candidate)
                given = replace(given, pretrained=candidate.header["config"]["pretrained"])
    plan = make_plan(given, objects, world, weights)
    found = parents.read_parents(plan.config, world)
    branch = found.get("resume_from")
    own_identity = identity.identity_of(plan, digest(branch.run_id, branch.step) if branch else None, world)
    folder = Path(given.out).expanduser() if given.out else _default_folder(plan, own_identity.values)
    digests = sample_digests(plan.dataset, plan.config) if world.rank == 0 else {}
    return Run(plan, own_identity, found, folder=world.broadcast(folder), image_digests=world.broadcast(digests))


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
        trained_on.warn_of_overlap(run.plan.dataset, config)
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


def say_what_is_not_compared(run: Run) -> None:
    """Tell the user which changes would go unnoticed, and so would continue this run instead of starting another."""
    if run.identity.left_out:
        log.warning(
            f"These cannot be compared, or differ between ranks, so the run's identity leaves them out: "
            f"{abbreviate(run.identity.left_out, 10)}. If you change one, give --fresh or another --out."
        )
    if "format" in run.identity.values:
        return
    unseen = [f"the values that {name} holds" for name in run.plan.objects.by_setting if name != "data"]
    unseen += [f"the content of {name}" for name, source in run.plan.dataset.splits.items() if source.content_digest()]
    if run.plan.config.resume_from:
        unseen.append("the content of --resume-from")
    log.info("This run was started by dtrain 0.1.0, and keeps that release's split and labels.")
    if unseen:
        log.warning(f"That release did not record {', '.join(unseen)}. If any has changed since, give --fresh.")
