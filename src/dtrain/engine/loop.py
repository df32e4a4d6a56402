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
from dtrain.engine.linear_probe import Batches, LinearProbe
from dtrain.engine.progress import Progress
from dtrain.engine.reporting import Reporter
from dtrain.engine.stopping import Coordinator, Interrupted
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError
from dtrain.runs.checkpoint import State
from dtrain.runs.folder import RunFolder
from dtrain.runs.plan import Plan

Scores = dict[str, float]
_FP16_HALVINGS = 16  # fp16's loss scale may overflow this often on its way down to 1


class _Stalled(Exception):
    """The ranks have waited long for a batch of validation, with steps that are not saved yet."""


@dataclass(kw_only=True)
class Loop:
    """Every rank must call `run`. All its methods hold collectives, so none is for one rank alone."""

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
    probe: LinearProbe | None = None
    _first_step: int = 0
    _has_unsaved_work: bool = False

    @property
    def stop_reason(self) -> str | None:
        """A signal's name or "the time budget", once the ranks have agreed to stop."""
        return self.coordinator.stop_reason

    def run(self) -> None:
        """Train until the run is finished, the ranks agree to stop, or the data cannot be read."""
        self._first_step = self.progress.step
        self._has_unsaved_work = not self.plan.is_continued
        if self.progress.step < self.plan.total_steps:
            self.trainer.warm_up_ddp(self.progress.step)
        try:
            if self.probe and self.progress.step == 0 and self.progress.validation_is_pending:
                self.fit_head(self.probe)
            while not self.progress.is_finished:
                # A validation is pending if the last start stopped in it, or if step 0 has a probe's weights to score.
                if not self.progress.validation_is_pending:
                    self.step()
                scores = self.validate()
                is_best = bool(scores) and self.progress.update_best(scores["val"])
                self.report(scores)
                self.save(is_best)
        except Interrupted:
            pass
        except Exception:
            # All ranks learn of these together. After any other error they may be anywhere, and a step half done.
            lacks_data = self.coordinator.flags.has_failed or self.progress.bad_samples.is_exceeded
            if lacks_data and self.progress.step > self._first_step:
                self.save_before_leaving()
            raise
        self.save_before_leaving()

    def fetch(self, stream: Prefetcher, step: int | None) -> Batch | None:
        """This rank's part of a batch, once all ranks have theirs. Here they also agree on whether to stop or save."""
        has_stepped = self.progress.step > self._first_step

        def save_meanwhile() -> None:  # a file system that never answers ends the job as a hang, which cannot save
            if has_stepped and self._has_unsaved_work and not self.folder.is_resting():
                if stream is self.val_stream:
                    raise _Stalled  # in a validation the model and the loss are not as training left them
                self._write_checkpoint()

        # However short its time budget, a start finishes the validation that it was left, and takes a step.
        batch = self.coordinator.fetch(stream, step, mind_time_budget=has_stepped, while_stalled=save_meanwhile)
        self.watchdog.note_step()  # no rank hangs, or they could not have agreed
        return batch

    def fit_head(self, probe: LinearProbe) -> None:
        """Step 0 of fine-tuning. If the ranks stop before it has been validated, the next start repeats it."""
        self.trainer.broadcast_buffers()
        probe.fit_head(self.train_stream.source, self._run_model, may_stop=lambda: self.fetch(self.train_stream, None))
        self.trainer.restart_average()
        self.trainer.set_training()

    def step(self) -> None:
        """One optimizer step, on the next global batch."""
        began_at = time.monotonic()
        batch = self.fetch(self.train_stream, self.progress.step)
        assert batch is not None  # in training, every rank has a part of every batch
        if self.coordinator.flags.has_bad_samples:  # one too many raises here, before the weights learn from a stand-in
            self.progress.bad_samples.add_from("train", [self.world.merge(batch.bad)])
        if self.progress.step == 0:
            self.reporter.show_samples(batch)

        stragglers = self.reporter.stragglers  # None on one rank
        if stragglers:
            stragglers.note_batch(len(batch.labels), len(self.trainer.micro_batch_rows), self.coordinator.waited)
        before_backward = stragglers.note_end_of_forward if stragglers else lambda: None
        self.progress.count_step(self.trainer.step(batch, self.progress.step, before_backward))

        if self._report_is_due():
            self._stop_if_diverged()  # this waits for the device, so the window's time covers all its work
        self.progress.curves.add_seconds("speed/step_seconds", time.monotonic() - began_at)
        self.progress.curves.add_seconds("speed/data_wait_seconds", self.coordinator.waited)
        self.reporter.trackers.advance(self.progress.step)
        self._has_unsaved_work = True

    def validate(self) -> dict[str, Scores]:
        """The scores under `val`, if a validation is due. With a moving average, `val_raw` has the trained weights'."""
        scores = {}
        if self.val_stream is not None and self._validation_is_due():
            self.progress.validation_is_pending = True  # if the ranks stop in it, the next start repeats it
            models = {"val": self.trainer.model}
            if self.trainer.ema:
                models = {"val": self.trainer.ema.model, "val_raw": self.trainer.model}
            self.trainer.broadcast_buffers()
            try:
                scores = {name: self.evaluate(model, self.val_stream, name) for name, model in models.items()}
            except _Stalled:
                self.trainer.set_training()
                self._write_checkpoint()
                return self.validate()
            finally:
                self.trainer.set_training()
            self._has_unsaved_work = True
        self.progress.validation_is_pending = False
        return scores

    def evaluate(self, model: nn.Module, stream: Prefetcher, name: str = "test") -> Scores:
        """Score `model` on a whole split, in the pass `name`. It raises `Interrupted` if the ranks stop first."""
        batches = self._run_model(model, stream, "val" if stream is self.val_stream else "test")
        batches = self.reporter.review.watch(name, stream, batches)
        neighbours = self.probe if self.probe and self.probe.reports_knn else None
        if neighbours:
            batches = neighbours.keeping_features(model, batches)
        with self.plan.own_modules.without_trace():  # a loss must not learn from held-out data
            self.plan.own_modules.modules.eval()
            scores = validation.score(batches, self.plan.metrics, len(stream.source), self.world)
        return scores | neighbours.knn_score(self.train_stream.source, self._run_model) if neighbours else scores

    def _run_model(self, model: nn.Module, stream: Prefetcher, split: str) -> Batches:
        return validation.run_model(
            model,
            stream,
            self.plan.task,
            self.world,
            dtype=self.trainer.dtype,
            bad_samples=self.progress.bad_samples,
            split=split,
            fetch=self.fetch,
        )

    def report(self, scores: dict[str, Scores]) -> None:
        """Average the curves over the ranks, and tell the trackers and the callbacks, if a report is due."""
        step = self.progress.step
        if scores or (step > 0 and self._report_is_due()):
            self.reporter.report(self.progress, self.trainer.learning_rates(step - 1) if step > 0 else {}, scores)

    def save(self, is_best: bool) -> None:
        """Write a checkpoint, if one is due."""
        self.folder.check()  # raises if the last write, which ran in the background, has failed
        if self.progress.is_finished or self._is_milestone():
            self._write_checkpoint(is_best)
        elif self._save_is_due(is_best):
            if is_best or self._steps_are_finite():  # or else the last checkpoint is the one to keep
                self._write_checkpoint(is_best)
        elif is_best:
            self.folder.hold_best(self._state())  # it goes to disk with the next checkpoint

    def save_before_leaving(self) -> None:
        """Save whatever is not saved yet, and wait until it is on disk."""
        self.watchdog.note_step()
        if self._has_unsaved_work:
            self._write_checkpoint()
        self.folder.wait()
        self.world.barrier()  # a launcher kills all ranks, the writer too, as soon as one of them fails

    def _write_checkpoint(self, is_best: bool = False) -> None:
        state = self._state()
        # All ranks hold the same state, so one copy is enough. Only a node that cannot see rank 0's disk keeps another.
        if self.world.rank == 0 or self.folder.needs_own_copy:
            self.folder.save(state, best=is_best, milestone=self._is_milestone())
        self.coordinator.note_save()
        self._has_unsaved_work = False

    def _state(self) -> State:
        self.reporter.trackers.flush()  # a resume keeps the curves up to this step, so they must be on disk first
        self.trainer.broadcast_buffers()
        state = self.checkpoint_header | self.trainer.state_dict(is_saved_here=self.folder.kept_here)
        state |= {"progress": self.progress.state_dict(), "step": self.progress.step}
        if self.observer:
            state |= self.observer.entries(self.progress.step)
        return state

    def _every(self, steps: int | None) -> bool:
        return steps is not None and self.progress.step % steps == 0

    def _is_milestone(self) -> bool:
        return self.progress.step > 0 and self._every(self.plan.config.keep_every)

    def _is_last_step(self) -> bool:
        return self.progress.step == self.plan.total_steps

    def _validation_is_due(self) -> bool:
        interval = self.plan.config.val_every or self.plan.steps_per_epoch
        return self.val_stream is not None and (self._every(interval) or self._is_last_step())

    def _report_is_due(self) -> bool:
        is_regular = self._every(self.plan.config.log_every) or self._every(self.plan.steps_per_epoch)
        return is_regular or self._validation_is_due() or self._is_last_step()

    def _save_is_due(self, is_best: bool) -> bool:
        if self._every(self.plan.config.checkpoint_every) or self.coordinator.flags.save_is_due:
            return True
        # A large model would spend most of a run of short epochs on saving, so these two wait their turn.
        return (is_best or self._every(self.plan.steps_per_epoch)) and not self.folder.is_resting()

    def _steps_are_finite(self) -> bool:
        self._stop_if_diverged()
        return self.progress.skips().in_a_row == 0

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
