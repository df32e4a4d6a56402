"""A run's folder across nodes. Rank 0 keeps it; so does the first rank of a node that cannot see rank 0's."""

import itertools
import os
import time
from pathlib import Path
from typing import Any

from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs import checkpoint, run_files
from dtrain.runs.checkpoint import Checkpoints, Saved, State
from dtrain.runtime.files import remove_unfinished
from dtrain.runtime.logs import log

_CONTENTS = (
    "config.toml", "metrics.jsonl", "log.txt", "tensorboard", "checkpoints", "eval", "export", "replay", "profile",
)  # fmt: skip
_LOCK_SECONDS = 5  # a killed launcher's ranks take a moment to go


class RunFolder:
    """Every method but `save`, `check` and `close` is a collective."""

    def __init__(self, path: Path, world: World, keep_last: int) -> None:
        self.path, self._world, self._keep_last = path, world, keep_last
        self._lock: int | None = None
        self._checkpoints: Checkpoints | None = None
        token = os.urandom(16).hex().encode()
        if world.rank == 0:
            self._claim(token)
        token = world.broadcast(token)
        if world.rank and world.local_rank == 0:
            self._claim(token)

    @property
    def kept_here(self) -> bool:
        return self._lock is not None

    def _claim(self, token: bytes) -> None:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                descriptor = os.open(self.path / run_files.LOCK, os.O_RDWR | os.O_CREAT, 0o666)
                if os.pread(descriptor, len(token), 0) == token:  # another node of this job keeps this very folder
                    return os.close(descriptor)
                if run_files.try_lock(descriptor):
                    self._lock = descriptor
                    os.pwrite(descriptor, token, 0)
                    return os.fsync(descriptor)
            except OSError as error:
                raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
            os.close(descriptor)
            if time.monotonic() > deadline:
                raise UserError(f"Another run is still training in {self.path}. Stop it, or choose another --out.")
            time.sleep(0.2)

    def summary(self) -> dict[str, Any]:
        """The one with the longest history."""
        own = run_files.read_summary(self.path) if self.kept_here else {}
        return max(self._world.all_gather(own), key=lambda summary: len(summary.get("starts", ())))

    def move_aside(self) -> None:
        present = [name for name in (*_CONTENTS, "summary.json") if (self.path / name).exists()]
        if self.kept_here and present:
            path = self.path.resolve()
            aside = next(p for n in itertools.count(1) if not (p := path.with_name(f"{path.name}.old-{n}")).exists())
            aside.mkdir()
            for name in present:
                (path / name).rename(aside / name)
            log.info(f"Moved the earlier run to {aside}")

    def restore(self) -> State | None:
        """The newest valid checkpoint on any node. Afterwards every keeper has it, and the best one too."""
        if self.kept_here:
            ours = any((self.path / name).exists() for name in ("summary.json", "checkpoints"))
            if (self.path / "config.toml").exists() and not ours:
                raise UserError(
                    f"{self.path} has a config.toml that is no run's, and would lose it. Choose another --out."
                )
            remove_unfinished(self.path)
            self._checkpoints = Checkpoints(self.path / "checkpoints", self._keep_last)
        store = self._checkpoints
        newest = self._share(store.newest() if store else None, "last.pt")
        self._share(store.valid("best.pt") if store else None, "best.pt")
        for damage in itertools.chain(*self._world.all_gather(store.damage if store else [])):
            log.warning(f"{damage}. It is set aside" + (f"; falling back to step {newest.step}." if newest else "."))
        if newest is None and any(self._world.all_gather(any((self.path / "checkpoints").glob("*.damaged")))):
            raise UserError(f"Every checkpoint in {self.path} is damaged. Restore one, or start again with --fresh.")
        return checkpoint.parse(newest.data, self.path) if newest else None

    def _share(self, own: Saved | None, name: str) -> Saved | None:
        steps = self._world.all_gather(own.step if own else -1)
        if max(steps) < 0:
            return None
        saved = self._world.broadcast(own, steps.index(max(steps)))
        assert saved is not None
        if self._checkpoints and (name == "last.pt" or own is None or own.step != saved.step):
            self._checkpoints.adopt(saved, name)
        return saved

    def best(self) -> State | None:
        self.wait()
        saved = self._share(self._checkpoints.valid("best.pt") if self._checkpoints else None, "best.pt")
        return checkpoint.parse(saved.data, self.path) if saved else None

    def save(self, state: State, best: bool, milestone: bool) -> None:
        if self._checkpoints:
            self._checkpoints.save(state, best, milestone)

    def check(self) -> None:
        if self._checkpoints:
            self._checkpoints.check()

    def wait(self) -> None:
        if self._checkpoints:
            self._checkpoints.wait()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            if self._lock is not None:
                os.close(self._lock)
