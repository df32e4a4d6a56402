"""`dtrain.train`: from a config to a finished, or cleanly interrupted, run."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtrain.commands import announce
from dtrain.config import Config
from dtrain.config.recipes import stored, to_toml
from dtrain.data.loading import streams
from dtrain.data.loading.prefetch import Prefetcher
from dtrain.data.sources.shard_set import fetcher_of
from dtrain.distributed.launch import launch
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.engine.loop import Loop
from dtrain.engine.progress import Progress
from dtrain.engine.step import Trainer
from dtrain.engine.validation import Interrupted
from dtrain.errors import UserError
from dtrain.runs import checkpoint, identity, provenance
from dtrain.runs.checkpoint import State
from dtrain.runs.folder import RunFolder
from dtrain.runs.plan import Parts, Plan, make_plan
from dtrain.runs.trained import checkpoint_in
from dtrain.runtime import logs
from dtrain.runtime.files import output
from dtrain.runtime.logs import log
from dtrain.runtime.signals import StopFlag, catch_signals
from dtrain.trackers import Recorder, Reporter
from dtrain.trackers.console import scores

Scores = dict[str, float]


@dataclass(frozen=True)
class Result:
    """`summary.json`'s main fields, the same on every rank. Once finished, `model` has the best weights."""

    status: str
    step: int
    epoch: int
    val: Scores | None
    best: Scores | None
    test: Scores | None
    out: Path
    model: nn.Module
    steps_now: int = 0  # done by this call
    stopped_by: str | None = None


def train(
    config: Config | None = None,
    *,
    model: nn.Module | None = None,
    data: Any = None,
    transform: Callable[..., Any] | None = None,
    eval_transform: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    metric: Callable[..., Any] | None = None,
) -> Result:
    """Train, or continue the same run. Each keyword is an object in place of the setting of its name."""
    config = config or Config()
    deadline = time.monotonic() + (config.time_budget or math.inf)
    parts = Parts(model, data, transform, eval_transform, loss, optimizer, metric)
    # The folder's lock is the last to go, after a failure has been recorded there.
    with ExitStack() as cleanup, catch_signals() as flag, launch(config) as (world, watchdog):
        logs.configure_logging(world.rank, "stdout")
        result = _run(make_plan(config, parts, world), world, watchdog, flag, deadline, cleanup)
    _say(result)
    return result


def _run(plan: Plan, world: World, watchdog: Watchdog, flag: StopFlag, deadline: float, cleanup: ExitStack) -> Result:
    config, own_identity = plan.config, identity.identity_of(plan)
    if any(other != own_identity for other in world.all_gather(own_identity)):
        raise UserError("The ranks see different data, code or settings. Make every node's copy the same.")
    trainer = Trainer(plan, world)
    progress = Progress(plan.scorer.names, config.max_bad_samples, world.device)
    start = provenance.describe_start(world)
    header = _checkpoint_header(plan, own_identity, provenance.numerics(start, plan, trainer.dtype))

    path = world.broadcast(Path(config.out).expanduser() if config.out else identity.default_folder(plan, own_identity))
    folder = RunFolder(path, world, config.keep_last)
    cleanup.callback(folder.close)
    earlier = folder.summary()
    if config.fresh and not provenance.is_automatic_restart(start, earlier.get("starts", [])):
        folder.move_aside()
        earlier = {}

    if state := folder.restore():
        identity.check_same_run(path, state, config, own_identity)
        trainer.load_state_dict(state)
        progress.load_state_dict(state["progress"])
        if (earlier.get("status"), earlier.get("step")) == ("finished", progress.step) and progress.is_finished(plan):
            log.info("This run has already finished. --fresh trains it again.")
            _load_best(trainer, folder.best())
            return _result(earlier, path, plan.model)
        announce.resuming(progress.step, state["numerics"], header["numerics"])
    elif config.resume_from:
        progress.step = _branch(config.resume_from, plan, trainer)

    first_step = progress.step
    train, val = _train_stream(plan, world, cleanup), _eval_stream(plan, "val", world, cleanup)
    starts = [*earlier.get("starts", []), start | {"step": first_step}]
    reporter = _recorder(plan, path, progress, starts, resuming=bool(state)) if folder.kept_here else Reporter()
    cleanup.callback(reporter.close)
    watchdog.on_failure = reporter.fail
    after_step = _profiler(path, cleanup) if config.profile and world.rank == 0 else lambda: None
    loop = Loop(
        plan, world, trainer, progress, train, val, folder, reporter, watchdog, flag, deadline, header, after_step
    )
    announce.beginning(plan, world, trainer.dtype, path)

    trainer.warm_up_ddp(first_step)
    loop.run()
    folder.wait()
    summary = _conclude(loop, cleanup)
    watchdog.expect_progress(0)
    reporter.flush()
    reporter.summarise(**summary)
    return _result(summary, path, plan.model, progress.step - first_step)


