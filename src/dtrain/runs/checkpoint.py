"""Checkpoint files on one disk: written whole and in the background, and verified when they are read.

A checkpoint is a dict that `torch.save` wrote. It holds only tensors and plain data, so it loads with
`weights_only=True`, and opening a stranger's checkpoint cannot run code. Under `--lora` or
`--train-blocks` the file leaves out the frozen weights, and `read` puts them back (see `frozen_weights`).

Nothing here knows about ranks, and nothing here is a collective. `dtrain.runs.folder` decides which ranks write
and read these files, and passes what they read on to the others.
"""

import io
import math
import os
import pickle
import re
import time
import zipfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from dtrain.errors import UserError
from dtrain.runs import frozen_weights, migrate, pickling
from dtrain.runtime.files import atomic, remove_unfinished

FORMAT = 3  # stored in every checkpoint, so that an older dtrain can tell that it cannot read one
State = dict[str, Any]

_OWN_NAME = re.compile(r"(last|best|(step|milestone)-\d{8,})(\.pt|(\.\d+)?\.damaged)")
_NUMPY_DTYPES = "numpy_dtypes"  # the key of a checkpoint's note of which entries were NumPy's
_STATE_OF_TRAINING = {"model", "ema", "optimizer", "optimizer_parameters", "scaler", "progress"}
_REST = 20  # after a save, in multiples of the time that it took
_SMALL_BYTES = 10_000_000  # so small a checkpoint costs next to nothing, and needs no rest


class Damaged(UserError):
    """A file is not a whole checkpoint. A run that is resuming falls back to an earlier one."""


class Saved(NamedTuple):
    """A checkpoint file that has been verified."""

    step: int
    path: Path


def parse(data: bytes, name: object) -> State:
    """Verify the bytes of a checkpoint file, and load them onto the CPU. `name` is the file's, for messages.

    The result lacks any frozen weights that the run keeps in a file of their own.

    Raises:
        Damaged: If the bytes are cut short or altered.
        UserError: If they are intact, but are another program's, hold objects, or have a newer format.
    """
    try:
        # A checkpoint is a zip archive. `torch.load` ignores its checksums, and would not notice a flipped byte.
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if archive.testzip():
                raise ValueError("a checksum is wrong")
    except MemoryError:  # no fault of the file, which must not be set aside for it
        raise
    except Exception as error:  # zipfile raises nearly anything on damaged input
        raise _damaged(name, error) from None
    try:
        state = pickling.load(data)
    except pickle.UnpicklingError:
        state = None
    except RuntimeError as error:
        if "PytorchStreamReader" in str(error):  # the damage is in the zip's own headers, which have no checksum
            raise _damaged(name, error) from None
        raise
    if _is_checkpoint(state) and _NUMPY_DTYPES in state:
        numpy_dtypes = state.pop(_NUMPY_DTYPES)
        state = pickling.restore_numpy(state, numpy_dtypes)
    return _in_todays_form(state, name)


def _in_todays_form(state: Any, name: object) -> State:
    if not _is_checkpoint(state):
        raise UserError(
            f"{name} is intact, but is not a dtrain checkpoint, or holds objects that dtrain will not unpickle. To "
            "use the weights in it, give it to --pretrained."
        )
    if state["format"] > FORMAT:
        raise UserError(f"{name} has format {state['format']}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")
    return state if state["format"] == FORMAT else migrate.checkpoint(state)


def _damaged(name: object, error: Exception) -> Damaged:
    return Damaged(f"{name} is damaged, or is not a dtrain checkpoint ({str(error)[:60].strip()})")


def _is_checkpoint(state: Any) -> bool:
    return isinstance(state, dict) and isinstance(state.get("format"), int) and {"step", "model"} <= state.keys()


def read(path: Path) -> State:
    """Verify the checkpoint at `path`, and load its whole state onto the CPU. It raises what `parse` raises."""
    return frozen_weights.put_back(parse(read_bytes(path), path), path)


