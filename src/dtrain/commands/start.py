"""One start of a run: claim its folder, take up its checkpoint, train, and test the best weights.

A run that is preempted twice has three starts. Each is a new process, which knows only its config and the folder.
"""

from contextlib import ExitStack, closing
from typing import Any

from dtrain.commands import announce
from dtrain.config.recipes import stored, to_toml
from dtrain.config.values import flag
from dtrain.data.loading import streams
from dtrain.data.loading.fetch_estimate import announce_fetching
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.engine.loop import Loop, Scores
from dtrain.engine.progress import Progress
from dtrain.engine.reporting import Reporter
from dtrain.engine.stopping import Coordinator
from dtrain.engine.trainer import Trainer
from dtrain.engine.validation import Interrupted
from dtrain.errors import UserError
from dtrain.runs import checkpoint, provenance
from dtrain.runs.checkpoint import State
from dtrain.runs.comparison import Run, say_what_is_not_compared
from dtrain.runs.folder import RunFolder
from dtrain.runs.identity import run_id
from dtrain.runs.summary import SummaryFile
from dtrain.runs.trained import checkpoint_in
from dtrain.runtime.files import output
from dtrain.runtime.logs import LogFile, log
from dtrain.runtime.seeding import digest
from dtrain.trackers import Tracker, Trackers
from dtrain.trackers.console import Console
from dtrain.trackers.metrics_file import MetricsFile
from dtrain.trackers.mirror import Mirror, TrackedRun
from dtrain.trackers.profiler import Profiler
from dtrain.trackers.services import SERVICES
from dtrain.trackers.tensorboard import TensorBoard

Summary = dict[str, Any]


