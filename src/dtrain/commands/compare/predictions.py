"""Each run's output for every sample of a split. A run does not store these, so it is evaluated once, on demand."""

import os
import shlex
from contextlib import suppress
from typing import Any

from dtrain.commands.compare.stored_runs import StoredRun
from dtrain.commands.evaluate import score_split
from dtrain.config import Config
from dtrain.distributed.launch import launch
from dtrain.distributed.world import place_from
from dtrain.errors import UserError
from dtrain.runs import checkpoint
from dtrain.runs.trained import checkpoint_in
from dtrain.runtime.files import output
from dtrain.runtime.seeding import digest
from dtrain.tasks import scored_samples
from dtrain.tasks.scored_samples import ScoredSamples


def samples_of(run: StoredRun, split: str, eval_flags: dict[str, Any], with_outputs: bool) -> ScoredSamples:
    """What `dtrain eval` or an earlier comparison has left for the run's best weights, or else a new evaluation.

    `eval_flags` say how to evaluate, such as on which device. Unless `with_outputs`, a large split comes with only
    each sample's likeliest class.
    """
    if place_from(os.environ).size > 1:
        raise UserError("dtrain compare is one process. Run it without torchrun or srun.")
    weights = digest(checkpoint.read_bytes(checkpoint_in(run.folder, "best.pt", "last.pt")))
    evals_name = "test" if run.validated_on_test else split
    by_eval = run.folder / "eval" / evals_name / scored_samples.FILE_NAME
    own = run.folder / "eval" / "compare" / f"{split}.npz"  # not eval's file, which may be of other flags
    for path in (by_eval, own):
        with suppress(UserError):  # it is absent or damaged
            samples = ScoredSamples.load(path)
            is_enough = samples.outputs is not None or (samples.likeliest is not None and not with_outputs)
            if samples.checkpoint == weights and is_enough:
                return samples

    try:
        samples = _evaluate(run, evals_name, eval_flags | {"metric": None}, with_outputs)
    except UserError as error:
        command = f"dtrain eval {shlex.quote(str(run.folder))} --split {evals_name} --data NEW_PLACE"
        raise UserError(
            f"Cannot evaluate {run.folder}: {error}\nIf the data has only moved, run `{command}`, and compare will "
            "use its results."
        ) from None
    with suppress(UserError), output(own) as file:  # the file only saves time
        samples.save(file)
    return samples


def _evaluate(run: StoredRun, split: str, flags: dict[str, Any], with_outputs: bool) -> ScoredSamples:
    with launch(Config(**flags)) as (world, _):
        results = score_split(str(run.folder), True, split, flags, world, keep_outputs=with_outputs)
    assert results is not None, "there is only one rank"
    if not results.split.is_own:
        raise UserError("its images or labels are no longer those that it was scored on. Restore them.")
    return results.samples
