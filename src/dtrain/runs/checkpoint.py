"""Checkpoint files on one disk: written whole and in the background, and verified when they are read.

A checkpoint is a dict that `torch.save` wrote. It holds only tensors and plain data, so it loads with
`weights_only=True`, and opening a stranger's checkpoint cannot run code.

Nothing here knows about ranks, and nothing here is a collective. `dtrain.runs.folder` decides which ranks write
and read these files, and passes what they read on to the others.
"""

import io
import os
import pickle
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from dtrain.errors import UserError
from dtrain.runtime.files import atomic, remove_unfinished

FORMAT = 2  # stored in every checkpoint, so that an older dtrain can tell that it cannot read one
State = dict[str, Any]


class Damaged(UserError):
    """A file is not a whole checkpoint. A run that is resuming falls back to an earlier one."""


class Saved(NamedTuple):
    """A verified checkpoint as the bytes of its file, which is the form in which ranks send it to each other."""

    step: int
    data: bytes


def parse(data: bytes, name: object) -> State:
    """Verify the bytes of a checkpoint file, and load them onto the CPU. `name` is the file's, for messages.

    Raises:
        Damaged: If the bytes are cut short, altered, or not a dtrain checkpoint.
        UserError: If a newer dtrain wrote them in a newer format.
    """
    try:
        # A checkpoint is a zip archive. `torch.load` ignores its checksums, and would not notice a flipped byte.
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if archive.testzip():
                raise ValueError("a checksum is wrong")
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        version = int(state["format"])
        for key in ("step", "model"):
            if key not in state:
                raise KeyError(key)
    except MemoryError:  # no fault of the file, which must not be set aside for it
        raise
    except Exception as error:  # zipfile and torch raise nearly anything on damaged input
        raise Damaged(f"{name} is damaged, or is not a dtrain checkpoint ({str(error)[:60].strip()})") from None
    if version > FORMAT:
        raise UserError(f"{name} has format {version}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")
    return state