def _checkpoint_header(plan: Plan, own_identity: identity.Identity, numerics: dict[str, Any]) -> State:
    return {
        "config": stored(plan.config),
        "classes": plan.splits.class_names,
        "steps_per_epoch": plan.steps_per_epoch,
        "identity": own_identity,
        "numerics": numerics,
    }


def _recorder(plan: Plan, path: Path, progress: Progress, starts: list[dict[str, Any]], resuming: bool) -> Reporter:
    lengths = {"total_steps": plan.total_steps, "steps_per_epoch": plan.steps_per_epoch}
    summary = {"status": "running", **progress.summary(plan), "test": None, "error": None, **lengths, "starts": starts}
    recorder = Recorder(path, summary, progress.step + (not progress.unreported) if resuming else 0)
    with output(path / "config.toml") as file:
        file.write(to_toml(plan.config).encode(errors="replace"))
    if not resuming:
        recorder.begin(to_toml(plan.config), stored(plan.config))
    return recorder


def _train_stream(plan: Plan, world: World, cleanup: ExitStack) -> Prefetcher:
    source, classes = plan.splits.sources["train"], plan.splits.num_classes
    stream = streams.train_stream(source, plan.config, world, classes, plan.total_steps, transform=plan.parts.transform)
    cleanup.callback(stream.loader.close)
    return stream


def _eval_stream(plan: Plan, split: str, world: World, cleanup: ExitStack) -> Prefetcher | None:
    if split not in plan.splits.sources:
        return None
    source, classes = plan.splits.sources[split], plan.splits.num_classes
    stream = streams.eval_stream(source, plan.config, world, classes, transform=plan.parts.eval_transform)
    cleanup.callback(stream.loader.close)
    if stream.sampler.steps and not fetcher_of(stream.source.shards):
        stream.loader.start(0)  # so that even the first validation begins at once
    return stream


def _conclude(loop: Loop, cleanup: ExitStack) -> dict[str, Any]:
    """The test split with the best weights, unless the run has to stop first."""
    if loop.progress.is_finished(loop.plan):
        if loop.progress.step < loop.plan.total_steps:
            log.info(f"Stopping early: no gain in {loop.progress.stalls} validations.")
        loop.watchdog.expect_progress(0)  # building the test set's cache may take long
        with suppress(Interrupted):
            test = _test(loop, cleanup)
            loop.reporter.test(loop.progress.step, test or {})
            return loop.progress.summary(loop.plan) | {"status": "finished", "test": test}
    return loop.progress.summary(loop.plan) | {"status": "interrupted", "test": None, "stopped_by": loop.stopped_by}


def _test(loop: Loop, cleanup: ExitStack) -> Scores | None:
    best, sources = loop.folder.best(), loop.plan.splits.sources
    if loop.progress.best and not best:
        log.warning("best.pt is missing or damaged, so the test uses the last weights.")
    _load_best(loop.trainer, best)
    if best and sources.get("test") is sources["val"]:  # it has been scored with these weights already
        return best["progress"]["val"]
    stream = _eval_stream(loop.plan, "test", loop.world, cleanup)
    return loop.score(loop.trainer.model, stream) if stream else None


def _load_best(trainer: Trainer, best: State | None) -> None:
    state = best or trainer.state_dict()
    trainer.model.load_state_dict(state["ema"] or state["model"])
    trainer.broadcast_buffers()
    trainer.model.eval()


def _branch(origin: str, plan: Plan, trainer: Trainer) -> int:
    state = checkpoint.read(checkpoint_in(origin, "last.pt"))
    if state["step"] >= plan.total_steps:
        raise UserError(
            f"--resume-from is at step {state['step']}, and this run has {plan.total_steps}. Raise --epochs or --steps."
        )
    trainer.load_state_dict(state, branching=True)
    log.info(f"Branching from {origin} at step {state['step']}.")
    return state["step"]


def _profiler(folder: Path, cleanup: ExitStack) -> Callable[[], object]:
    def write(profiler: torch.profiler.profile) -> None:
        (folder / "profile").mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / "profile" / "trace.json"))
        log.info(f"Wrote {folder / 'profile' / 'trace.json'}; open it in Perfetto or chrome://tracing.")

    steps = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    return cleanup.enter_context(torch.profiler.profile(schedule=steps, on_trace_ready=write)).step


def _result(summary: dict[str, Any], path: Path, model: nn.Module, steps_now: int = 0) -> Result:
    main = (summary[name] for name in ("status", "step", "epoch", "val", "best", "test"))
    return Result(*main, out=path, model=model, steps_now=steps_now, stopped_by=summary.get("stopped_by"))  # type: ignore[misc]


def _say(result: Result) -> None:
    if result.stopped_by:
        log.info(
            f"Interrupted by {result.stopped_by} at step {result.step}, and saved in {result.out}. Run the same "
            "command to continue."
        )
        return
    log.info(f"Finished at step {result.step}, in {result.out}")
    for name in ("best", "test"):
        if found := getattr(result, name):
            log.info(f"  {name}: {scores(found)}")
