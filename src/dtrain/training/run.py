"""`dtrain.train`: from a config to a finished, or cleanly interrupted, run."""

import math
import shlex
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dtrain import checkpoint, messages
from dtrain.checkpoint import State
from dtrain.config import Config
from dtrain.config.recipes import stored, to_toml
from dtrain.data import streams
from dtrain.data.prefetch import Prefetcher
from dtrain.distributed.launch import launch
from dtrain.distributed.watchdog import Watchdog
from dtrain.distributed.world import World
from dtrain.errors import UserError, some
from dtrain.files import atomic
from dtrain.inference.scoring import Interrupted
from dtrain.inference.trained import checkpoint_in
from dtrain.messages import log
from dtrain.preemption import StopFlag, catch_signals
from dtrain.reporting import Recorder, Reporter
from dtrain.reporting.console import scores
from dtrain.training import identity, provenance
from dtrain.training.folder import RunFolder
from dtrain.training.learner import Learner
from dtrain.training.loop import Loop
from dtrain.training.plan import Parts, Plan, make_plan
from dtrain.training.progress import Progress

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
        messages.speak(world.rank, "stdout")
        result = _run(make_plan(config, parts, world), world, watchdog, flag, deadline, cleanup)
    _say(result)
    return result


def _run(plan: Plan, world: World, watchdog: Watchdog, flag: StopFlag, deadline: float, cleanup: ExitStack) -> Result:
    config, own_identity = plan.config, identity.identity_of(plan)
    if any(other != own_identity for other in world.gather(own_identity)):
        raise UserError("The ranks see different data, code or settings. Make every node's copy the same.")
    learner = Learner(plan, world)
    path = world.broadcast(Path(config.out).expanduser() if config.out else identity.default_folder(plan, own_identity))
    folder = RunFolder(path, world, config.keep_last)
    cleanup.callback(folder.close)
    start, earlier = provenance.describe_start(world), folder.summary()
    if config.fresh and not provenance.is_automatic_restart(start, earlier.get("starts", [])):
        folder.move_aside()
        earlier = {}
    numerics = provenance.numerics(start, plan, learner.dtype)
    progress = Progress(plan.scorer.names, config.max_bad_samples, world.device)
    if state := folder.restore():
        identity.check_same_run(path, state, config, own_identity)
        learner.load_state_dict(state)
        progress.load_state_dict(state["progress"])
        stalled = progress.stalls >= (config.patience or math.inf)
        if (
            earlier.get("status") == "finished"
            and earlier["step"] == progress.step
            and (stalled or progress.step == plan.total_steps)
        ):
            log.info("This run has already finished. --fresh trains it again.")
            _load_best(learner, folder.best())
            return _result(earlier, path, plan.model)
        _say_resuming(progress.step, state["numerics"], numerics)
    elif config.resume_from:
        progress.step = _branch(config.resume_from, plan, learner)

    first_step, classes = progress.step, plan.splits.num_classes
    train = streams.train_stream(
        plan.splits.sources["train"], config, world, classes, plan.total_steps, transform=plan.parts.transform
    )
    cleanup.callback(train.feed.close)
    val = _eval_stream(plan, "val", world, cleanup)
    summary = {
        "status": "running",
        "step": first_step,
        "total_steps": plan.total_steps,
        "steps_per_epoch": plan.steps_per_epoch,
    }
    summary |= {"test": None, "error": None, "starts": [*earlier.get("starts", []), start | {"step": first_step}]}
    reporter = Reporter()
    if folder.kept_here:
        reporter = Recorder(path, dict(summary), first_step + (not progress.unreported) if state else 0)
        with atomic(path / "config.toml") as file:
            file.write(to_toml(config).encode(errors="replace"))
    cleanup.callback(reporter.close)
    watchdog.on_failure = reporter.fail
    if not state:
        reporter.begin(to_toml(config), stored(config))
    header: State = {
        "config": stored(config),
        "classes": plan.splits.class_names,
        "identity": own_identity,
        "numerics": numerics,
    }
    header["steps_per_epoch"] = plan.steps_per_epoch
    after_step = _profiler(path, cleanup) if config.profile and world.rank == 0 else lambda: None
    loop = Loop(
        plan, world, learner, progress, train, val, folder, reporter, watchdog, flag, deadline, header, after_step
    )
    reporter.summarise(**loop.summary())
    _say_beginning(plan, world, learner.dtype, path)

    learner.rehearse(first_step)
    loop.run()
    folder.wait()
    summary |= _conclude(loop, cleanup)
    watchdog.expect_progress(0)
    reporter.flush()
    reporter.summarise(**summary)
    return _result(summary, path, plan.model, progress.step - first_step)


