"""A run's folder under DDP: which ranks write its checkpoints, and how all ranks get one back.

**Rank 0 writes.** DDP gives every rank the same gradients, so all ranks hold the same weights and optimizer
state, and one copy is enough. If every rank saved, they would only race for the same file. Saving therefore needs
no communication: the other ranks go on with the next step.

**So does one rank of each node that cannot see rank 0's folder.** Nodes need not share a file system, and after
a restart rank 0 may be on another node, whose disk would otherwise be empty. A rank that writes is called a
*keeper* here. On one machine, or with a shared file system, rank 0 is the only keeper.

**When the run continues, one keeper's copy counts.** If each rank loaded `last.pt` itself, some might find no file,
or an older one, and the ranks would go on from different steps. Instead the keepers say which step they have, and the
one with the newest broadcasts its tensors. Files go only to the keepers that lack them. A checkpoint holds no state
for each rank, so any number of ranks can continue from it.

A *collective* is a call that every rank must make, in the same order, or the others wait for it until they time
out. The methods that are collectives say so.

**A keeper locks its folder**, but the lock goes with the folder if that is deleted, and a new run may then take the
same path. So before it writes, a keeper makes sure that the lock file at that path is still its own.

A run writes files with common names, such as `config.toml` and `checkpoints/best.pt`. It may replace or move one only
if a run wrote it.
"""

import itertools
import os
import time
import tomllib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dtrain.distributed.state_transfer import broadcast_state
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runs import checkpoint, frozen_weights, run_files
from dtrain.runs.checkpoint import Checkpoints, Saved, State
from dtrain.runtime import event_log
from dtrain.runtime.files import json_in, remove_unfinished
from dtrain.runtime.logs import log

_LOCK_WAIT_SECONDS = 5  # the ranks of a launcher that was just killed take a moment to exit
_LOCK_RETRY_SECONDS = 0.2
_NO_CHECKPOINT = -1  # the step that a rank reports when it has none

_WRITTEN_BY_TRAINING = ("config.toml", "metrics.jsonl", "log.txt", "tensorboard", "summary.json")
_WRITTEN_BY_OTHER_COMMANDS = ("eval", "export", "replay", "profile", "hangs")
_STDOUT, _STDERR = 1, 2


class StoredRun(NamedTuple):
    """A run that a command might continue."""

    folder: Path
    header: State  # its newest checkpoint, without the tensors
    rank: int  # one whose disk has that checkpoint
    has_ended: bool  # whether it has come to the end of the length that it had
    is_restarting: bool  # whether this start is a launcher's automatic restart of that run

    def read_weights(self, world: World) -> State | None:
        """Every rank must call this. It returns the weights and the behaviour in the newest whole checkpoint."""
        state = checkpoint.read_newest(self.folder) if world.rank == self.rank else None
        if not world.any(state is not None):
            return None
        wanted = state and {key: state[key] for key in ("model", "own_modules", "behaviour", "trial_losses")}
        return broadcast_state(wanted, self.rank, world)


class _Newest(NamedTuple):
    """Where the job's newest copy of a checkpoint is."""

    rank: int
    step: int
    own_path: Path  # this rank's file, which counts only on `rank`


