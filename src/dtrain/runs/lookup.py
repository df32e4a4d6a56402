"""Deciding which run a command means: one that is stored already, or a new one.

The stored runs are narrowed down as more becomes known: by the settings, the text of the user's code and the parents;
then by the data; and last, once the caller has built the model, by the starting weights and the code's behaviour.

**The one rule for doubt.** Three things can differ without making another experiment: the starting weights of an
unseeded model; the behaviour, if the hardware or the libraries have changed; and the dates of shards that are too large
to read. If only these differ, the stored run is the one meant when `--out` names it or its job is restarting.
Otherwise a finished run gives way to a new one, and an unfinished one is a refusal.
"""

import dataclasses
import itertools
import json
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from dtrain.config import Config, DataConfig, ResolvedConfig
from dtrain.config.recipes import read_toml, recipe_names, stored_values
from dtrain.config.redaction import redact
from dtrain.config.values import flag, is_placeholder
from dtrain.data.loading.streams import size_at
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runs import checkpoint, code_text, migrate, parents, provenance, run_files, settings, split, trained
from dtrain.runs.dataset import Dataset, open_for_training
from dtrain.runs.folder import StoredRun
from dtrain.runs.parts import Objects
from dtrain.runs.plan import Plan, check_names
from dtrain.runs.resolve import completed, resolve_new_run
from dtrain.runtime.logs import log, quiet
from dtrain.runtime.seeding import digest

CompareBehaviour = Callable[[Plan, StoredRun, World], list[str]]
DEFAULT_ROOT = Path("runs")
_DEFAULT_NAME = re.compile(r".*-[0-9a-f]{10}")  # and so not NAME.old-1, which `--fresh` has moved aside
_PATHS = ("data", "val_data", "test_data", "data_root", "classes", "model")


@dataclass(eq=False)
class _Candidate:
    """A stored run that nothing has told from the command's so far."""

    run: StoredRun
    config: ResolvedConfig  # with which it would continue
    is_finished: bool
    doubts: list[str] = field(default_factory=list)
    outdated_parents: list[str] = field(default_factory=list)


