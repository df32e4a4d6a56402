"""Comparing the run that a command describes with a stored one."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtrain.data.index.class_list import class_list_text
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runs import identity, parents, trained_on
from dtrain.runs.checkpoint import State
from dtrain.runs.identity import PARENT_KEYS, Identity
from dtrain.runs.image_digests import ImageDigests, replaced_splits
from dtrain.runs.parents import Parent
from dtrain.runs.plan import Plan
from dtrain.runtime.logs import log
from dtrain.runtime.object_state import parameters_digest


@dataclass(frozen=True)
class Run:
    """A plan, with what is needed to tell whether a stored run is the same one."""

    plan: Plan
    identity: Identity
    parents: dict[str, Parent]  # by the setting that names each
    missing_parents: frozenset[str]  # the settings whose path holds no checkpoint
    folder: Path
    image_digests: ImageDigests
    initial_weights: str | None  # a digest of those of a model from Python, which are not a part of the identity

    def outdated_parents(self, state: State, summary: dict[str, Any]) -> list[str]:
        """The settings whose checkpoint has gone, or has moved on, since the stored run `state` started from it.

        That is no reason to abandon a run. But a finished run is not the answer to a command that would now start
        from better weights.
        """
        config = self.plan.config
        has_same_length = all(state["config"].get(name) == getattr(config, name) for name in identity.LENGTH)
        is_finished = summary.get("status") == "finished" and has_same_length
        outdated = []
        for setting, key in PARENT_KEYS.items():
            if not parents.names_same_path(config, setting, state["config"]):
                continue
            parent = self.parents.get(setting)
            is_same_run = parent and state.get("parents", {}).get(setting, parent.run_id) == parent.run_id
            has_moved_on = is_same_run and state["identity"].get(key) != self.identity.values.get(key)
            if setting in self.missing_parents or (has_moved_on and not is_finished):
                outdated.append(setting)
        return outdated

    def differences(self, state: State, summary: dict[str, Any]) -> list[str]:
        ignored = [PARENT_KEYS[setting] for setting in self.outdated_parents(state, summary)]
        found = identity.differences(state, self.plan, self.identity, ignored)
        return found or [f"the images of the {name} set, under the same names" for name in self.replaced_splits(state)]

    def replaced_splits(self, state: State) -> list[str]:
        """The splits whose images are not those that the stored run `state` had."""
        return replaced_splits(state.get("image_digests", {}), self.image_digests)

    def check_continues(self, state: State, summary: dict[str, Any]) -> None:
        """Refuse if the stored run `state`, which is in this run's folder, is another run."""
        found = self.differences(state, summary)
        if found:
            listed = "".join(f"  {difference}\n" for difference in found[:20])
            raise UserError(
                f"{self.folder} holds a different run. What differs:\n{listed}"
                "Undo that to continue it; or choose another --out; or add --fresh to move it aside; or branch "
                f"from it with --resume-from {self.folder / 'checkpoints' / 'last.pt'} and another --out."
            )

    def warn_of_other_initial_weights(self, state: State) -> None:
        """Call this once the model has its weights from the stored run `state`. An earlier call may have left those."""
        began_with = state.get("initial_weights")
        if began_with is None or self.initial_weights in (None, began_with):
            return
        if self.initial_weights != parameters_digest(self.plan.model):
            log.warning(
                "Your model has other weights than this run began with, and the stored run's take their place. That "
                "is right if it was only built anew, without a seed. To train from its weights, give --fresh or "
                "another --out."
            )

    def new_header(self, world: World) -> State:
        """Every rank must call this. It returns what the checkpoints of a new run say about who it is."""
        record = trained_on.record_of(self.plan.dataset, self.plan.config) if world.rank == 0 else None
        inherited = [record for parent in self.parents.values() for record in parent.records]
        return {
            "identity": self.identity.values,
            "left_out": self.identity.left_out,
            "parents": {setting: parent.run_id for setting, parent in self.parents.items()},
            "initial_weights": self.initial_weights,
            "trained_on": [world.broadcast(record), *inherited],
            "image_digests": self.image_digests,
            "classes_text": class_list_text(self.plan.config),
        }

    def continued_header(self, state: State) -> State:
        """The same for a run that goes on from `state`. It remembers the parents as they were when it began."""
        values = {key: value for key, value in self.identity.values.items() if key not in PARENT_KEYS.values()}
        values |= {key: value for key, value in state["identity"].items() if key in PARENT_KEYS.values()}
        return {
            "identity": values,
            "left_out": sorted({*self.identity.left_out, *state.get("left_out", ())}),
            "parents": state.get("parents", {}),
            "initial_weights": state.get("initial_weights"),
            "trained_on": trained_on.records_in(state),
            "image_digests": self.image_digests,
            "classes_text": class_list_text(self.plan.config),
        }


def say_what_is_not_compared(run: Run) -> None:
    """Tell the user which changes would go unnoticed, and so would continue this run instead of starting another."""
    if run.identity.left_out:
        log.warning(
            f"These cannot be compared, or differ between ranks, so the run's identity leaves them out: "
            f"{abbreviate(run.identity.left_out, 10)}. If you change one, give --fresh or another --out."
        )
    if "format" in run.identity.values:
        return
    unseen = [f"the values that {name} holds" for name in run.plan.objects.by_setting if name != "data"]
    unseen += [f"the content of {name}" for name, source in run.plan.dataset.splits.items() if source.version()]
    if run.plan.config.resume_from:
        unseen.append("the content of --resume-from")
    log.info("This run was started by dtrain 0.1.0, and keeps that release's split and labels.")
    if unseen:
        log.warning(f"That release did not record {', '.join(unseen)}. If any has changed since, give --fresh.")
