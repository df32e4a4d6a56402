"""Telling what a run did to the user's objects from what the user did to them.

A train step may append to a list, and a hook may keep the latest features. After an interrupted `dtrain.train`, those
objects differ from the ones that began the run, though the user has changed nothing. So the process remembers how each
run left its objects. If the same run meets them exactly so again, they count as they were when it began.
"""

from dtrain.runtime.object_state.walk import Description

# By a name for all else that decides the run, and the digest of the objects as it left them.
_as_they_began: dict[tuple[str, str], Description] = {}


def remember(run: str, before: Description, after: Description) -> None:
    """Note that `run` began with objects like `before`, and left them like `after`."""
    _as_they_began[run, after.digest()] = before


def as_they_began(run: str, now: Description) -> Description:
    """What the objects were when `run` began, if it left them as they are `now`. Otherwise `now` itself."""
    return _as_they_began.get((run, now.digest()), now)


def changed_paths(before: Description, after: Description) -> list[str]:
    """The paths at which two descriptions differ. A list that has grown is named without its new items."""
    in_both = before.values.keys() & after.values.keys()
    return sorted(path for path in in_both if before.values[path] != after.values[path])
