"""Whether a global batch can be shared among so many ranks."""

from dtrain.data.sampling.sampler import micro_batches, split_evenly
from dtrain.data.transforms import mixing
from dtrain.errors import UserError
from dtrain.models.modes import uses_batch_statistics
from dtrain.runs.plan import Plan


def check_batch_split(plan: Plan, world_size: int) -> list[range]:
    """Each rank's share of a batch, if none is empty, splits a mixed pair or leaves batch norm one sample."""
    config, unit = plan.config, mixing.group_size(plan.config)
    least = 2 if uses_batch_statistics(plan.model) else 1

    def works(ranks: int, cap: int | None) -> bool:
        sizes = {len(share) for share in split_evenly(config.batch_size, ranks, unit)}
        return min(sizes) > 0 and all(len(piece) >= least for n in sizes for piece in micro_batches(n, cap, unit))

    if not works(world_size, None):
        most = next((ranks for ranks in range(min(world_size, config.batch_size), 0, -1) if works(ranks, None)), 0)
        why = "batch norm needs 2 samples on each" if least > 1 else "each needs a sample, or a pair to mix"
        raise UserError(
            f"--batch-size {config.batch_size} is the global batch, and too small for {world_size} ranks: {why}. "
            f"Raise it to {world_size * max(least, unit)}" + (f", or use at most {most} ranks." if most else ".")
        )
    if (config.micro_batch_size or unit) < unit or not works(world_size, config.micro_batch_size):
        raise UserError(
            f"--micro-batch-size {config.micro_batch_size} would split a mixed pair, or leave batch norm a single "
            "sample. Raise it."
        )
    return split_evenly(config.batch_size, world_size, unit)