class Start:
    """Every rank must build one, call `restore`, and then `train`. Whatever it opens is closed by `cleanup`."""

    def __init__(self, run: Run, description: dict[str, Any], world: World, cleanup: ExitStack) -> None:
        """`description` is this start's entry in `summary.json`: its command, versions, hosts and devices."""
        self._run = run
        self._plan = plan = run.plan
        self._description = description
        self._world = world
        self._cleanup = cleanup
        self._trainer = Trainer(plan, world)  # it tries the model, so a mistake shows before the folder is touched
        checkpoint.check_storable(self._trainer.state_dict())
        self.progress = Progress(plan, world)
        self._numerics = provenance.numerics(description, plan.config, self._trainer.dtype)
        self.folder = cleanup.enter_context(closing(RunFolder(run.folder, world, plan.config.keep_last)))
        self._earlier_starts: list[dict[str, Any]] = []
        self._identity_header: State = {}  # what each checkpoint says about the run's identity and its parents
        self._is_resuming = False

    def restore(self) -> Summary | None:
        """Take up the folder's newest checkpoint, or `--resume-from`. Returns the summary of a run that is finished."""
        config, progress = self._plan.config, self.progress
        earlier = self.folder.summary()
        is_restart = provenance.is_automatic_restart(self._description, earlier.get("starts", []))
        if config.fresh and not self._world.any(is_restart):
            self.folder.move_aside()
            earlier = {}
        self._earlier_starts = earlier.get("starts", [])

        state = self.folder.restore()
        if state:
            self._run.check_continues(state, earlier)
        say_what_is_not_compared(self._run)
        if state is None:
            self._identity_header = self._run.new_header(self._world)
            if config.resume_from:
                self._branch(config.resume_from)
            return None

        self._identity_header = self._run.continued_header(state)
        for setting in self._run.outdated_parents(state, earlier):
            log.info(f"{flag(setting)} has changed or gone since this run began, and the run goes on without it.")
        self._trainer.load_state_dict(state)
        progress.load_state_dict(state["progress"])
        if progress.is_finished and earlier.get("status") == "finished" and earlier.get("step") == progress.step:
            announce.already_finished(self._plan, earlier, self.folder.path)
            self._trainer.load_for_evaluation(self.folder.best())
            self._run.warn_of_other_initial_weights(state)
            return earlier
        self._run.warn_of_other_initial_weights(state)
        self._is_resuming = True
        announce.resuming(progress.step, state["numerics"], self._numerics)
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

    def train(self, watchdog: Watchdog, coordinator: Coordinator, log_file: LogFile) -> Summary:
        """Run the loop until the run is finished or interrupted, and return its summary."""
        plan = self._plan
        train_stream = self._train_stream()
        val_stream = self._eval_stream("val")
        reporter = self._open_reporter(log_file)
        watchdog.on_failure = reporter.summary.record_failure
        announce.beginning(plan, self._world, self._trainer, self.folder.path)
        announce_fetching(
            train_stream, val_stream, range(self.progress.step, plan.total_steps), plan.config, self._world
        )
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
            checkpoint_header=self._checkpoint_header(),
        )
        loop.run()
        self.folder.wait()

        watchdog.is_preparing = True  # the run is saved, and building the test set's cache may take long
        outcome = self._conclude(loop)
        watchdog.is_preparing = False
        summary = self.progress.summary() | outcome
        reporter.trackers.log_status(summary["status"])
        reporter.trackers.flush()
        reporter.summary.update(**summary)
        return summary

    def _conclude(self, loop: Loop) -> Summary:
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
                return {"status": "finished", "test": test}
        return {"status": "interrupted", "test": None, "stopped_by": loop.stop_reason}

    def _test(self, loop: Loop) -> Scores | None:
        best = self.folder.best()
        if self.progress.best and not best:
            log.warning("best.pt is missing or damaged, so the test uses the last weights.")
        elif self.progress.val and not best:
            log.warning(f"No validation gave a finite {self._plan.best_by.key}, so the test uses the last weights.")
        self._trainer.load_for_evaluation(best)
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
            stop=plan.total_steps,
        )
        return self._cleanup.enter_context(closing(stream))

    def _eval_stream(self, split: str) -> Prefetcher | None:
        plan = self._plan
        if split not in plan.dataset.splits:
            return None
        source = plan.dataset.splits[split]
        stream = streams.eval_stream(
            source, plan.config, self._world, plan.task, transform=plan.parts.eval_transform, is_repeated=split == "val"
        )
        self._cleanup.enter_context(closing(stream))
        if stream.sampler.steps and not fetcher_of(stream.source.shards):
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

        summary = SummaryFile(path, fields)
        log_file.write_to(path / "log.txt")
        with output(path / "config.toml") as file:
            file.write(to_toml(plan.config).encode(errors="replace"))
        trackers = self._cleanup.enter_context(closing(Trackers(self._trackers())))
        if not self._is_resuming:
            trackers.log_config(to_toml(plan.config), stored(plan.config), progress.step)
        return Reporter(plan, self._world, path, trackers, summary)

    def _trackers(self) -> list[Tracker]:
        plan, progress, path = self._plan, self.progress, self.folder.path
        first_step = 0  # the first that this start may report
        if self._is_resuming:
            first_step = progress.step if progress.validation_is_pending else progress.step + 1
        metrics_file = MetricsFile(path / "metrics.jsonl", first_step)
        trackers = [
            metrics_file,
            TensorBoard(path / "tensorboard", first_step),
            Console(progress.step, plan.total_steps, plan.steps_per_epoch, plan.hidden_scores),
        ]
        if plan.config.profile and self._world.rank == 0:
            trackers.append(Profiler(path / "profile" / "trace.json"))
        if plan.config.tracker and self._world.rank == 0:
            tracked = TrackedRun(self._tracking_id(), path.absolute(), stored(plan.config))
            for name in dict.fromkeys(plan.config.tracker):
                trackers.append(Mirror(SERVICES[name](tracked), metrics_file.reports()))
        return trackers

    def _tracking_id(self) -> str:
        """It is the same at each start of this run, and another if the same command is trained anew."""
        first_start, *_ = *self._earlier_starts, self._description
        return digest(run_id(self._identity_header["identity"]), first_start.get("id", first_start["time"]))[:16]

    def _checkpoint_header(self) -> State:
        plan = self._plan
        return {
            "config": stored(plan.config),
            "classes": plan.task.class_names,
            "class_list": list(plan.dataset.class_list or ()),
            "outputs": plan.task.num_outputs,
            "hub_config": getattr(plan.model, "hub_config", None),
            "steps_per_epoch": plan.steps_per_epoch,
            **self._identity_header,
            "numerics": self._numerics,
        }