class Lookup:
    """Every rank must build one and call its methods, which give the same answers on all. Nothing is written.

    Args:
        command: The user's settings.
        objects: What was passed in from Python.
        world: The ranks.
        start: This start's description. None for a run that will start later: then no image is read.
        places: Without `--out`, the folders in which the run may be stored. The default is those in `runs/`.

    Attributes:
        command: The user's settings, with absolute paths and any implied recipe.
        texts: The text of the user's code, as the run begins.
    """

    def __init__(
        self,
        command: Config,
        objects: Objects,
        world: World,
        start: dict[str, Any] | None = None,
        places: Sequence[Path] | None = None,
    ) -> None:
        self.command = command = completed(command, objects)
        check_names(command, objects)
        self._objects, self._world, self._start = objects, world, start
        self._datasets: dict[str, Dataset] = {}
        self._replaced: Path | None = None
        self._left_by_this_job: tuple[Path, list[str]] | None = None  # an unfinished run, and what differs
        files = code_text.of_files(command)
        self._check_ranks_agree(settings.command_key(command.given, command.recipe), files)
        self.texts = files | world.broadcast(code_text.of_objects(objects))

        runs = _find_stored_runs(command, world, start, places)
        if command.fresh and command.out:
            runs = [run for run in runs if run.is_restarting]
        self._candidates = []
        for run in runs:
            is_finished = run.has_ended and not settings.has_other_length(run.header, command)
            self._candidates.append(_Candidate(run, settings.continued_config(run.header, command), is_finished))
        self._narrow(self._compare_settings_and_text)
        if self._candidates:
            now = world.broadcast(parents.as_they_are_now(self._candidates[0].config) if world.rank == 0 else {})
            self._narrow(lambda candidate: self._compare_parents(candidate, now))

    def compare_data(self) -> StoredRun | None:
        """Open the data, and return the likeliest of the stored runs that have it."""
        misread: list[_Candidate] = []
        self._narrow(lambda candidate: self._compare_data(candidate, misread))
        self._narrow(self._compare_decided_settings)
        if misread and not self._candidates and not self.command.fresh:
            self._refuse_misread(misread[0])
        self._candidates.sort(key=lambda one: (len(one.doubts), len(one.outdated_parents), not _has_not_moved(one)))
        return self._candidates[0].run if self._candidates else None

    def data_for(self, run: StoredRun | None) -> Dataset:
        """The data as the stored `run` reads it, or as a new run does. Runs that read it alike share one opening."""
        if run is None:
            self.command.check_recipe()
            return self._open(self.command)
        config = settings.continued_config(run.header, self.command)
        from_the_data = [name for name in ("task", "num_classes") if name not in self.command.given]
        dataset = self._open(replace(config, **{name: getattr(self.command, name) for name in from_the_data}))
        if dataset.task.settings()["task"] != config.task and _has_same_path(run, config):
            return self._open(config)
        return dataset

    def find(self, plan: Plan, compare_behaviour: CompareBehaviour | None = None) -> StoredRun | None:
        """The stored run that the command continues, or None. `plan` is that of `compare_data`'s run."""
        self._narrow(lambda candidate: self._compare_length_and_weights(candidate, plan))
        if compare_behaviour:
            self._narrow(lambda one: self._by_platform(one, compare_behaviour(plan, one.run, self._world)))
        without_behaviour = [one for one in self._candidates if not (one.run.header["platform"] or one.doubts)]
        self._narrow(lambda candidate: _doubt_if_tied(candidate, without_behaviour))
        best = min(self._candidates, key=lambda one: (bool(one.doubts), not self._is_named(one)), default=None)
        if best is None and self._left_by_this_job:  # or a job whose code differs at each launch would never finish
            _refuse_other_run(*self._left_by_this_job)
        if best is None:
            return None
        if self.command.fresh and not best.run.is_restarting:
            self._replaced = best.run.folder
            return None
        folder = best.run.folder
        if best.doubts and not self._is_named(best):
            raise UserError(
                f"{folder} holds an unfinished run that differs from this one only in {abbreviate(best.doubts)}. To "
                f"continue it, give --out {shlex.quote(str(folder))}. To start again, give --fresh."
            )
        if best.doubts:
            log.info(f"{folder} is taken for this run, and keeps its own weights. Changed: {abbreviate(best.doubts)}.")
        for setting in best.outdated_parents:
            log.info(f"{flag(setting)} has changed or gone since this run began, and the run goes on without it.")
        return best.run

    def folder_of_new_run(self, plan: Plan) -> Path:
        """`--out`; or the folder of the run that `--fresh` replaces; or else `runs/MODEL-DATA-HASH`.

        Call it after the trial step. The hash takes no reading of images, so that `submit` finds the same one.
        """
        if self.command.out:
            return Path(self.command.out).expanduser()
        if self._replaced:
            return self._replaced
        sources = plan.dataset.given.values()
        known = digest(
            settings.command_key(self.command.given, self.command.recipe),
            [self.command.given.get(name) for name in settings.LENGTH],
            sorted(code_text.recorded(self.texts, plan.config, plan.best_by.own_metrics).items()),
            [parent["weights"] for parent in plan.parents.values()],
            [(source.fingerprint, source.version() if source.runs_user_code else "") for source in sources],
        )
        name = f"{_short_name(plan.config.model)}-{_short_name(redact(plan.config.data))}"
        folders = (DEFAULT_ROOT / f"{name}-{digest(known, number)[:10]}" for number in itertools.count())
        known_free = (folder for folder in folders if checkpoint.peek(folder) is None)
        return self._world.broadcast(next(known_free) if self._world.rank == 0 else DEFAULT_ROOT)

    def _narrow(self, differences: Callable[[_Candidate], list[str]]) -> None:
        """Drop the candidates that have `differences`, and the finished ones in doubt. In `--out`, refuse instead."""
        kept = []
        for candidate in self._candidates:
            found = differences(candidate)
            if found and self.command.out:
                _refuse_other_run(candidate.run.folder, found)
            if found and candidate.run.is_restarting and not candidate.run.has_ended:
                self._left_by_this_job = candidate.run.folder, found
            gives_way = candidate.doubts and candidate.is_finished and not self._is_named(candidate)
            if not found and not gives_way:
                kept.append(candidate)
        self._candidates = kept

    def _is_named(self, candidate: _Candidate) -> bool:
        return bool(self.command.out) or candidate.run.is_restarting

    def _compare_settings_and_text(self, candidate: _Candidate) -> list[str]:
        header, command = candidate.run.header, migrate.command_for(candidate.run.header, self.command)
        if header["given_is_known"] and command.recipe not in (None, header["recipe"], *recipe_names()):
            return [f"--recipe {command.recipe}, which does not exist"]
        names = [name for name in settings.differing(header, command) if not settings.may_yet_agree(name, command)]
        if names:
            return [settings.in_words(name, header, command) for name in names]
        if settings.has_other_length(header, command) and not command.out:
            return ["the length"]
        texts = code_text.of_files(candidate.config) | self.texts
        changed = self._world.broadcast(code_text.changed(header["code"], texts, candidate.config))
        return [code_text.in_words(key) for key in changed]

    def _compare_parents(self, candidate: _Candidate, now: dict[str, parents.Parent | None]) -> list[str]:
        header = candidate.run.header
        other, candidate.outdated_parents = parents.compare(header, candidate.config, now, candidate.is_finished)
        return [parents.MEANINGS[setting] for setting in other]

    def _open(self, config: Config) -> Dataset:
        key = json.dumps([getattr(config, one.name) for one in dataclasses.fields(DataConfig)])
        if key not in self._datasets:
            dataset = open_for_training(config, self._world, self._objects.by_setting.get("data"), may_be_stored=True)
            self._check_ranks_agree([source.fingerprint for source in dataset.given.values()])
            self._datasets[key] = dataset
        return self._datasets[key]

    def _compare_data(self, candidate: _Candidate, misread: list[_Candidate]) -> list[str]:
        run = candidate.run
        found = split.differences(self.data_for(run), run.header["split"], self._world, run.folder, bool(self._start))
        # A run without digests cannot tell data that has changed from data that is now read in another way.
        may_be_misread = not run.header["platform"] and not candidate.is_finished
        if found.samples and may_be_misread and self.command.out:
            self._refuse_misread(candidate)
        if found.samples and may_be_misread and _has_not_moved(candidate):
            misread.append(candidate)
        candidate.doubts += found.versions
        return found.samples + self._by_platform(candidate, found.behaviour)

    def _compare_decided_settings(self, candidate: _Candidate) -> list[str]:
        """Those that the stored run was given, or may have been, and that this command leaves to dtrain."""
        header, command = candidate.run.header, migrate.command_for(candidate.run.header, self.command)
        names = settings.differing(header, command)
        if not names:
            return []
        dataset = self.data_for(candidate.run)
        world = self._world if self._start and header["given_is_known"] else None
        weights = None if "pretrained" in candidate.outdated_parents else trained.find_weights(command)
        with quiet():
            command = command.overridden(has_deep_images=candidate.config.has_deep_images)
            today = resolve_new_run(command, dataset, weights, self._objects, world)
        return [settings.in_words(name, header, today) for name in settings.unequal(names, header, today)]

    def _compare_length_and_weights(self, candidate: _Candidate, plan: Plan) -> list[str]:
        header = candidate.run.header
        teacher = header["parents"].get("teacher")
        if teacher and teacher["weights"] != plan.parents["teacher"]["weights"]:
            return [parents.MEANINGS["teacher"]]
        if not parents.are_alike(header["starting_weights"], plan.starting_weights):
            is_its_own = self._world.rank == 0 and parents.were_left_by(candidate.run.folder, plan.starting_weights)
            if not self._world.any(is_its_own):
                candidate.doubts.append("the model's starting weights")
        return _length_differences(header, plan) if settings.has_other_length(header, self.command) else []

    def _by_platform(self, candidate: _Candidate, of_behaviour: list[str]) -> list[str]:
        """Differences in behaviour, unless the hardware or the libraries have changed. Then they are only doubts."""
        if self._start and provenance.platform_of(self._start) == candidate.run.header["platform"]:
            return of_behaviour
        candidate.doubts += [f"{what}, on other hardware or libraries" for what in of_behaviour]
        return []

    def _check_ranks_agree(self, *values: object) -> None:
        own = digest(*values)
        if self._world.any(self._world.broadcast(own) != own):
            raise UserError("The ranks see different data, code or settings. Make every node's copy the same.")

    def _refuse_misread(self, candidate: _Candidate) -> NoReturn:
        folder = candidate.run.folder
        words = ["dtrain", "--recipe", f"{folder}/config.toml", "--resume-from", f"{folder}/checkpoints/last.pt"]
        for name, value in stored_values({name: getattr(candidate.config, name) for name in _PATHS}).items():
            if value and value != candidate.run.header["config"].get(name):
                words += [flag(name), value]
        raise UserError(
            f"{folder} holds an unfinished run whose samples, labels or split are not what dtrain now reads from its "
            "data. Either the data has changed, or the release that started the run misread it. --fresh starts "
            f"again. This goes on from its checkpoint, with the data as it is read now: `{shlex.join(words)}`"
        )