def _eval_stream(plan: Plan, split: str, world: World, cleanup: ExitStack) -> Prefetcher | None:
    if split not in plan.splits.sources:
        return None
    source, classes = plan.splits.sources[split], plan.splits.num_classes
    stream = streams.eval_stream(source, plan.config, world, classes, transform=plan.parts.eval_transform)
    cleanup.callback(stream.feed.close)
    return stream


def _conclude(loop: Loop, cleanup: ExitStack) -> dict[str, Any]:
    """The test split with the best weights, unless the run has to stop first."""
    if loop.finished:
        if loop.progress.step < loop.plan.total_steps:
            log.info(f"Stopping early: no gain in {loop.progress.stalls} validations.")
        loop.watchdog.expect_progress(0)  # building the test set's cache may take long
        with suppress(Interrupted):
            test = _test(loop, cleanup)
            loop.reporter.test(loop.progress.step, test or {})
            return loop.summary() | {"status": "finished", "test": test}
    return loop.summary() | {"status": "interrupted", "stopped_by": loop.stopped_by}


def _test(loop: Loop, cleanup: ExitStack) -> Scores | None:
    best, sources = loop.folder.best(), loop.plan.splits.sources
    if loop.progress.best and not best:
        log.warning("best.pt is missing or damaged, so the test uses the last weights.")
    _load_best(loop.learner, best)
    if best and sources.get("test") is sources["val"]:  # it has been scored with these weights already
        return best["progress"]["val"]
    stream = _eval_stream(loop.plan, "test", loop.world, cleanup)
    return loop.score(loop.learner.model, stream) if stream else None


def _load_best(learner: Learner, best: State | None) -> None:
    state = best or learner.state_dict()
    learner.model.load_state_dict(state["ema"] or state["model"])
    learner.share_buffers()
    learner.model.eval()


def _branch(origin: str, plan: Plan, learner: Learner) -> int:
    state = checkpoint.read(checkpoint_in(origin, "last.pt"))
    if state["step"] >= plan.total_steps:
        raise UserError(
            f"--resume-from is at step {state['step']}, and this run has {plan.total_steps}. Raise --epochs or --steps."
        )
    learner.load_state_dict(state, branching=True)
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


def _say_beginning(plan: Plan, world: World, dtype: torch.dtype, path: Path) -> None:
    config, millions = plan.config, sum(p.numel() for p in plan.model.parameters()) / 1e6
    counts = ", ".join(f"{len(source):,} {split}" for split, source in plan.splits.sources.items())
    log.info(f"Data: {counts}; " + (f"{config.num_classes:,} classes" if config.num_classes else "regression"))
    log.info(
        f"Model: {config.model} ({millions:.2f}M parameters) for {plan.total_steps:,} steps of {config.batch_size}, "
        f"on {world.size} x {world.device.type} in {str(dtype).removeprefix('torch.')}"
    )
    log.info(f"Curves: tensorboard --logdir {shlex.quote(str(path))}")


def _say_resuming(step: int, before: dict[str, Any], now: dict[str, Any]) -> None:
    log.info(f"Resuming at step {step}.")
    if changes := [f"{name} {before[name]} -> {now[name]}" for name in now if before.get(name, now[name]) != now[name]]:
        log.info(
            f"Changed: {some(changes)}. The batches stay the same, but the weights will not be bit-identical to "
            "an unbroken run's."
        )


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
