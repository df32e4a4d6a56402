"""One start of a run: claim its folder, take up its checkpoint, train, and test the best weights.

A run that is preempted twice has three starts. Each is a new process, which knows only its config and the folder.
"""

import math
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from dtrain.commands import announce
from dtrain.config.recipes import stored, to_toml
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.engine.behaviour import Observer
from dtrain.engine.linear_probe import LinearProbe
from dtrain.engine.loop import Loop, Scores
from dtrain.engine.progress import Progress
from dtrain.engine.reporting import Reporter
from dtrain.engine.stopping import Coordinator, Interrupted
from dtrain.engine.trainer import Trainer
from dtrain.errors import UserError
from dtrain.runs import checkpoint, provenance
from dtrain.runs.checkpoint import State
from dtrain.runs.folder import RunFolder
from dtrain.runs.plan import Plan
from dtrain.runs.run_files import SummaryFile
from dtrain.runs.settings import command_key
from dtrain.runs.split import note_unreadable
from dtrain.runs.trained import checkpoint_in
from dtrain.runtime.files import output
from dtrain.runtime.logs import LogFile, log
from dtrain.runtime.seeding import digest
from dtrain.trackers import Tracker, Trackers
from dtrain.trackers.console import Console
from dtrain.trackers.metrics_file import MetricsFile
from dtrain.trackers.tensorboard import TensorBoard

Summary = dict[str, Any]