def read(path: Path) -> State:
    """Verify the checkpoint at `path`, and load it onto the CPU. It raises what `parse` raises."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None
    return parse(data, path)


def peek(folder: Path) -> State | None:
    """The newest readable checkpoint of the run in `folder`, or None if it has none. Nothing on disk is changed.

    The files are memory-mapped, so a tensor is read only if it is used. Their checksums are therefore not verified.
    """
    newest = None
    for path in sorted((folder / "checkpoints").glob("*.pt"), reverse=True):
        try:
            state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            if {"format", "model"} <= state.keys() and (newest is None or state["step"] > newest["step"]):
                newest = state
        except Exception:  # `Checkpoints` reports what is wrong with the file, if the run goes on to need it
            continue
    return newest


def check_storable(state: State) -> None:
    """Refuse a state that could be saved, but not loaded again with `weights_only=True`."""
    file = io.BytesIO()
    torch.save(snapshot(state), file)
    file.seek(0)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError as error:
        raise UserError(f"The run's state could not be read back from a checkpoint: {error}") from None


def snapshot(value: Any) -> Any:
    """Copy the tensors in nested dicts, lists and tuples to the CPU.

    A `state_dict` refers to the live weights, which the next step would change while they were being written.
    """
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) is list:
        return [snapshot(item) for item in value]
    if type(value) is tuple:
        return tuple(snapshot(item) for item in value)
    return value


class Checkpoints:
    """A run's `checkpoints/` folder, for the one process that writes to it.

    The folder holds four kinds of file, where N is a step:

        last.pt          the newest checkpoint
        step-N.pt        the few before it, to fall back to if it is damaged
        best.pt          the one with the best validation result
        milestone-N.pt   those that are kept for good

    Each is a full state, and none is a link to another, so damage to one leaves the rest. A file is written under
    a temporary name and then renamed, so a run that is killed never leaves half of one.

    Args:
        folder: The folder, which is made if need be.
        keep_last: How many of the newest checkpoints to keep, counting `last.pt`.

    Attributes:
        damage: A message for each damaged file that was found, for the caller to report.
    """

    def __init__(self, folder: Path, keep_last: int) -> None:
        self.folder = folder
        self.damage: list[str] = []
        self._keep_last = keep_last
        self._last_step: int | None = None  # the step in last.pt
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dtrain-checkpoint")
        self._pending: Future[None] | None = None
        folder.mkdir(exist_ok=True)
        remove_unfinished(folder)

    def valid(self, name: str) -> Saved | None:
        """The file `name`, or None if it is absent or damaged. A damaged one is renamed to end in `.damaged`."""
        path = self.folder / name
        try:
            data = path.read_bytes()
            return Saved(parse(data, path)["step"], data)
        except FileNotFoundError:
            return None
        except Damaged as error:
            self.damage.append(str(error))
            path.replace(path.with_suffix(".damaged"))
            return None

    def newest(self) -> Saved | None:
        """The valid checkpoint with the highest step, or None if there is none.

        That is usually `last.pt`. It is another if `last.pt` is damaged, or if the run was killed after writing
        `best.pt` or a milestone and before writing `last.pt`.
        """
        newest = self.valid("last.pt")
        self._last_step = newest.step if newest else None

        best = self.valid("best.pt")
        if best and (newest is None or best.step > newest.step):
            newest = best
        # These have their step in their name, so only those that could be newer are read.
        for step, path in sorted(self._numbered("step") + self._numbered("milestone"), reverse=True):
            if newest is None or step > newest.step:
                newest = self.valid(path.name) or newest
        return newest

    def adopt(self, saved: Saved, name: str) -> None:
        """Store, as the file `name`, a checkpoint that came from another file or another node."""
        if name == "last.pt" and saved.step == self._last_step:
            return
        self._write(name, saved.step, lambda file: file.write(saved.data))

    def save(self, state: State, best: bool, milestone: bool) -> None:
        """Start to write `state` as `last.pt`, and also as `best.pt` or a milestone if asked.

        It returns once the state is copied, and a thread writes the copy while training goes on. If the writing
        fails, a later `check`, `wait` or `save` raises the error.
        """
        self.wait()  # so that at most one copy is in memory
        state = snapshot(state) | {"format": FORMAT}
        names = []
        if milestone:
            names.append(f"milestone-{state['step']:08}.pt")
        if best:
            names.append("best.pt")
        # last.pt comes last, so that the best checkpoint that it refers to is already on disk.
        names.append("last.pt")
        self._pending = self._writer.submit(self._write_state, state, names)

    def check(self) -> None:
        """Raise the error of a `save` that has failed. It does not wait for one that is still being written."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Wait until the latest `save` is on disk, and raise its error if it failed."""
        pending = self._pending
        self._pending = None  # so that an error is raised only once
        if pending:
            pending.result()

    def _write_state(self, state: State, names: list[str]) -> None:
        for name in names:
            self._write(name, state["step"], partial(torch.save, state))

    def _write(self, name: str, step: int, dump: Callable[[BinaryIO], object]) -> None:
        """Replace the file `name` with what `dump` writes, which is the checkpoint of `step`."""
        path = self.folder / name
        replaces_another_last = name == "last.pt" and self._last_step not in (None, step)
        try:
            with atomic(path) as file:
                dump(file)
                if replaces_another_last:
                    # A full disk may show only now, and the old last.pt must stay until the new one is safe.
                    file.flush()
                    os.fsync(file.fileno())
                    self._keep_as_numbered(path)
        except (OSError, RuntimeError) as error:
            # torch reports a failed write as a RuntimeError, raised while it handles the OSError.
            cause = error if isinstance(error, OSError) else error.__context__
            reason = getattr(cause, "strerror", None) or error
            raise UserError(
                f"Cannot write {path}: {reason}. The previous checkpoint is intact. "
                "Free some space, then run the same command to continue from it."
            ) from error
        if name == "last.pt":
            self._last_step = step
            self._delete_oldest()

    def _keep_as_numbered(self, last: Path) -> None:
        """Give the outgoing `last.pt` the name `step-N.pt`."""
        numbered = self.folder / f"step-{self._last_step:08}.pt"
        try:
            os.link(last, numbered)  # rather than a rename, so that there is a last.pt at every moment
        except OSError:  # some file systems have no hard links
            with suppress(FileNotFoundError):
                last.replace(numbered)

    def _delete_oldest(self) -> None:
        numbered_to_keep = self._keep_last - 1  # last.pt is one of those kept
        for _, path in self._numbered("step")[numbered_to_keep:]:
            path.unlink(missing_ok=True)

    def _numbered(self, kind: str) -> list[tuple[int, Path]]:
        """The step and path of each file `KIND-N.pt`, newest first."""
        found = []
        for path in self.folder.glob(f"{kind}-*.pt"):
            number = path.stem.removeprefix(f"{kind}-")
            if number.isdecimal():
                found.append((int(number), path))
        return sorted(found, reverse=True)