class RunFolder:
    """Every rank must construct this, which is a collective: the ranks find out which of them keep the folder.

    Each keeper locks its folder until `close`, so that a second run with the same `--out` is refused. Call
    `restore` before the first `save`, even in a new run, because it opens the checkpoints' folder.

    Args:
        path: The run's folder, which is made if need be.
        world: This rank's place among the others.
        keep_last: How many of the newest checkpoints to keep.
    """

    def __init__(self, path: Path, world: World, keep_last: int) -> None:
        self.path = path
        self._world = world
        self._keep_last = keep_last
        self._lock: int | None = None  # the descriptor of the lock file, on a keeper
        self._checkpoints: Checkpoints | None = None  # set by `restore`, on a keeper

        # Rank 0 writes a random token in the lock file, and only then tells it to the others. A node that finds
        # the token in its own `path` shares the folder with a keeper, and any other node needs a keeper of its own.
        token = os.urandom(16).hex().encode()
        if world.rank == 0:
            self._claim(token)
        self._token = token = world.broadcast(token)
        if world.rank != 0 and world.local_rank == 0:
            self._claim(token)

    @property
    def kept_here(self) -> bool:
        """Whether this rank is a keeper, and so writes the checkpoints, the log and the summary."""
        return self._lock is not None

    @property
    def needs_own_copy(self) -> bool:
        """Whether this rank saves as well as rank 0, because its node cannot see rank 0's folder."""
        return self.kept_here and self._world.rank != 0

    def check_is_own(self) -> None:
        """On a keeper, raise `UserError` if the folder is no longer the one that it locked. Any thread may call it."""
        if self._lock is not None and not self._is_still_locked(self._lock):
            raise UserError(
                f"{self.path} was deleted, moved or taken over by another run while this one trained, so this one "
                "stops and writes nothing more there. If you moved it, give its new place as --out to continue."
            )

    def _is_still_locked(self, descriptor: int) -> bool:
        """It opens nothing, because closing any descriptor of a file ends the process's lock on it."""
        try:
            is_same_file = os.path.samestat((self.path / run_files.LOCK).stat(), os.fstat(descriptor))
        except (FileNotFoundError, NotADirectoryError):
            return False
        lacks_checkpoints = self._checkpoints is not None and not self._checkpoints.folder.exists()
        is_emptied = lacks_checkpoints and not files_of_run(self.path)  # `rm -r *` spares a lock
        # On a file system without locks, another run shows only by its token.
        return is_same_file and not is_emptied and os.pread(descriptor, len(self._token), 0) == self._token

    def summary(self) -> dict[str, Any]:
        """Every rank must call this. It returns the run's `summary.json`, or {} for a new run.

        A node that missed some of the run's starts has an outdated copy, so the one with the most starts is taken.
        Only keepers get the list `starts`, which is long in a large job. They get it even if a crash emptied the file.
        """
        own = {}
        if self.kept_here:
            own = run_files.read_summary(self.path)
            starts = run_files.starts_of(self.path)
            if len(starts) > len(own.get("starts", ())):
                own["starts"] = starts

        own_starts = own.pop("starts", [])
        source, most_starts = self._world.argmax(len(own_starts))
        summary = self._world.broadcast(own, source)
        is_outdated = self.kept_here and len(own_starts) < most_starts
        starts = self._world.deliver(lambda: own_starts, source, is_wanted=is_outdated) or own_starts
        return summary | {"starts": starts} if starts else summary

    def move_aside(self) -> None:
        """On a keeper, move an earlier run's files to the folder `NAME.old-N` beside this one (`--fresh`).

        The user's own files stay where they are.
        """
        if not self.kept_here:
            return
        refuse_users_files(self.path)  # `restore` would, but only after the run was moved for nothing
        if not holds_a_run(self.path):
            return
        old_names = (Path(f"{self.path.resolve()}.old-{number}") for number in itertools.count(1))
        aside = next(name for name in old_names if not name.exists())
        aside.mkdir()
        # The log itself stays, because it also follows the job that this start may belong to.
        event_log.append(aside / run_files.EVENTS, run_files.events_of_run(self.path))
        for path in files_of_run(self.path):
            target = aside / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
        run_files.record(self.path, "moved aside", to=aside.name)
        log.info(f"Moved the earlier run to {aside}")

    def restore(self) -> State | None:
        """Every rank must call this. It returns the newest valid checkpoint on any node, or None for a new run.

        Afterwards every keeper has that checkpoint as `last.pt`, and the best one as `best.pt`, so the run can
        lose any of its nodes.
        """
        if self.kept_here:
            refuse_users_files(self.path)
        self._refuse_if_checkpoints_are_gone()

        own_newest = None
        if self.kept_here:
            remove_unfinished(self.path)
            self._checkpoints = Checkpoints(
                self.path / "checkpoints", self._keep_last, self._record_first_save, self.check_is_own
            )
            own_newest = self._checkpoints.newest()

        newest = self._find_newest(own_newest)
        self._report_damage(newest)
        if newest is None:
            return None

        state = checkpoint.read(newest.own_path) if self._world.rank == newest.rank else None
        state = broadcast_state(state, newest.rank, self._world)
        if "averaged" in state:
            raise UserError(
                f"{self.path} holds a mean of checkpoints, which has no training to continue. Choose another --out. "
                f"To start from its weights, add --pretrained {self.path}."
            )
        if self._checkpoints:  # first, so that no node ever has a checkpoint without them
            self._checkpoints.keep_frozen(state)
        self._share_best()
        self._share_file(newest, "last.pt", own_step=self._checkpoints.last_step if self._checkpoints else None)
        return state

    def best(self) -> State | None:
        """Every rank must call this. It returns the checkpoint that validated best, without the optimizer, or None."""
        self.wait()
        self.check_is_own()
        best = self._share_best()
        if best is None:
            return None
        state = None
        if self._world.rank == best.rank:
            state = checkpoint.read(best.own_path)
            state.pop("optimizer", None)
        return broadcast_state(state, best.rank, self._world)

    def save(self, state: State, best: bool, milestone: bool) -> None:
        """On a keeper, start to write `state` in the background. No rank waits for another here.

        It becomes `last.pt`, and also `best.pt` or a milestone if asked.
        """
        if self._checkpoints:
            self._checkpoints.save(state, best, milestone)

    def hold_best(self, state: State) -> None:
        """On a keeper, have the next `save` write `state` as `best.pt`. Until then it is kept in memory."""
        if self._checkpoints:
            self._checkpoints.hold_best(state)

    def is_resting(self) -> bool:
        """Every rank must call this. It says whether the last `save` took too long for another to follow yet."""
        return self._world.any(self._checkpoints is not None and self._checkpoints.is_resting)

    def check(self) -> None:
        """On a keeper, raise the error of a `save` that has failed. It does not wait for one to finish."""
        if self._checkpoints:
            self._checkpoints.check()

    def wait(self) -> None:
        """On a keeper, wait until the latest `save` is on disk, and raise its error if it failed."""
        if self._checkpoints:
            self._checkpoints.wait()

    def close(self) -> None:
        """Finish writing and unlock the folder. It is not a collective, so it is safe after an error on one rank."""
        try:
            self.wait()
        finally:
            if self._checkpoints:
                self._checkpoints.close()
            if self._lock is not None:
                os.close(self._lock)

    def _claim(self, token: bytes) -> None:
        """Become the folder's keeper, unless another rank of this job, which also has `token`, already is."""
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        try:
            while not self._try_to_claim(token):
                if time.monotonic() > deadline:
                    raise UserError(f"Another run is still training in {self.path}. Stop it, or choose another --out.")
                time.sleep(_LOCK_RETRY_SECONDS)
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None

    def _try_to_claim(self, token: bytes) -> bool:
        """Return whether the folder has a keeper in this job, which may be this rank."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path / run_files.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        kept_by_another_node = os.pread(descriptor, len(token), 0) == token
        if kept_by_another_node:
            os.close(descriptor)
            return True
        if not run_files.try_lock(descriptor):
            os.close(descriptor)
            return False
        self._lock = descriptor
        os.pwrite(descriptor, token, 0)
        os.fsync(descriptor)  # so that other nodes see the token through a network file system
        return True

    def _record_first_save(self) -> None:
        """Record that the run has a checkpoint, so that a later start can tell if they have all been taken away."""
        with suppress(OSError):  # the next checkpoint reports a full disk, with its cure
            if not run_files.events_of_run(self.path, "saved"):
                run_files.record(self.path, "saved")

    def _refuse_if_checkpoints_are_gone(self) -> None:
        """Every rank must call this. Training from step 0 would replace the curves and results of an archived run."""
        has_files = self.kept_here and bool(checkpoint.files_in(self.path))
        if self._world.any(has_files):
            return
        if self._world.any(self.kept_here and _has_saved(self.path)):
            raise UserError(
                f"{self.path} holds a run whose checkpoints are gone, and training there would overwrite its results. "
                f"Put them back in {self.path / 'checkpoints'} to continue it; or choose another --out; or add "
                "--fresh to move it aside and start again."
            )

    def _find_newest(self, own: Saved | None) -> _Newest | None:
        """Every rank must call this, with its checkpoint or None. All learn which has the highest step."""
        rank, step = self._world.argmax(own.step if own else _NO_CHECKPOINT)
        if step == _NO_CHECKPOINT:
            return None
        return _Newest(rank, step, own_path=own.path if own else self.path)

    def _share_best(self) -> _Newest | None:
        """Every rank must call this. All learn where the latest `best.pt` is, and keepers that lack it store it."""
        own = self._checkpoints.valid("best.pt") if self._checkpoints else None
        best = self._find_newest(own)  # best.pt is only ever replaced by a better one, so the latest is best
        if best:
            self._share_file(best, "best.pt", own_step=own.step if own else None)
        return best

    def _share_file(self, newest: _Newest, name: str, own_step: int | None) -> None:
        """Every rank must call this. Each keeper whose file `name` is at another step replaces it with `newest`."""
        is_wanted = self.kept_here and own_step != newest.step
        data = self._world.deliver(newest.own_path.read_bytes, newest.rank, is_wanted)
        if data and self._checkpoints:
            self._checkpoints.adopt(name, newest.step, data)

    def _report_damage(self, newest: _Newest | None) -> None:
        """Every rank must call this. It warns of each node's damaged files, and refuses if no others are left."""
        own_damage = self._checkpoints.damage if self._checkpoints else []
        outcome = f"It is set aside; falling back to step {newest.step}." if newest else "It is set aside."
        for message in self._world.merge(dict.fromkeys(own_damage)):
            log.warning(f"{message}. {outcome}")

        if newest is None:
            # Files that an earlier start set aside count too, or the next attempt would silently train from step 0.
            damaged_here = any((self.path / "checkpoints").glob("*.damaged"))
            if self._world.any(damaged_here):
                raise UserError(
                    f"Every checkpoint in {self.path} is damaged. Restore one, or start again with --fresh."
                )


