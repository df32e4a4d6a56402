"""`dtrain doctor`: what is wrong with a run's data, and what holds its speed back."""

from dataclasses import replace

from dtrain.commands.doctor.census import take_census
from dtrain.commands.doctor.timing import time_stages
from dtrain.config import Config
from dtrain.distributed.launch import launch
from dtrain.runs.parts import Objects
from dtrain.runs.plan import make_plan
from dtrain.runtime import logs


def examine(config: Config, only: str | None) -> int:
    """1 if the data has faults, otherwise 0."""
    with launch(config) as (world, _):
        logs.configure_logging(world.rank, "stdout")
        faults = take_census(config, world) if only != "speed" else 0
        if only != "data":
            forgiving = replace(config, max_bad_samples=2**31)
            time_stages(make_plan(forgiving, Objects(), world), world)
    return int(faults > 0 and world.rank == 0)
