"""`dtrain doctor`: what is wrong with a run's data, what holds its speed back, and whether its ranks are sound."""

from dtrain.commands.doctor.census import take_census
from dtrain.commands.doctor.cluster import check_cluster
from dtrain.commands.doctor.timing import time_stages
from dtrain.config import Config
from dtrain.distributed.launch import launch
from dtrain.runs.parts import Objects
from dtrain.runs.plan import make_plan
from dtrain.runtime import logs

_ANY_NUMBER = 2**31


def examine(config: Config, only: str | None) -> int:
    """Every rank must call this. It examines a run without training it, and prints a report.

    Args:
        config: The run's settings.
        only: "data", "speed" or "cluster" for one examination, or None for the first two.

    Returns:
        The exit status: 1 if the data or the cluster has faults, and otherwise 0.
    """
    config.check_recipe()
    faults = 0
    with launch(config) as (world, _):
        logs.configure_logging(world.rank, "stdout")
        if only == "cluster":
            faults = check_cluster(world)
        if only in (None, "data"):
            faults = take_census(config, world)
        if only in (None, "speed"):
            # Unreadable images are the census's business, and must not stop the timing.
            forgiving = config.overridden(max_bad_samples=_ANY_NUMBER)
            time_stages(make_plan(forgiving, Objects(), world), world)

    # torchrun kills the other ranks as soon as one fails, so only the rank that prints the report may fail.
    if faults and world.rank == 0:
        return 1
    return 0