def _has_saved(folder: Path) -> bool:
    """Whether the run in `folder` has ever had a checkpoint."""
    has_ended = run_files.read_summary(folder).get("status") in ("finished", "interrupted")  # both come after a save
    return has_ended or bool(run_files.events_of_run(folder, "saved"))


def holds_a_run(folder: Path) -> bool:
    """Whether a run has started in `folder`. Any one sign will do, since a crash or the user may remove the others."""
    has_runs_summary = {"format", "status", "starts"} <= json_in(folder / "summary.json").keys()
    return has_runs_summary or bool(run_files.starts_of(folder)) or checkpoint.peek(folder) is not None


def refuse_users_files(folder: Path) -> None:
    """Stop if training in `folder` would replace, change or delete a file that no run wrote."""
    if holds_a_run(folder):
        at_risk = _plainly_the_users(folder)
    else:
        candidates = [folder / name for name in _WRITTEN_BY_TRAINING] + checkpoint.files_in(folder)
        at_risk = [path for path in candidates if _has_content(path) and not _receives_our_output(path)]
    if at_risk:
        names = abbreviate((path.relative_to(folder) for path in at_risk), most=8)
        raise UserError(
            f"{folder} has files that are no run's, and a run would write over them: {names}. "
            "Choose another --out, or move them elsewhere."
        )


