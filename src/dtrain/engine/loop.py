"""The step loop."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.engine.progress import Progress
from dtrain.engine.step import Trainer
from dtrain.engine.validation import Interrupted, evaluate, outputs
from dtrain.errors import UserError
from dtrain.runs.folder import RunFolder
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log
from dtrain.runtime.pictures import denormalised
from dtrain.runtime.signals import StopFlag
from dtrain.trackers import Reporter

TIME_BUDGET = "the time budget"
_OUT_OF_TIME = 1000  # above every signal's number
_FP16_HALVINGS = 16  # the loss scale may overflow this often on its way down to 1
_SAMPLES_SHOWN = 32


@dataclass
class Loop:
    plan: Plan
    world: World
    trainer: Trainer
    progress: Progress
    train: Prefetcher
    val: Prefetcher | None
    folder: RunFolder
    reporter: Reporter
    watchdog: Watchdog
    flag: StopFlag
    deadline: float  # of the time budget, on the monotonic clock
    header: dict[str, Any]  # what every checkpoint of this start carries
    after_step: Callable[[], object]
    stopped_by: str | None = None
    _save_is_due: bool = False
    _saved_at: float = field(default_factory=time.monotonic)
    _data_waits: int = 0

    def run(self) -> None:
        progress = self.progress
        self.stopping(mind_budget=False)
        if progress.unreported:
            self._after_step()
        while not progress.is_finished(self.plan) and not self.stopped_by:
            began = time.perf_counter()
            batch = self.train.get(progress.step)
            fetched = time.perf_counter()
            if progress.step == 0:
                self._show(batch)
            progress.add(self.trainer.step(batch, progress.step), len(batch.labels))
            self.stopping(batch.bad)
            if self._report_is_due():
                progress.skips()  # waits for the device, so that the window's time covers all its work
            progress.add_times(time.perf_counter() - began, fetched - began)
            self._after_step()

    def _after_step(self) -> None:
        """Validate, report and save, as each is due."""
        config, progress = self.plan.config, self.progress
        self.reporter.advance(progress.step)
        self.after_step()
        self.folder.check()
        improved = progress.unreported = False
        if self._report_is_due():
            self._check_finite()
            try:
                improved = self._report(self._validate() if self._validation_is_due() else {})
            except Interrupted:
                progress.unreported = True
        milestone = self._every(config.keep_every)
        if improved or milestone or self.stopped_by or progress.is_finished(self.plan):
            self._save(improved, milestone)
        elif self._save_is_due or self._every(self.plan.steps_per_epoch) or self._every(config.checkpoint_every):  # noqa: SIM102
            if not self._check_finite():  # amid non-finite steps, the last checkpoint is the one to keep
                self._save(False, False)

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step % steps == 0

    def _validation_is_due(self) -> bool:
        due = self._every(self.plan.config.val_every or self.plan.steps_per_epoch)
        return self.val is not None and (due or self.progress.step == self.plan.total_steps)

    def _report_is_due(self) -> bool:
        regular = self._every(self.plan.config.log_every) or self._every(self.plan.steps_per_epoch)
        return regular or self._validation_is_due() or self.progress.step == self.plan.total_steps

    def stopping(self, bad: dict[str, str] | None = None, mind_budget: bool = True) -> bool:
        """Agree with the other ranks on what any of them has noticed. It runs on the host, beside the device."""
        config, now = self.plan.config, time.monotonic()
        self.watchdog.expect_progress(config.hang_timeout)
        reason = self.flag.signal_number or _OUT_OF_TIME * (mind_budget and now > self.deadline)
        stale = 0 < config.checkpoint_interval < now - self._saved_at
        reason, save_is_due, any_bad = self.world.all_reduce_max(reason, stale, bool(bad))
        self._save_is_due = bool(save_is_due)
        if any_bad:
            self.progress.bad.add(self.world.all_gather(bad or {}))
        if reason and not self.stopped_by:
            self.stopped_by = TIME_BUDGET if reason == _OUT_OF_TIME else signal.Signals(reason).name
        return self.stopped_by is not None

    def score(self, model: nn.Module, stream: Prefetcher) -> dict[str, float]:
        batches = outputs(model, stream, self.world, self.trainer.dtype, self.progress.bad, self.stopping)
        return evaluate(batches, self.plan.scorer)

    def _validate(self) -> dict[str, dict[str, float]]:
        assert self.val is not None
        trainer = self.trainer
        trainer.broadcast_buffers()
        models = {"val": trainer.ema.model, "val_raw": trainer.model} if trainer.ema else {"val": trainer.model}
        results = {name: self.score(model, self.val) for name, model in models.items()}
        trainer.set_training()
        return results

    def _report(self, results: dict[str, dict[str, float]]) -> bool:
        config, progress = self.plan.config, self.progress
        improved = bool(results) and progress.update_best(results["val"], config.best_by or "")
        values, averages = progress.close_window(self._every(self.plan.steps_per_epoch))
        del averages["train/grad_norm"]
        seconds = values["speed/step_seconds"]
        values |= {
            "train/lr": self.trainer.lr(progress.step - 1),
            "train/skipped_steps": progress.skips()[0],
            "speed/images_per_second": config.batch_size / seconds,
            "speed/data_wait_share": values["speed/data_wait_seconds"] / seconds,
        }
        values |= {f"{name}/{key}": value for name, result in results.items() for key, value in result.items()}
        self.reporter.report(progress.step, values, averages)
        self.reporter.summarise(**progress.summary(self.plan), step_seconds=averages["speed/step_seconds"])
        self._mind_data_wait(values["speed/data_wait_share"])
        return improved

    def _mind_data_wait(self, share: float) -> None:
        """Said once, and only on the second such report in a row: the first batches are always slow."""
        if self._data_waits < 2:
            self._data_waits = self._data_waits + 1 if share > 0.1 else 0
            if self._data_waits == 2:
                log.warning(
                    f"Training waits for data {share:.0%} of the time. `dtrain doctor` with the same flags says why."
                )

    def _check_finite(self) -> int:
        """The number of non-finite steps that have just come in a row, unless there were too many."""
        _, streak, longest = self.progress.skips()
        if longest >= self.plan.config.max_nonfinite + _FP16_HALVINGS * (self.trainer.dtype == torch.float16):
            raise UserError(
                f"The loss or its gradient was not finite for {longest} steps in a row (--max-nonfinite), by step "
                f"{self.progress.step}. They were skipped, and the last checkpoint is untouched. Try a lower --lr, "
                "a warm-up or --clip-grad; `dtrain replay` shows the batches."
            )
        return streak

    def _save(self, best: bool, milestone: bool) -> None:
        self.reporter.flush()  # a resume keeps the curves up to this step, so they must be on disk first
        self.trainer.broadcast_buffers()
        state = self.header | self.trainer.state_dict() | {"progress": self.progress.state_dict()}
        self.folder.save(state | {"step": self.progress.step}, best, milestone)
        self._saved_at, self._save_is_due = time.monotonic(), False

    def _show(self, batch: Batch) -> None:
        config, names = self.plan.config, self.plan.splits.class_names
        captions = [names[label] if names else f"{label:.4g}" for label in batch.labels[:_SAMPLES_SHOWN].tolist()]
        self.reporter.samples(
            denormalised(batch.images[:_SAMPLES_SHOWN], config.mean or (), config.std or ()), captions
        )