def read_bytes(path: Path) -> bytes:
    """The checkpoint's file as it is, for `parse`."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None


def header_of(state: State) -> State:
    """What a checkpoint says about its run, without the state of training."""
    return {key: value for key, value in state.items() if key not in _STATE_OF_TRAINING}


def is_whole(path: Path) -> bool:
    """Whether `read` would succeed."""
    try:
        read(path)
    except UserError:
        return False
    return True


def is_another_programs(path: Path) -> bool:
    """Whether `path` is a file of `torch.save` that holds something other than a dtrain checkpoint."""
    try:
        return not _is_checkpoint(pickling.load(path, skip_objects=True))
    except Exception:  # it is absent or damaged
        return False


def files_in(folder: Path) -> list[Path]:
    """The files in the `checkpoints/` of the run's `folder` that are named as a run names them, damaged or not."""
    return sorted(path for path in (folder / "checkpoints").glob("*") if _OWN_NAME.fullmatch(path.name))


def peek(folder: Path) -> State | None:
    """The newest readable checkpoint of the run in `folder`, or None if it has none. Nothing on disk is changed.

    The files are memory-mapped, so a tensor is read only if it is used. Only the header is verified.
    """
    return _newest_in(folder, _mapped)


def read_newest(folder: Path) -> State | None:
    """Like `peek`, but the whole checkpoint is read and verified."""
    return _newest_in(folder, read)


def _newest_in(folder: Path, load: Callable[[Path], State]) -> State | None:
    newest = None
    # last.pt comes first, which spares opening the numbered files that are older.
    for path in sorted(files_in(folder), key=lambda path: (path.name == "last.pt", path.name), reverse=True):
        number = path.stem.rpartition("-")[2]
        is_older = newest and number.isdecimal() and int(number) <= newest["step"]
        if is_older or (path.suffix == ".damaged" and not migrate.was_wrongly_set_aside(path)):
            continue
        try:
            state = load(path)
        except Exception:  # `Checkpoints` reports what is wrong with the file, if the run goes on to need it
            continue
        if newest is None or state["step"] > newest["step"]:
            newest = state
    return newest


def _mapped(path: Path) -> State:
    with zipfile.ZipFile(path) as archive:
        state = pickling.load(path)
        # Tensors are numbered in the order of the dict, in which the header's come before the model's.
        in_header = len(pickling.tensors_in(state.get("split")))
        for record in archive.infolist():
            name = record.filename.rpartition("/")[2]
            if name == "data.pkl" or (name.isdecimal() and int(name) < in_header):
                archive.read(record)  # which checks its sum
    return _in_todays_form(state, path)


def check_storable(state: State) -> None:
    """Refuse a state that could not be read back from a checkpoint, and name the entry. It copies no tensor."""
    pickling.to_storable(state)


def snapshot(state: State) -> State:
    """What is written for `state`: only tensors and plain data, and each tensor a copy on the CPU.

    A `state_dict` refers to the live weights, which the next step would change while they were being written.
    """

    def copied(value: Any, _place: pickling.Place) -> Any:
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

    storable, numpy_dtypes = pickling.to_storable(state)
    stored = pickling.map_entries(storable, copied) | {"format": FORMAT}
    if numpy_dtypes:
        stored[_NUMPY_DTYPES] = numpy_dtypes
    return stored


def _dump(state: State, file: BinaryIO) -> None:
    """`torch.save`, with the checksums that `parse` needs, even in a program that has turned them off."""
    users_choice = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(state, file)
    finally:
        torch.serialization.set_crc32_options(users_choice)