def files_of_run(folder: Path) -> list[Path]:
    """The files and folders of the run that `folder` holds. Those that prove it a run's come last."""
    checkpoints = frozen_weights.files_in(folder / "checkpoints") + checkpoint.files_in(folder)
    with suppress(OSError):
        if set((folder / "checkpoints").iterdir()) == set(checkpoints):  # nothing of the user's is among them
            checkpoints = [folder / "checkpoints"]
    others = [folder / name for name in (*_WRITTEN_BY_OTHER_COMMANDS, *_WRITTEN_BY_TRAINING)]
    return [path for path in checkpoints + others if path.exists()]


def _plainly_the_users(folder: Path) -> list[Path]:
    """The files in a run's folder that are whole, but not in a run's form. A damaged one is taken for the run's."""
    found = []
    settings = _toml_in(folder / "config.toml")
    if settings and "format" not in settings:
        found.append(folder / "config.toml")
    summary = json_in(folder / "summary.json")
    if summary and "status" not in summary:
        found.append(folder / "summary.json")
    report = json_in(folder / "metrics.jsonl", first_line_only=True)
    if report and not {"step", "epoch"} <= report.keys():
        found.append(folder / "metrics.jsonl")
    for name in ("last.pt", "best.pt"):
        if checkpoint.is_another_programs(folder / "checkpoints" / name):
            found.append(folder / "checkpoints" / name)
    return found


def _toml_in(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        return {}


def _has_content(path: Path) -> bool:
    if path.is_dir():
        return any(path.iterdir())
    return path.exists() and path.stat().st_size > 0


def _receives_our_output(path: Path) -> bool:
    """Whether the command ends in `> path`, as in `dtrain --out run > run/log.txt`."""
    for descriptor in (_STDOUT, _STDERR):
        with suppress(OSError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return True
    return False
