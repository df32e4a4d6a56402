"""`dtrain.train`, which is also what the `dtrain` command calls."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from torch import nn

from dtrain.commands import announce
from dtrain.commands.result import Result, result_of
from dtrain.commands.start import Start
from dtrain.config import Config
from dtrain.distributed.launch import launch
from dtrain.engine import behaviour
from dtrain.engine.stopping import Coordinator
from dtrain.engine.trainer import Trainer
from dtrain.models.adapters import merge_adapters
from dtrain.models.expected_input import is_pretrained
from dtrain.runs import parents, provenance
from dtrain.runs.folder import files_of_run, holds_a_run
from dtrain.runs.identity import describe_run
from dtrain.runs.lookup import Lookup
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runs.parts import refuse_settings_without_effect, restoring_rates, restoring_trainable, take_objects
from dtrain.runs.plan import make_plan
from dtrain.runtime.console import outliving_console
from dtrain.runtime.logs import LogFile, configure_logging
from dtrain.runtime.signals import catch_signals


def train(
    config: Config | None = None,
    *,
    model: nn.Module | None = None,
    data: Any = None,
    transform: Callable[..., Any] | None = None,
    eval_transform: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    metric: Any = None,
    train_step: Callable[..., Any] | None = None,
    schedule: Callable[[int, int], float] | None = None,
    callbacks: Sequence[Callable[..., Any]] | None = None,
) -> Result:
    """Train a model, or continue the run that the same call started before.

    Under torchrun or srun, every rank calls it. It joins the other ranks, or uses the process group that you have made.
    Each keyword is an object in place of the setting of its name.

    Args:
        config: The settings. The default trains a small net on generated images.
        model: A module that returns logits, [N, classes].
        data: A map-style dataset of `(image, label)`; or a dict of those by split; or a tuple `(train, val)`.
        transform: Pillow image to image, in place of the random crop and the flip. Leave out `Normalize`.
        eval_transform: The same for evaluation.
        loss: `f(outputs, targets)`, which returns the mean over the samples, or a value for each.
        optimizer: An optimizer, or `f(parameter_groups, lr)` which returns one.
        metric: `f(outputs, labels)`, which gets a whole split and returns a number or a dict of numbers; or a
            torchmetrics object; or a built-in metric's name; or a list of those; or a dict of objects by name.
        train_step: `f(model, batch)`, which gets a `TrainBatch` and returns a dict. Its `loss` is the mean over that
            batch, its optional `logits` feed the training accuracy, and any other number becomes a `train/` curve.
        schedule: `f(step, total_steps)`, which returns the factor on the peak learning rate. The first step is 0.
        callbacks: Functions `f(report)`, which rank 0 calls with a `Report` after each report.

    Returns:
        The run's status, scores, folder and model.

    Raises:
        ValueError: If the input has a mistake, or the run has failed, as when no validation was finite.

    Example:
        result = dtrain.train(dtrain.Config(data="photos", val_fraction=0.2, best_by="f1"), model=my_model)
        print(result.best["f1"])
    """
    given = {
        "model": model,
        "data": data,
        "transform": transform,
        "eval_transform": eval_transform,
        "loss": loss,
        "optimizer": optimizer,
        "train_step": train_step,
        "schedule": schedule,
    }
    config, objects = take_objects(config or Config(), given, metric, callbacks)
    started_at = time.monotonic()
    # `cleanup` is outside `launch`, so that the folder stays locked until that has recorded a failure there.
    with outliving_console(), ExitStack() as cleanup, catch_signals() as signals, launch(config) as (world, watchdog):
        configure_logging(world.rank, "stdout")
        log_file = cleanup.enter_context(closing(LogFile()))
        cleanup.enter_context(restoring_trainable(objects.by_setting.get("model")))
        cleanup.enter_context(restoring_rates(objects.by_setting.get("optimizer")))
        objects = replace(objects, model_is_pretrained=world.broadcast(is_pretrained(model)))
        description = provenance.describe_start(world)

        # The data. If a stored run has it, and has this command's settings and code, that run's values stand.
        lookup = Lookup(config, objects, world, description)
        likeliest = lookup.compare_data()

        # The model, and the other parts.
        plan = make_plan(lookup.command, objects, world, lookup.data_for(likeliest), likeliest, read_images=True)

        # The run. Only with the model can it be seen whether the user's code still behaves as it did.
        stored = lookup.find(plan, behaviour.differences)
        if stored is not likeliest:
            plan = make_plan(lookup.command, objects, world, lookup.data_for(stored), stored, read_images=True)
        if not stored:
            refuse_settings_without_effect(lookup.command)
        micro_batch_size = stored.header["numerics"].get("micro_batch_size") if stored else None
        trainer = Trainer(plan, world, micro_batch_size)  # it tries a step: a mistake shows before a file is written
        watchdog.run_folder = folder = stored.folder if stored else lookup.folder_of_new_run(plan)
        if config.fresh and not stored and holds_a_run(folder):
            refuse_to_replace(files_of_run(folder), vars(plan.config))
        header = describe_run(plan, lookup.command, lookup.texts, stored.header if stored else None)

        # Its checkpoint, and the loop.
        start = Start(plan, trainer, header, folder, description, world, cleanup)
        summary = start.restore()
        steps_before = start.progress.step
        if summary is None:
            loop = start.open_loop(watchdog, Coordinator(plan.config, world, signals, started_at), log_file)
            loop.run()
            summary = start.conclude(loop)

        merge_adapters(plan.model)
        best = summary["best"] if summary["status"] == "finished" else None
        parents.note_handed_out(plan.model, folder, header, (best or summary)["step"])
        announce.ending(plan, summary, folder)
    return result_of(summary, plan, folder, header["id"], steps_now=start.progress.step - steps_before)
