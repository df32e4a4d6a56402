"""Checkpoint files: written whole and in the background, verified when read, and never unpickled freely."""

import io
import os
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from dtrain.errors import UserError
from dtrain.runtime.files import atomic, remove_unfinished

FORMAT = 1
State = dict[str, Any]


class Damaged(UserError):
    pass


class Saved(NamedTuple):
    step: int
    data: bytes


def parse(data: bytes, name: object) -> State:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if archive.testzip():  # torch.load would not notice a flipped byte
                raise ValueError("a checksum is wrong")
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        version, _, _ = int(state["format"]), state["step"], state["model"]
    except MemoryError:
        raise
    except Exception as error:
        raise Damaged(f"{name} is damaged, or is not a dtrain checkpoint ({str(error)[:60].strip()})") from None
    if version > FORMAT:
        raise UserError(f"{name} has format {version}, and this dtrain reads up to {FORMAT}. Upgrade dtrain.")
    return state


def read(path: Path) -> State:
    try:
        return parse(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read the checkpoint {path}: {error.strerror}. Check the path.") from None


def snapshot(value: Any) -> Any:
    """A copy on the host, which training can no longer change."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Mapping):
        return {key: snapshot(item) for key, item in value.items()}
    return type(value)(map(snapshot, value)) if type(value) in (list, tuple) else value


class Checkpoints:
    """One folder: `last.pt`, its predecessors `step-N.pt`, `best.pt` and `milestone-N.pt`.

    Each is a full state, and none is a link to another, so that damage to one leaves the rest.
    """

    def __init__(self, folder: Path, keep_last: int) -> None:
        self.folder, self._keep_last = folder, keep_last
        self.damage: list[str] = []
        self._last_step: int | None = None
        self._writer = ThreadPoolExecutor(1, "dtrain-checkpoint")
        self._pending: Future[None] | None = None
        folder.mkdir(exist_ok=True)
        remove_unfinished(folder)

    def _numbered(self, kind: str) -> list[tuple[int, Path]]:
        named = ((path.stem.partition("-")[2], path) for path in self.folder.glob(f"{kind}-*.pt"))
        return sorted(((int(number), path) for number, path in named if number.isdecimal()), reverse=True)

    def valid(self, name: str) -> Saved | None:
        """The file, if it is there and whole. A damaged one is set aside."""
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
        last = self.valid("last.pt")
        self._last_step = last.step if last else None
        found = max(filter(None, (last, self.valid("best.pt"))), key=lambda saved: saved.step, default=None)
        for step, path in sorted(self._numbered("step") + self._numbered("milestone"), reverse=True):
            if found is None or step > found.step:
                found = self.valid(path.name) or found
        return found

    def adopt(self, saved: Saved, name: str) -> None:
        """Keep a checkpoint that came from another file or node under `name`."""
        if name != "last.pt" or saved.step != self._last_step:
            self._write(name, saved.step, lambda file: file.write(saved.data))

    def save(self, state: State, best: bool, milestone: bool) -> None:
        """Returns once the state is copied. An error comes out of a later `check` or `wait`."""
        self.wait()
        state = snapshot(state) | {"format": FORMAT}
        # last.pt goes last: whatever it refers to is then on disk already.
        names = [f"milestone-{state['step']:08}.pt"] * milestone + ["best.pt"] * best + ["last.pt"]

        def write_all() -> None:
            for name in names:
                self._write(name, state["step"], lambda file: torch.save(state, file))

        self._pending = self._writer.submit(write_all)

    def _write(self, name: str, step: int, dump: Callable[[BinaryIO], object]) -> None:
        path = self.folder / name
        try:
            with atomic(path) as file:
                dump(file)
                if name == "last.pt" and self._last_step not in (None, step):
                    file.flush()
                    os.fsync(file.fileno())
                    self._retire(path)
        except (OSError, RuntimeError) as error:  # torch reports a failed write as a RuntimeError
            cause = error if isinstance(error, OSError) else error.__context__
            raise UserError(
                f"Cannot write {path}: {getattr(cause, 'strerror', None) or error}. The previous checkpoint is "
                "intact. Free some space, then run the same command to continue from it."
            ) from error
        if name == "last.pt":
            self._last_step = step
            for _, old in self._numbered("step")[self._keep_last - 1 :]:
                old.unlink(missing_ok=True)

    def _retire(self, last: Path) -> None:
        older = self.folder / f"step-{self._last_step:08}.pt"
        try:
            os.link(last, older)  # so that there is a last.pt at every moment
        except OSError:
            with suppress(FileNotFoundError):
                last.replace(older)

    def check(self) -> None:
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()
