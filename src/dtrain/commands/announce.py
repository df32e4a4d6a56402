"""What a run says as it begins, resumes and ends."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dtrain.config import DataConfig
from dtrain.config.values import Size, height_width, names_code
from dtrain.distributed.world import World
from dtrain.engine.train_step import auxiliary_weight
from dtrain.engine.trainer import Trainer
from dtrain.errors import abbreviate
from dtrain.runs.dataset import Dataset, describe_draw
from dtrain.runs.plan import Plan
from dtrain.runs.split_record import NOT_LOOKED_FOR
from dtrain.runtime.logs import log
from dtrain.trackers.console import final_scores, format_scores


def beginning(plan: Plan, world: World, trainer: Trainer, folder: Path) -> None:
    if world.local_rank != 0:  # only such a rank prints or keeps a log, and the description may read a shard
        return
    lines = describe_plan(plan, trainer.peak_rates())
    heads = trainer.findings.auxiliary_heads
    if heads:
        weight = auxiliary_weight(heads)
        lines.append(f"Auxiliary heads: {heads}, trained against the labels too, with the weight {weight}")
    lines.append(f"Hardware: {world.size} x {world.device.type} in {str(trainer.dtype).removeprefix('torch.')}")
    lines.append(f"Curves: tensorboard --logdir {shlex.quote(str(folder))}")
    for line in lines:
        log.info(line)


def describe_plan(plan: Plan, peak_rates: Mapping[str, float] | None = None) -> list[str]:
    """The opening lines that need no device and no folder. `peak_rates` are the optimizer's, if it has been built."""
    config = plan.config
    lines = describe_data(plan.dataset, config) + _describe_model(plan)
    lines += _describe_training(plan, peak_rates)
    if config.pretrained and not config.probe and config.optimizer == "sgd" and not plan.is_continued:
        lines.append("  --recipe finetune has settings that suit pretrained weights; your flags override its values")
    if plan.teacher:
        lines.append(f"Teacher: {plan.teacher.description}, for {config.distill_weight:.0%} of the loss")
    if plan.parts.train_step:
        lines.append(f"Loss: that of {config.train_step}")
    others = sum(parameter.numel() for parameter in plan.own_modules.trainable(plan.model).values())
    if others:
        lines.append(f"Trained with the model: {others:,} parameter(s) of your loss or train step")
    val = plan.dataset.parts.get("val")
    if val and plan.picks_best:
        whose = ", of the test set, as when this run began" if val.origin == "test" else ""
        direction = "highest" if plan.best_by.higher_is_better else "lowest"
        lines.append(f"Best: by the {direction} val/{plan.best_by.key}{whose}")
    elif val:
        why = "the val/ curves are of" if val.origin == "test" else "the validation set shares images with"
        lines.append(f"Best: the last weights, since {why} the test set")
    return lines


def _describe_model(plan: Plan) -> list[str]:
    """For example::

    Model: timm/resnet18 (11.18M parameters, 5,130 trainable)
      weights: timm/resnet18.a1_in1k, with a linear probe as the head
      input: 224x224, mean 0.485 0.456 0.406, std 0.229 0.224 0.225
    """
    config = plan.config
    total = sum(parameter.numel() for parameter in plan.model.parameters())
    trainable = sum(parameter.numel() for parameter in plan.model.parameters() if parameter.requires_grad)
    share = "all trainable" if trainable == total else f"{_count(trainable)} trainable"

    size = _size(config.image_size)
    if config.start_image_size:
        size = f"{_size(config.start_image_size)} growing to {size}"
    if config.eval_input_shape != config.input_shape:
        size += f", {_size(config.eval_image_size)} in evaluation"
    mean, std = (" ".join(f"{number:.4g}" for number in numbers) for numbers in (config.mean, config.std))
    return [
        f"Model: {config.model} ({_count(total)} parameters, {share})",
        f"  weights: {_weights(plan)}",
        f"  input: {size}, mean {mean}, std {std}",
    ]


def _count(parameters: int) -> str:
    return f"{parameters / 1e6:,.2f}M" if parameters >= 100_000 else f"{parameters:,}"


def _size(size: Size) -> str:
    height, width = height_width(size)
    return f"{height}x{width}"


def _weights(plan: Plan) -> str:
    config = plan.config
    if plan.is_continued:
        return "those of the run's checkpoint"
    if config.resume_from:
        return config.resume_from
    origin = plan.weights_origin or ("as your code made them" if names_code(config.model) else "random")
    return f"{origin}, with a linear probe as the head" if plan.fits_head else origin