def _find_stored_runs(
    command: Config, world: World, start: dict[str, Any] | None, places: Sequence[Path] | None
) -> list[StoredRun]:
    """Every rank must call this. It returns the run in `--out`, or else those that may have the command's settings.

    They are sought in the folders `places`, or by default in `runs/`. Each node looks, as disks need not be shared.
    `start` is this start's description, if it is one.
    """
    found = []
    if world.local_rank == 0:
        if places is None:
            places = [folder for folder in DEFAULT_ROOT.glob("*") if _DEFAULT_NAME.fullmatch(folder.name)]
        for folder in [Path(command.out).expanduser()] if command.out else places:
            summary = run_files.read_summary(folder)
            starts = run_files.events_of_run(folder, "start")
            state = checkpoint.peek(folder) if command.out or _may_match(command, folder, starts) else None
            if state:
                header = migrate.completed_header(checkpoint.header_of(state), folder, starts)
                has_ended = summary.get("status") == "finished" and summary.get("step") == state["step"]
                is_restarting = start is not None and provenance.is_automatic_restart(start, starts)
                found.append(StoredRun(folder, header, world.rank, has_ended, is_restarting))

    # A header holds the split, which is too large to gather from every rank. So only the newest of each run travels.
    outlines = [run._replace(header={"step": run.header["step"]}) for run in found]
    everyones = [run for of_rank in world.gather(outlines) for run in of_rank]
    restarting = {run.folder for run in everyones if run.is_restarting}
    newest: dict[Path, StoredRun] = {}
    for run in sorted(everyones, key=lambda run: (run.header["step"], -run.rank)):
        newest[run.folder] = run._replace(is_restarting=run.folder in restarting)
    own_headers = {run.folder: run.header for run in found}
    return [
        run._replace(header=world.broadcast(own_headers.get(run.folder, {}), source=run.rank))
        for run in world.broadcast([newest[folder] for folder in sorted(newest)])
    ]


