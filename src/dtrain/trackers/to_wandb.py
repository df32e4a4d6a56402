"""`--tracker wandb`: Weights & Biases. The run is one of dtrain's own, beside any that the caller has open."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from dtrain.errors import UserError
from dtrain.runtime.files import atomic
from dtrain.runtime.logs import log
from dtrain.trackers.mirror import PATIENCE_SECONDS, Service

_EXIT_CODES = {"finished": 0, "interrupted": 255, "failed": 1}  # W&B takes 255 for a run that was stopped


class WeightsAndBiases(Service):
    name = "wandb"
    _tracked: Any = None

    def connect(self) -> int:
        import wandb

        if self._tracked:
            with suppress(Exception):  # it has failed already, but still holds the id
                self.disconnect("failed")
        from_the_user = wandb.setup().settings
        # Left to itself, `init` would ask for a key on the terminal, under the progress bar.
        needs_login = wandb.run is None and from_the_user.mode in ("online", "run", "shared")
        if needs_login and not wandb.login(prompt=False):
            raise UserError("Nobody is logged in. Run `wandb login`, or set WANDB_MODE=offline")
        self._tracked = wandb.init(
            id=self.run.id,
            resume="allow",
            reinit="create_new",
            project=from_the_user.project or "dtrain",
            name=from_the_user.run_name or self.run.folder.name,
            dir=os.environ.get("WANDB_DIR") or self.run.folder,
            settings=wandb.Settings(
                console="off",
                silent=True,
                x_disable_meta=True,  # it holds the command line, and so any credentials in a URL
                finish_timeout=PATIENCE_SECONDS,
            ),
        )
        self._tracked.config.update(dict(self.run.settings), allow_val_change=True)
        log.info(f"W&B: {self._tracked.url or Path(self._tracked.dir).parent}")
        if not self._tracked.offline:
            return self._tracked.step - 1  # W&B gives the step that comes next
        with suppress(OSError, ValueError):
            return int(self._note.read_text())
        return -1

    @property
    def _note(self) -> Path:
        """Offline there is no server to ask, so this file has the last step that was sent."""
        return self.run.folder / f".wandb-{self.run.id}"

    def send_report(self, step: int, values: Mapping[str, float]) -> None:
        if self._tracked.offline:
            with atomic(self._note) as file:
                file.write(str(step).encode())
        self._tracked.log(dict(values), step=step, commit=True)

    def send_test_scores(self, values: Mapping[str, float], step: int) -> None:
        self._tracked.summary.update(dict(values))  # the history's row for this step is closed

    def send_picture(self, tag: str, picture: Image.Image, step: int) -> None:
        import wandb

        was_sent_offline = self._tracked.offline and self._note.exists()
        if step == self._tracked.step == 0 and not was_sent_offline:
            self._tracked.log({tag: wandb.Image(picture)}, step=step)
        else:  # the history's row for this step is closed
            self._tracked.summary.update({tag: wandb.Image(picture)})

    def disconnect(self, status: str) -> None:
        tracked, self._tracked = self._tracked, None
        tracked.finish(_EXIT_CODES[status])
