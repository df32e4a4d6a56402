"""Whether a global batch can be divided among so many ranks, and into micro-batches."""

from dtrain.data.sampling.sampler import micro_batches, split_evenly
from dtrain.data.transforms import mixing
from dtrain.errors import UserError
from dtrain.models.modes import uses_batch_statistics
from dtrain.models.sync_batch_norm import communicates_in_forward
from dtrain.runs.plan import Plan


def check_batch_split(plan: Plan, world_size: int) -> list[range]:
    """Each rank's rows of a global batch.

    It refuses a split that leaves a rank without a sample, parts a pair that Mixup blends, or gives batch norm a
    single sample.
    """
    batch_size, micro_batch_size = plan.config.batch_size, plan.config.micro_batch_size
    group_size = mixing.group_size(plan.config)
    fewest_samples = 2 if uses_batch_statistics(plan.model) else 1

    def works(ranks: int, micro_batch_size: int | None) -> bool:
        local_sizes = {len(rows) for rows in split_evenly(batch_size, ranks, group_size)}
        if 0 in local_sizes:
            return False
        pieces = [piece for size in local_sizes for piece in micro_batches(size, micro_batch_size, group_size)]
        return min(map(len, pieces)) >= fewest_samples

    if not works(world_size, None):
        why = "batch norm needs 2 samples on each" if fewest_samples > 1 else "each needs a sample, or a pair to mix"
        cure = f"Raise it to {world_size * max(fewest_samples, group_size)}"
        for ranks in range(min(world_size, batch_size), 0, -1):
            if works(ranks, None):
                cure += f", or use at most {ranks} ranks"
                break
        raise UserError(
            f"--batch-size {batch_size} is the global batch, and too small for {world_size} ranks: {why}. {cure}."
        )
    if micro_batch_size and (micro_batch_size < group_size or not works(world_size, micro_batch_size)):
        raise UserError(
            f"--micro-batch-size {micro_batch_size} would split a mixed pair, or leave batch norm a single sample. "
            "Raise it."
        )
    return split_evenly(batch_size, world_size, group_size)


def micro_batch_rows(plan: Plan, world_size: int, rank: int) -> list[range]:
    """The rows of each micro-batch within the part of a global batch that `rank` has. It refuses a bad split.

    Ranks with parts of different sizes may need different numbers of micro-batches. `SyncBatchNorm` communicates in
    every forward pass, so a rank with one more would wait for ever. With it, all take as many as the largest part.
    """
    config = plan.config
    group_size = mixing.group_size(config)
    local_sizes = [len(rows) for rows in check_batch_split(plan, world_size)]
    if not communicates_in_forward(plan.model):
        return micro_batches(local_sizes[rank], config.micro_batch_size, group_size)

    count = len(micro_batches(max(local_sizes), config.micro_batch_size, group_size))
    fewest_samples = 2 if uses_batch_statistics(plan.model) else 1
    if any(len(rows) < fewest_samples for size in set(local_sizes) for rows in split_evenly(size, count, group_size)):
        raise UserError(
            f"Synchronized batch norm needs equally many micro-batches on each rank, but --micro-batch-size "
            f"{config.micro_batch_size} makes {count} of the largest part of the batch, and the smallest part has only "
            f"{min(local_sizes)} sample(s). Raise --micro-batch-size, or make --batch-size a multiple of "
            f"{world_size * group_size}."
        )
    return split_evenly(local_sizes[rank], count, group_size)
