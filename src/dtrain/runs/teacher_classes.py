"""Matching a student's classes with its teacher's, by name."""

import re
from collections import Counter
from collections.abc import Sequence

from dtrain.config import Config
from dtrain.data.index.class_list import read_class_list
from dtrain.data.index.spelling import nfc
from dtrain.errors import UserError, abbreviate
from dtrain.tasks import Task

_NAME_THEM = "give --teacher-classes FILE, which lists all of the teacher's outputs in order, under your data's names"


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
    if num_outputs == task.num_outputs and (offered == wanted or (not offered and _has_one_order(wanted))):
        return list(range(num_outputs))
    if not wanted:  # the targets of a regression need not have names
        raise UserError(
            f"{teacher} has {num_outputs} output(s), and they cannot be matched with this run's {task.num_outputs} "
            "unnamed target(s). Choose a teacher that was trained on the same targets."
        )
    if not offered:
        raise UserError(
            f"{teacher} does not name its {num_outputs:,} outputs, so they cannot be matched with "
            f"{abbreviate(wanted, 3)}. If it knows these classes, {_NAME_THEM}. Otherwise fine-tune it on your data, "
            "and give that run."
        )

    counts = Counter(offered)
    missing = [name for name in wanted if name not in counts]
    if missing:
        raise UserError(
            f"{teacher} has no output for {abbreviate(missing)}. It has {abbreviate(offered)}. If it knows those "
            f"classes by other names, {_NAME_THEM}. Otherwise fine-tune it on your data, and give that run."
        )
    repeated = [name for name in wanted if counts[name] > 1]
    if repeated:
        raise UserError(f"{teacher} has several outputs called {abbreviate(repeated)}. To choose one, {_NAME_THEM}.")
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


def _has_one_order(names: Sequence[str]) -> bool:
    """Whether any head for these classes has them in this order: they count from 0, or are sorted WordNet ids."""
    if all(re.fullmatch(r"n\d{8}", name) for name in names):
        return list(names) == sorted(names)
    return all(name == str(number).zfill(len(name)) for number, name in enumerate(names))