def _may_match(command: Config, folder: Path, starts: list[dict[str, Any]]) -> bool:
    """A quick sieve, which spares opening the checkpoints of hundreds of runs."""
    stored: dict[str, Any] = {}
    with suppress(UserError):  # a crash may have lost or emptied the file
        stored = read_toml(folder / "config.toml")
    numbers = [name for name in settings.FIXED if type(getattr(command, name)) in (int, float)]
    unequal = {name for name in numbers if name in stored and stored[name] != getattr(command, name)}
    key = settings.command_key(command.given, command.recipe)
    may_be_its_command = not starts or starts[0].get("command_key", key) == key
    return not unequal or (may_be_its_command and unequal.isdisjoint(command.given))


def _doubt_if_tied(candidate: _Candidate, unverified: list[_Candidate]) -> list[str]:
    """Of several runs that have not recorded their behaviour, and that match equally well, any may be the one meant."""
    equals = [one for one in unverified if _has_not_moved(one) == _has_not_moved(candidate)]
    if candidate in equals and len({one.run.header["id"] for one in equals}) > 1:
        candidate.doubts.append(f"what {len(equals)} runs like it have not recorded: their objects' values")
    return []


def _has_not_moved(candidate: _Candidate) -> bool:
    return _has_same_path(candidate.run, candidate.config)


def _has_same_path(run: StoredRun, config: Config) -> bool:
    return bool(run.header["config"]["data"] == redact(config.data)) and not is_placeholder(config.data)


def _refuse_other_run(folder: Path, differences: list[str]) -> NoReturn:
    listed = "".join(f"  {difference}\n" for difference in list(dict.fromkeys(differences))[:20])
    raise UserError(
        f"{folder} holds a different run. What differs:\n{listed}"
        "Undo that to continue it; or choose another --out; or add --fresh to move it aside; or, with another "
        f"--out, start from its weights with --pretrained {folder}, or branch from its step with --resume-from "
        f"{folder / 'checkpoints' / 'last.pt'}."
    )


def _length_differences(header: checkpoint.State, plan: Plan) -> list[str]:
    """A run may change its length, if the steps that are done would have gone the same way."""
    old_config, done = ResolvedConfig(**header["config"]), header["step"]
    old, new = replace(plan.schedule, config=old_config), plan.schedule
    change = f"the length (--epochs, --steps): {old.total_steps} -> {new.total_steps} steps"
    if new.total_steps < done:
        return [f"{change}, but {done} are done"]
    for step in range(done):
        same_size = size_at(old_config, step, old.total_steps) == size_at(plan.config, step, new.total_steps)
        if old(step) != new(step) or not same_size:
            return [f"{change}, which changes the schedule of steps already done"]
    return []


def _short_name(setting: str) -> str:
    """The last word of a path, a URL or `file.py:function`; or the first word of `cifar10:DIR` or of a command."""
    if setting.startswith("/") or "://" in setting or is_placeholder(setting):
        location = re.split(r"::|\?", setting)[0]
    else:
        location = setting.partition(":")[0]
    last_word = re.split(r"[/:]", location.rstrip("/"))[-1]
    return re.sub(r"[^\w.]+", "-", last_word).strip("-.")[:30]