class Start:
    """Every rank must build one, and call its methods in their order. Whatever it opens is closed by `cleanup`.

    Args:
        plan: The run.
        trainer: Its model and optimizer.
        header: What its checkpoints say about it, from `describe_run`.
        folder: Its folder, which is locked here.
        description: This start's command, versions, hosts and devices.
        world: The ranks.
        cleanup: What closes the folder, the streams and the trackers.
    """

    def __init__(
        self,
        plan: Plan,
        trainer: Trainer,
        header: State,
        folder: Path,
        description: dict[str, Any],
        world: World,
        cleanup: ExitStack,
    ) -> None:
        self._plan = plan
        self._trainer = trainer
        self._description = description | {"command_key": command_key(header["given"], header["recipe"])}
        self._description["micro_batch_size"] = trainer.micro_batch_size
        self._world = world
        self._cleanup = cleanup
        checkpoint.check_storable(trainer.state_dict(is_saved_here=False))
        self._observer = Observer(plan, world) if plan.has_own_code else None
        self._probe = LinearProbe(plan, world) if plan.fits_head else None
        trainer.set_training()
        self._header = header | {
            "platform": provenance.platform_of(description),
            "numerics": provenance.numerics(self._description, plan.config, trainer.dtype),
        }
        self.progress = Progress(plan, world)
        self.folder = cleanup.enter_context(closing(RunFolder(folder, world, plan.config.keep_last)))
        self._earlier_starts: list[dict[str, Any]] = []

    def restore(self) -> Summary | None:
        """Take up the folder's newest checkpoint, or `--resume-from`. Returns the summary of a run that is finished."""
        plan, progress = self._plan, self.progress
        earlier = self.folder.summary()
        is_restart = self._world.any(provenance.is_automatic_restart(self._description, earlier.get("starts", [])))
        if plan.config.fresh and not plan.is_continued and not is_restart:
            self.folder.move_aside()
            earlier = {}
        self._earlier_starts = earlier.get("starts", [])
        provenance.note_taken_up([*self._earlier_starts, self._description])

        state = self.folder.restore()
        if (state and state["id"]) != (self._header["id"] if plan.is_continued else None):
            raise UserError(f"Another command has just changed the run in {self.folder.path}. Run this one again.")
        if state is None:
            if plan.config.resume_from:
                self._branch(plan.config.resume_from)
            else:  # step 0 is the probe, or the pretrained head that it leaves alone, and competes for best.pt
                progress.validation_is_pending = bool(plan.config.probe)
            return None

        self._trainer.load_state_dict(state)
        progress.load_state_dict(state["progress"])
        if progress.is_finished and earlier.get("status") == "finished" and earlier.get("step") == progress.step:
            best = self._stored_best()
            if progress.best and not best and progress.best["step"] != progress.step:
                raise UserError(
                    f"The run in {self.folder.path} has finished, but its best.pt is missing or damaged. Restore it, "
                    "or train again with --fresh. Other commands take last.pt by its path."
                )
            log.info("This run has already finished. --fresh trains it again.")
            self._trainer.load_for_evaluation(best)
            return earlier
        announce.resuming(progress.step, state["numerics"], self._header["numerics"])
        return None

    def _branch(self, origin: str) -> None:
        state = checkpoint.read(checkpoint_in(origin, "last.pt"))
        if state["step"] >= self._plan.total_steps:
            raise UserError(
                f"--resume-from is at step {state['step']}, and this run has {self._plan.total_steps}. "
                "Raise --epochs or --steps."
            )
        self._trainer.branch_from(state)
        self.progress.step = state["step"]
        log.info(f"Branching from {origin} at step {state['step']}.")

    def open_loop(self, watchdog: Watchdog, coordinator: Coordinator, log_file: LogFile) -> Loop:
        """Start the loader's workers and the trackers, and print the lines that open a run."""
        plan = self._plan
        if self.folder.kept_here:
            self.progress.bad_samples.on_found = partial(note_unreadable, self.folder.path, self._header["split"])
        train_stream = self._train_stream()
        val_stream = self._eval_stream("val")
        reporter = self._open_reporter(log_file)
        watchdog.on_failure = reporter.summary.record_failure
        announce.beginning(plan, self._world, self._trainer, self.folder.path)
        log.info(f"Cache: {train_stream.cache}")
        loop = Loop(
            plan=plan,
            world=self._world,
            trainer=self._trainer,
            progress=self.progress,
            train_stream=train_stream,
            val_stream=val_stream,
            folder=self.folder,
            reporter=reporter,
            coordinator=coordinator,
            watchdog=watchdog,
            observer=self._observer,
            probe=self._probe,
            checkpoint_header=self._header,
        )
        if self.progress.best and self.progress.best["step"] == self.progress.step and not self._stored_best():
            loop.save(is_best=True)  # best.pt is lost, but these are its weights
        return loop

    def conclude(self, loop: Loop) -> Summary:
        """Wait for the last checkpoint, test the best weights if the run has finished, and return its summary."""
        self.folder.wait()
        loop.watchdog.is_preparing = True  # the run is saved, and building the test set's cache may take long
        outcome = self._outcome(loop)
        loop.watchdog.is_preparing = False
        summary = self.progress.summary() | outcome
        loop.reporter.trackers.log_status(summary["status"])
        loop.reporter.trackers.flush()
        loop.reporter.summary.update(**summary)
        return summary

    def _outcome(self, loop: Loop) -> Summary:
        """Score the test set if training has finished. Returns the fields of the summary that say how the run ended."""
        progress = self.progress
        if progress.is_finished:
            if progress.step < self._plan.total_steps:
                log.info(f"Stopping early: no gain in {progress.stalls} validations.")
            try:
                test = self._test(loop)
            except Interrupted:
                pass
            else:
                by_tag = {f"test/{name}": value for name, value in (test or {}).items()}
                loop.reporter.trackers.log_test_scores(by_tag, progress.step)
                final = {"best": progress.best, "test": test}
                intervals = loop.reporter.review.conclude(final, loop.reporter.trackers, progress.step)
                return {"status": "finished", "test": test, "intervals": intervals}
        return {"status": "interrupted", "test": None, "stopped_by": loop.stop_reason}

    def _stored_best(self) -> State | None:
        """`best.pt`, if it holds the weights that the run has recorded as its best."""
        best, recorded = self.folder.best(), self.progress.best
        return best if best and recorded and best["step"] == recorded["step"] else None

    def _final_weights(self, loop: Loop) -> State | None:
        """The checkpoint that the run ends with, or None without validation. The summary's `best` is always of it."""
        progress = self.progress
        best = self._stored_best()
        if progress.best and not best:
            log.warning("best.pt is missing or damaged. The last weights take its place, as `best` and for `test`.")
            if progress.take_last_as_best():
                loop.save(is_best=True)
            best = self._stored_best()
        if progress.val and not best:
            key = self._plan.best_by.key if math.isfinite(progress.val["loss"]) else "loss"
            cure = "Try a lower --lr, a warm-up or --clip-grad, or --precision fp32"
            raise UserError(
                f"The run has failed: it has no weights whose val/{key} is finite. "
                f"{cure if key == 'loss' else 'Check the validation set, or give another --best-by'}."
            )
        return best

    def _test(self, loop: Loop) -> Scores | None:
        best = self._final_weights(loop)
        self._trainer.load_for_evaluation(best)
        if best and loop.val_stream and loop.reporter.review.lacks_best(best["step"], loop.val_stream):
            loop.evaluate(self._trainer.model, loop.val_stream, "best")
        splits = self._plan.dataset.splits
        if best and splits.get("test") is splits["val"]:
            scores = best["progress"]["val"]
            if scores.keys() >= set(self._plan.metrics.known_keys()):  # it has been scored with these weights already
                return scores
        stream = self._eval_stream("test")
        return loop.evaluate(self._trainer.model, stream) if stream else None

    def _train_stream(self) -> Prefetcher:
        plan = self._plan
        stream = streams.train_stream(
            plan.dataset.splits["train"],
            plan.config,
            self._world,
            plan.task,
            transform=plan.parts.transform,
            start=self.progress.step,
            stop=plan.total_steps,
            forgiving=True,  # so that all ranks learn of an unreadable image, and stop together
        )
        return self._cleanup.enter_context(closing(stream))

    def _eval_stream(self, split: str) -> Prefetcher | None:
        plan = self._plan
        if split not in plan.dataset.splits:
            return None
        source = plan.dataset.splits[split]
        stream = streams.eval_stream(
            source,
            plan.config,
            self._world,
            plan.task,
            transform=plan.parts.eval_transform,
            is_repeated=split == "val",
            forgiving=True,
        )
        self._cleanup.enter_context(closing(stream))
        if stream.sampler.steps and not stream.source.is_fetched:
            stream.loader.start(0)  # so that even the first validation begins at once
        return stream

    def _open_reporter(self, log_file: LogFile) -> Reporter:
        """From here on the folder says that the run is going."""
        plan, progress = self._plan, self.progress
        fields = {
            "status": "running",
            **progress.summary(),
            "test": None,
            "error": None,
            "best_by": plan.best_by.key,
            "best_mode": "max" if plan.best_by.higher_is_better else "min",
            "total_steps": plan.total_steps,
            "steps_per_epoch": plan.steps_per_epoch,
            "starts": [*self._earlier_starts, self._description | {"step": progress.step}],
        }
        path = self.folder.path
        if not self.folder.kept_here:
            log_file.write_to(None)
            return Reporter(plan, self._world, path, Trackers(), SummaryFile(None, fields))

        self.folder.check_is_own()  # a cache may have taken long to build
        summary = SummaryFile(path, fields, self.folder.check_is_own)
        log_file.write_to(path / "log.txt")
        with output(path / "config.toml") as file:
            file.write(to_toml(plan.config).encode(errors="replace"))
        trackers = self._cleanup.enter_context(closing(Trackers(self._trackers())))
        if not plan.is_continued:
            trackers.log_config(to_toml(plan.config), stored(plan.config), progress.step)
        return Reporter(plan, self._world, path, trackers, summary)

    def _trackers(self) -> list[Tracker]:
        plan, progress, path = self._plan, self.progress, self.folder.path
        first_step = 0  # the first that this start may report
        if plan.is_continued:
            first_step = progress.step if progress.validation_is_pending else progress.step + 1
        metrics_file = MetricsFile(path / "metrics.jsonl", first_step)
        trackers = [
            metrics_file,
            TensorBoard(path / "tensorboard", first_step),
            Console(progress.step, plan.total_steps, plan.steps_per_epoch, plan.hidden_scores),
        ]
        if plan.config.profile and self._world.rank == 0:
            from dtrain.trackers.profiler import Profiler

            trackers.append(Profiler(path / "profile" / "trace.json"))
        if plan.config.tracker and self._world.rank == 0:
            from dtrain.trackers.mirror import Mirror, TrackedRun
            from dtrain.trackers.services import SERVICES

            tracked = TrackedRun(self._tracking_id(), path.absolute(), stored(plan.config))
            for name in dict.fromkeys(plan.config.tracker):
                trackers.append(Mirror(SERVICES[name](tracked), metrics_file.reports()))
        return trackers

    def _tracking_id(self) -> str:
        """It is the same at each start of this run, and another if the same command is trained anew."""
        first_start, *_ = *self._earlier_starts, self._description
        return digest(self._header["id"], first_start.get("id", first_start["time"]))[:16]