class Checkpoints:
    """A run's `checkpoints/` folder, for the one process that writes to it.

    The folder holds four kinds of file, where N is a step:

        last.pt          the newest checkpoint
        step-N.pt        the few before it, to fall back to if it is damaged
        best.pt          the one with the best validation result
        milestone-N.pt   those that are kept for good

    Each is a full state, but for any `frozen_weights`, and none is a link to another, so damage to one leaves the
    rest. A file is written under a temporary name and then renamed, so a run that is killed never leaves half of one.

    Args:
        folder: The folder, which is made if need be.
        keep_last: How many of the newest checkpoints to keep, counting `last.pt`.
        on_save: What the writing thread calls once a `save` is on disk.
        check_is_own: It is called around each write, and raises if the folder is no longer this run's.

    Attributes:
        damage: A message for each damaged file that was found, for the caller to report.
        last_step: The step in `last.pt`, once `newest` has looked.
    """

    def __init__(
        self,
        folder: Path,
        keep_last: int,
        on_save: Callable[[], None] = lambda: None,
        check_is_own: Callable[[], None] = lambda: None,
    ) -> None:
        self.folder = folder
        self.damage: list[str] = []
        self._keep_last = keep_last
        self._on_save = on_save
        self._check_is_own = check_is_own
        self._frozen_file: str | None = None  # its name, once it is known to be on this disk
        self.last_step: int | None = None
        self._writer = ThreadPoolExecutor(max_workers=1, thread_name_prefix="dtrain-checkpoint")
        self._pending: Future[None] | None = None
        self._held_best: State | None = None  # it is better than best.pt, and goes to disk with the next save
        self._rests_until = 0.0
        folder.mkdir(exist_ok=True)
        remove_unfinished(folder)

    def valid(self, name: str) -> Saved | None:
        """The file `name`, or None if it is absent or damaged. A damaged one is renamed to end in `.damaged`.

        Raises:
            UserError: If the file cannot be read, or is intact but cannot be loaded. Going on would replace it.
        """
        path = self.folder / name
        if not self.folder.exists() or name not in os.listdir(self.folder):
            return None
        try:
            return Saved(parse(read_bytes(path), path)["step"], path)
        except Damaged as error:
            self.damage.append(str(error))
            path.replace(path.with_suffix(".damaged"))
            return None

    def close(self) -> None:
        """End the writing thread, once it has done its work. A run that fails still keeps its best weights."""
        self._writer.shutdown()
        with suppress(UserError):  # the run's own error is the one to show
            self._write_held_best()

    def newest(self) -> Saved | None:
        """The valid checkpoint with the highest step, or None if there is none.

        That is usually `last.pt`. It is another if `last.pt` is damaged, or if the run was killed after writing
        `best.pt` or a milestone and before writing `last.pt`.
        """
        for path in self.folder.glob("*.damaged"):
            if _OWN_NAME.fullmatch(path.name) and migrate.was_wrongly_set_aside(path):
                path.rename(path.with_suffix(".pt"))

        newest = self.valid("last.pt")
        self.last_step = newest.step if newest else None

        best = self.valid("best.pt")
        if best and (newest is None or best.step > newest.step):
            newest = best
        # These have their step in their name, so only those that could be newer are read.
        for step, path in sorted(self._numbered("step") + self._numbered("milestone"), reverse=True):
            if newest is None or step > newest.step:
                newest = self.valid(path.name) or newest
        return newest

    def adopt(self, name: str, step: int, data: bytes) -> None:
        """Store, as the file `name`, the bytes of a checkpoint that came from another file or another node."""
        self._write(name, step, lambda file: file.write(data))

    def keep_frozen(self, state: State) -> None:
        """Write the frozen weights of the whole `state`, if it has any and this folder does not hold them yet."""
        if not state.get("frozen") or (self._frozen_file and (self.folder / self._frozen_file).exists()):
            return
        tensors = frozen_weights.taken_from(state)
        path = self.folder / frozen_weights.file_name(tensors)
        if frozen_weights.read(path) is None:
            with self._writing(path) as file:
                _dump(tensors, file)
        self._frozen_file = path.name

    def save(self, state: State, best: bool, milestone: bool) -> None:
        """Start to write `state` as `last.pt`, and also as `best.pt` or a milestone if asked.

        It returns once the state is copied, and a thread writes the copy while training goes on. If the writing
        fails, a later `check`, `wait` or `save` raises the error. A state that could not be read back is
        refused at once.
        """
        self.wait()  # so that copies do not pile up in memory
        began_at = time.monotonic()
        if best:
            self._held_best = None
        state = self._copy_of(state)
        size = sum(tensor.numel() * tensor.itemsize for tensor in pickling.tensors_in(state))
        self._rests_until = math.inf if size > _SMALL_BYTES else 0.0
        names = []
        if milestone:
            names.append(f"milestone-{state['step']:08}.pt")
        if best:
            names.append("best.pt")
        # last.pt comes last, so that the best checkpoint that it refers to is already on disk.
        names.append("last.pt")
        self._pending = self._writer.submit(self._write_state, state, names, began_at)

    @property
    def is_resting(self) -> bool:
        """Whether another save would come too soon for saving to stay a twentieth of the run's time."""
        return time.monotonic() < self._rests_until

    def hold_best(self, state: State) -> None:
        """Keep a copy of `state` in memory, which the next `save` writes as `best.pt` unless it is better itself.

        If the run is killed before that, it goes on from a checkpoint that is older than `state`, and finds it again.
        """
        self.wait()
        self._held_best = None  # first, so that there is room for the new one
        self._held_best = self._copy_of(state)

    def _copy_of(self, state: State) -> State:
        self.keep_frozen(state)
        return snapshot(frozen_weights.left_out(state, self._frozen_file))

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

    def _write_state(self, state: State, names: list[str], began_at: float) -> None:
        self._write_held_best()
        for name in names:
            self._write(name, state["step"], partial(_dump, state))
        self._on_save()
        if self.is_resting:
            self._rests_until = time.monotonic() + _REST * (time.monotonic() - began_at)

    def _write_held_best(self) -> None:
        best, self._held_best = self._held_best, None
        if best:
            self._write("best.pt", best["step"], partial(_dump, best))

    def _write(self, name: str, step: int, dump: Callable[[BinaryIO], object]) -> None:
        """Replace the file `name` with what `dump` writes, which is the checkpoint of `step`."""
        path = self.folder / name
        replaces_another_last = name == "last.pt" and self.last_step not in (None, step)
        with self._writing(path) as file:
            dump(file)
            if replaces_another_last:
                # A full disk may show only now, and the old last.pt must stay until the new one is safe.
                file.flush()
                os.fsync(file.fileno())
                self._check_is_own()
                self._keep_as_numbered(path)
        if name == "last.pt":
            self.last_step = step
            self._delete_oldest()

    @contextmanager
    def _writing(self, path: Path) -> Iterator[BinaryIO]:
        """`atomic`, in this run's folder only, and with the cure if it fails."""
        try:
            self._check_is_own()
            self.folder.mkdir(exist_ok=True)  # somebody may have deleted it to make room
            with atomic(path) as file:
                # If the folder is replaced after this check, the open file goes with it, and cannot be renamed.
                self._check_is_own()
                yield file
        except (OSError, RuntimeError) as error:
            self._check_is_own()
            # torch reports a failed write as a RuntimeError, raised while it handles the OSError.
            cause = error if isinstance(error, OSError) else error.__context__
            reason = getattr(cause, "strerror", None) or error
            raise UserError(
                f"Cannot write {path}: {reason}. The previous checkpoint is intact. "
                "Free some space, then run the same command to continue from it."
            ) from error

    def _keep_as_numbered(self, last: Path) -> None:
        """Give the outgoing `last.pt` the name `step-N.pt`."""
        numbered = self.folder / f"step-{self.last_step:08}.pt"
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
            if _OWN_NAME.fullmatch(path.name):
                found.append((int(path.stem.removeprefix(f"{kind}-")), path))
        return sorted(found, reverse=True)
