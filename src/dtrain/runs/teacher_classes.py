"""Matching a student's classes with its teacher's, by name."""

from collections import Counter
from collections.abc import Sequence

from dtrain.config import Config
from dtrain.data.index.class_list import read_class_list
from dtrain.data.index.spelling import nfc
from dtrain.errors import UserError, abbreviate
from dtrain.runs.weights_checks import has_one_order
from dtrain.tasks import Task


def matching_outputs(config: Config, stated: Sequence[str] | None, num_outputs: int, task: Task) -> list[int]:
    """For each of the student's outputs, the number of the teacher's output that has the same name.

    A student of dog and ant, with a teacher of ant, cat and dog, gets `[2, 0]`.

    Args:
        config: The student's settings.
        stated: The names that came with the teacher's weights, if any did. `--teacher-classes` takes their place.
        num_outputs: The width of the teacher's head.
        task: The student's task.
    """
    teacher = f"--teacher {config.teacher}"
    wanted = [nfc(name) for name in task.class_names[: task.num_outputs]]
    offered = [nfc(name) for name in _given_names(config, num_outputs) or stated or ()][:num_outputs]
    if num_outputs == task.num_outputs and (offered == wanted or (not offered and has_one_order(wanted))):
        return list(range(num_outputs))
    if not wanted:  # the targets of a regression need not have names
        raise UserError(
            f"{teacher} has {num_outputs} output(s), and they cannot be matched with this run's {task.num_outputs} "
            "unnamed target(s). Choose a teacher that was trained on the same targets."
        )
    counts = Counter(offered)
    unmatched = [name for name in wanted if counts[name] != 1]
    if unmatched:
        raise UserError(
            f"{teacher} needs exactly one output for each of {abbreviate(unmatched)}, and its {num_outputs:,} are "
            f"{abbreviate(offered) or 'unnamed'}. If it knows those classes, give --teacher-classes FILE, which lists "
            "all of its outputs in order, under your data's names. Otherwise fine-tune it on your data, and give that "
            "run."
        )
    number_of = {name: number for number, name in enumerate(offered)}
    return [number_of[name] for name in wanted]


def _given_names(config: Config, num_outputs: int) -> Sequence[str]:
    if config.teacher_classes is None:
        return ()
    try:
        names = read_class_list(config.teacher_classes).names
    except UserError as error:
        raise UserError(str(error).replace("--classes", "--teacher-classes")) from None
    if len(names) != num_outputs:
        raise UserError(
            f"--teacher-classes {config.teacher_classes} has {len(names):,} names, and the teacher has "
            f"{num_outputs:,} outputs. Name every output, in order, including those that your data lacks."
        )
    return names