def _describe_training(plan: Plan, peak_rates: Mapping[str, float] | None) -> list[str]:
    """For example::

    Training: 450 steps of 16, or 30 epoch(s)
      optimizer: adamw, lr 0.001 (head) and 2e-05 (backbone); schedule: cosine, after a warm-up of 45 steps
    """
    config, warmup_steps = plan.config, plan.schedule.warmup_steps
    if not plan.total_steps:
        return ["Training: no steps after the probe"]
    epochs = round(plan.total_steps / plan.steps_per_epoch, 2)
    warm_up = f", after a warm-up of {warmup_steps:,} steps" if warmup_steps else ""
    rates = _rates(peak_rates or {"head": plan.schedule.peak})
    if not peak_rates and config.backbone_lr_scale != 1:
        rates += f" (head) with --backbone-lr-scale {config.backbone_lr_scale}"
    return [
        f"Training: {plan.total_steps:,} steps of {config.batch_size}, or {epochs:g} epoch(s)",
        f"  optimizer: {config.optimizer}, lr {rates}; schedule: {config.schedule}{warm_up}",
    ]


def _rates(by_group: Mapping[str, float]) -> str:
    descending = sorted(by_group.items(), key=lambda group: -group[1])
    named = [f"{rate:.3g} ({name})" for name, rate in descending]
    if len(named) == 1:
        return f"{descending[0][1]:.3g}"
    if len(named) == 2:
        return " and ".join(named)
    return f"{named[0]} down to {named[-1]}"


def resuming(step: int, before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """`before` and `now` hold what may change between starts, but shows in the last bits of the weights."""
    log.info(f"Resuming at step {step}.")
    changes = [f"{name} {before[name]} -> {now[name]}" for name in now if name in before and before[name] != now[name]]
    if changes:
        log.info(
            f"Changed: {abbreviate(changes)}. The samples and their augmentation stay the same, but the weights will "
            "not be bit-identical to an unbroken run's."
        )


def _warn_if_trivial(plan: Plan, best: Mapping[str, float | None] | None) -> None:
    """Warn if the best weights score no better than an answer that ignores the images. It uses no collective."""
    val = plan.dataset.splits.get("val")
    if not best or val is None or not val.labels_at_hand or best["count"] != len(val):
        return
    answer, trivial = plan.task.trivial_scores(val.labels)
    # On imbalanced data a useful model can have a lower top-1, so the score that the user chose comes first.
    key = plan.best_by.key if plan.best_by.key in trivial else plan.task.default_best_by
    score = best.get(key)
    if key not in trivial or score is None:
        return
    gain = score - trivial[key] if plan.metrics.best_by(key, None).higher_is_better else trivial[key] - score
    if gain <= 1e-6 * abs(trivial[key]):
        log.warning(
            f"The best model, with {format_scores({key: score})}, does no better than {answer}, which gives "
            f"{format_scores({key: trivial[key]})}. Check the labels, and try another --lr or more --epochs."
        )


def ending(plan: Plan, summary: Mapping[str, Any], folder: Path) -> None:
    if summary.get("stopped_by"):
        log.info(
            f"Interrupted by {summary['stopped_by']} at step {summary['step']}, and saved in {folder}. Run the same "
            "command to continue."
        )
        return
    log.info(f"Finished at step {summary['step']}, in {folder}")
    for line in final_scores(summary, plan.hidden_scores):
        log.info(line)
    _warn_if_trivial(plan, summary["best"])
    if plan.objects.by_setting.keys() & {"model", "eval_transform"}:  # no checkpoint can bring those back
        log.info('Next: dtrain.predict(result, "NEW_IMAGES"), with the result of this call')
    else:
        log.info(f"Next: dtrain predict {shlex.quote(str(folder))} --data NEW_IMAGES")


def describe_data(dataset: Dataset, config: DataConfig) -> list[str]:
    """The splits and where each comes from, the fields that are read, and the training labels. For example::

    Data: 40 train, 10 val; 2 classes
      train: photos
      val: held out by --val-fraction 0.2
      classes: cat (24), dog (16)
    """
    splits, task = dataset.splits, dataset.task
    counts = ", ".join(f"{len(source):,} {split}" for split, source in splits.items())
    details = [f"{split}: {_origin(split, dataset, config)}" for split in splits]
    if dataset.record:
        details += dataset.record.get("notes", [])
        if any(part["digests"] is None for part in dataset.record.get("parts", {}).values()):
            details.append(f"{NOT_LOOKED_FOR}: this data is not read in advance")

    train = splits["train"]
    fields = train.describe_fields()
    if fields:
        details.append(f"fields: {fields}")
    if train.groups:
        groups = [f"{len(source.groups.names):,} {split}" for split, source in splits.items() if source.groups]
        groups += [f"none given in {split}" for split, source in splits.items() if not source.groups]
        details.append(f"groups by {train.groups.field!r}: {', '.join(groups)}")
    labels = task.summarize_labels(train.labels if train.labels_at_hand else None)
    if labels:
        details.append(labels)
    return [f"Data: {counts}; {task.describe()}", *(f"  {detail}" for detail in details)]


def _origin(split: str, dataset: Dataset, config: DataConfig) -> str:
    if split == "val" and dataset.is_drawn:
        return f"held out by {describe_draw(config)}"
    if split == "val" and dataset.parts["val"].origin == "test":
        return "the test set"
    return dataset.splits[split].name
