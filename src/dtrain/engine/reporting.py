"""Telling the trackers, `summary.json` and the user's callbacks how a run goes."""

from collections.abc import Mapping
from pathlib import Path

import torch

from dtrain.data.loading.prefetch import Batch
from dtrain.distributed.world import World
from dtrain.engine.callbacks import Report, call_back
from dtrain.engine.progress import Progress
from dtrain.engine.review import Review
from dtrain.engine.stragglers import StragglerWatch
from dtrain.runs.plan import Plan
from dtrain.runs.run_files import SummaryFile
from dtrain.runtime import pictures
from dtrain.runtime.logs import log
from dtrain.trackers import Scalars, Trackers

_SAMPLES_SHOWN = 32
_LONG_DATA_WAIT = 0.1  # as a share of a step's time


class Reporter:
    """Every rank has one. On a rank that keeps no folder, `trackers` is empty and `summary` writes nothing."""

    def __init__(self, plan: Plan, world: World, folder: Path, trackers: Trackers, summary: SummaryFile) -> None:
        self.trackers = trackers
        self.summary = summary
        self.stragglers = StragglerWatch(world) if world.size > 1 else None
        self.review = Review(plan, world)
        self._plan = plan
        self._world = world
        self._folder = folder
        self._long_waits_in_a_row = 0
        self._has_warned_of_waiting = False

    def show_samples(self, batch: Batch) -> None:
        """A picture of the first images, as the model gets them."""
        if not self.trackers:
            return
        config, task = self._plan.config, self._plan.task
        images = pictures.denormalised(batch.images[:_SAMPLES_SHOWN], config.mean, config.std)
        captions = [str(task.readable_label(label)) for label in batch.labels[:_SAMPLES_SHOWN].tolist()]
        self.trackers.log_picture("train/samples", pictures.grid(images, captions), 0)

    def report(
        self, progress: Progress, rates: Mapping[str, float], validation: Mapping[str, Mapping[str, float]]
    ) -> None:
        """Every rank must call this.

        Args:
            progress: The run so far.
            rates: The last step's learning rates, by the name of their group of parameters.
            validation: Scores by their tags' prefix, such as `val`.
        """
        scores = {f"{prefix}/{name}": value for prefix in validation for name, value in validation[prefix].items()}
        if validation and progress.best and progress.best["step"] == progress.step:
            self.review.note_best(progress.step)
        if progress.step == 0:  # a probe, which has no training curves. A callback may count on those.
            self.summary.update(**progress.summary())
            self.trackers.log_scalars(Scalars(step=0, epoch=0, values=scores, epoch_averages={}))
            return

        epoch, step_in_epoch = divmod(progress.step - 1, self._plan.steps_per_epoch)
        ends_epoch = step_in_epoch == self._plan.steps_per_epoch - 1
        values, epoch_averages = progress.curves.close_window(self._world, ends_epoch)
        step_seconds = values["speed/step_seconds"]
        values |= {
            "train/lr": max(rates.values()),
            "train/skipped_steps": progress.skips().total,
            "speed/images_per_second": self._plan.config.batch_size / step_seconds,
            "speed/data_wait_share": values["speed/data_wait_seconds"] / step_seconds,
        }
        if len(rates) > 1:
            values |= {f"lr/{name}": rate for name, rate in rates.items()}
        values |= self._gpu_memory() | scores

        # The summary goes first, since it raises if the folder has become another run's.
        self.summary.update(**progress.summary(), step_seconds=epoch_averages["speed/step_seconds"])
        self.trackers.log_scalars(Scalars(progress.step, epoch, values, epoch_averages))
        self._warn_if_waiting_for_data(values["speed/data_wait_share"])
        if self.stragglers:
            self.stragglers.compare(step_seconds)
        if self._world.rank == 0:
            report = Report(progress.step, epoch, ends_epoch, values, self._plan.model, self._folder)
            call_back(self._plan.parts.callbacks, report)

    def _gpu_memory(self) -> dict[str, float]:
        """Every rank must call this. It gives the most that any rank has held: in tensors, and from the driver."""
        device = self._world.device
        if device.type != "cuda":
            return {}
        peaks = torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)
        allocated, reserved = self._world.all_reduce_max(*peaks)
        return {"speed/gpu_memory_allocated_gb": allocated / 1e9, "speed/gpu_memory_reserved_gb": reserved / 1e9}

    def _warn_if_waiting_for_data(self, share: float) -> None:
        """Once, and only at the second such report in a row, because the first batches are always slow."""
        self._long_waits_in_a_row = self._long_waits_in_a_row + 1 if share > _LONG_DATA_WAIT else 0
        if self._long_waits_in_a_row == 2 and not self._has_warned_of_waiting:
            self._has_warned_of_waiting = True
            log.warning(
                f"Training waits for data {share:.0%} of the time. More --workers, or --cache, may help. "
                "`dtrain doctor` with the same flags times each stage."
            )
