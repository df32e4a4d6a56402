"""The training loop: fetch, step, validate, report, save.

Every rank runs this same code. Each decision in it rests on the step counter or on something that was all-reduced,
so all ranks take the same branches, and meet in the same collectives.
"""

import time
from dataclasses import dataclass

import torch
from torch import nn

from dtrain.data.loading.prefetch import Batch, Prefetcher
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.engine import validation
from dtrain.engine.behaviour import Observer
from dtrain.engine.progress import Progress
from dtrain.engine.reporting import Reporter
from dtrain.engine.stopping import Coordinator, Flags
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError
from dtrain.runs.checkpoint import State
from dtrain.runs.folder import RunFolder
from dtrain.runs.plan import Plan

Scores = dict[str, float]
_FP16_HALVINGS = 16  # fp16's loss scale may overflow this often on its way down to 1


@dataclass(kw_only=True)
class Loop:
    """Every rank must call `run`. All methods but `fetch` hold collectives, so none is for one rank alone."""

    plan: Plan
    world: World
    trainer: Trainer
    progress: Progress
    train_stream: Prefetcher
    val_stream: Prefetcher | None
    folder: RunFolder
    reporter: Reporter
    coordinator: Coordinator
    watchdog: Watchdog
    observer: Observer | None
    checkpoint_header: State  # what every checkpoint of this start holds besides the state of training
    stop_reason: str | None = None
    _save_is_due: bool = False
    _first_step: int = 0

    def run(self) -> None:
        """Train until the run is finished, or until the ranks agree to stop."""
        self._first_step = self.progress.step
        self.trainer.warm_up_ddp(self.progress.step)
        # However short its time budget, each start takes a step.
        self._apply_flags(self.coordinator.all_reduce_flags(mind_time_budget=False))
        while not self.progress.is_finished and not self.stop_reason:
            # If a validation is pending, the last start took this step already, and stopped while validating.
            if not self.progress.validation_is_pending:
                batch, waited = self.fetch()
                self.step(batch, waited)
            scores = self.validate()
            is_best = bool(scores) and self.progress.update_best(scores["val"])
            self.report(scores)
            self.save(is_best)

    def fetch(self) -> tuple[Batch, float]:
        """This rank's part of the next global batch, and the seconds that it had to wait for it."""
        began = time.perf_counter()
        batch = self.train_stream.get(self.progress.step)
        waited = time.perf_counter() - began
        if self.progress.step == 0:
            self.reporter.show_samples(batch)
        return batch, waited

    def step(self, batch: Batch, waited: float) -> None:
        """One optimizer step, during which the ranks also agree on whether to stop or to save."""
        began_at = time.monotonic() - waited
        stragglers = self.reporter.stragglers  # None on one rank

        def before_backward() -> None:
            if stragglers:
                stragglers.note_end_of_forward()
            self.coordinator.send_flags(began_at, has_bad_samples=bool(batch.bad))

        if stragglers:
            stragglers.note_batch(len(batch.labels), len(self.trainer.micro_batch_rows), waited)
        result = self.trainer.step(batch, self.progress.step, before_backward)
        self.progress.count_step(result)

        flags = self.coordinator.receive_flags(began_at)
        self._apply_flags(flags)
        if flags.has_bad_samples:
            self.progress.bad_samples.add_from("train", [self.world.merge(batch.bad)])
        if self._report_is_due():
            self._stop_if_diverged()  # this waits for the device, so the window's time covers all its work

        self.progress.curves.add_seconds("speed/step_seconds", time.monotonic() - began_at)
        self.progress.curves.add_seconds("speed/data_wait_seconds", waited)
        self.reporter.trackers.advance(self.progress.step)

    def validate(self) -> dict[str, Scores]:
        """The scores under `val`, if a validation is due. With a moving average, `val_raw` has the trained weights'."""
        self.progress.validation_is_pending = False
        if self.val_stream is None or not self._validation_is_due():
            return {}
        models = {"val": self.trainer.model}
        if self.trainer.ema:
            models = {"val": self.trainer.ema.model, "val_raw": self.trainer.model}
        self.trainer.broadcast_buffers()
        try:
            return {name: self.evaluate(model, self.val_stream) for name, model in models.items()}
        except validation.Interrupted:
            self.progress.validation_is_pending = True
            return {}
        finally:
            self.trainer.set_training()

    def report(self, scores: dict[str, Scores]) -> None:
        """Average the curves over the ranks, and tell the trackers and the callbacks, if a report is due."""
        if self._report_is_due() and not self.progress.validation_is_pending:
            self.reporter.report(self.progress, self.trainer.lr(self.progress.step - 1), scores)

    def save(self, is_best: bool) -> None:
        """Write a checkpoint, if one is due."""
        self.folder.check()  # raises if the last write, which ran in the background, has failed
        is_milestone = self._every(self.plan.config.keep_every)
        is_last_chance = self.stop_reason or self.progress.is_finished
        if is_best or is_milestone or is_last_chance:
            self._write_checkpoint(is_best, is_milestone)
        elif self._periodic_save_is_due():
            self._stop_if_diverged()
            if self.progress.skips().in_a_row == 0:  # amid non-finite steps, the last checkpoint is the one to keep
                self._write_checkpoint(is_best=False, is_milestone=False)

    def _write_checkpoint(self, is_best: bool, is_milestone: bool) -> None:
        self.reporter.trackers.flush()  # a resume keeps the curves up to this step, so they must be on disk first
        self.trainer.broadcast_buffers()
        state = self.checkpoint_header | self.trainer.state_dict()
        state |= {"progress": self.progress.state_dict(), "step": self.progress.step}
        if self.observer:
            state |= self.observer.entries(self.progress.step)
        # All ranks hold the same state, so one copy is enough. Only a node that cannot see rank 0's disk keeps another.
        if self.world.rank == 0 or self.folder.needs_own_copy:
            self.folder.save(state, best=is_best, milestone=is_milestone)
        self.coordinator.note_save()

    def evaluate(self, model: nn.Module, stream: Prefetcher) -> Scores:
        """Every rank must call this. It scores `model` on a whole split, unless the ranks agree to stop first."""

        def should_stop() -> bool:
            # However short its time budget, a start finishes the validation that it was left, or none ever would.
            has_stepped = self.progress.step > self._first_step
            self._apply_flags(self.coordinator.all_reduce_flags(mind_time_budget=has_stepped))
            return self.stop_reason is not None

        batches = validation.run_model(
            model,
            stream,
            self.plan.task,
            self.world,
            dtype=self.trainer.dtype,
            bad_samples=self.progress.bad_samples,
            split="val" if stream is self.val_stream else "test",
            should_stop=should_stop,
        )
        with self.plan.own_modules.without_trace():  # a loss must not learn from held-out data
            self.plan.own_modules.modules.eval()
            return validation.score(batches, self.plan.metrics, len(stream.source), self.world)

    def _apply_flags(self, flags: Flags) -> None:
        """Take note of what the ranks have agreed. That they could agree also shows that none of them hangs."""
        self.stop_reason = self.stop_reason or flags.stop_reason
        self._save_is_due = flags.save_is_due
        self.watchdog.note_step()

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step % steps == 0

    def _is_last_step(self) -> bool:
        return self.progress.step == self.plan.total_steps

    def _validation_is_due(self) -> bool:
        interval = self.plan.config.val_every or self.plan.steps_per_epoch
        return self.val_stream is not None and (self._every(interval) or self._is_last_step())

    def _report_is_due(self) -> bool:
        is_regular = self._every(self.plan.config.log_every) or self._every(self.plan.steps_per_epoch)
        return is_regular or self._validation_is_due() or self._is_last_step()

    def _periodic_save_is_due(self) -> bool:
        by_steps = self._every(self.plan.steps_per_epoch) or self._every(self.plan.config.checkpoint_every)
        return by_steps or self._save_is_due

    def _stop_if_diverged(self) -> None:
        limit = self.plan.config.max_nonfinite
        if self.trainer.dtype == torch.float16:
            limit += _FP16_HALVINGS
        in_a_row = self.progress.skips().most_in_a_row
        if in_a_row >= limit:
            raise UserError(
                f"The loss or its gradient was not finite for {in_a_row} steps in a row (--max-nonfinite), by step "
                f"{self.progress.step}. They were skipped, and the last checkpoint is untouched. Try a lower --lr, "
                "a warm-up or --clip-grad; `dtrain replay` shows the batches."
            )
