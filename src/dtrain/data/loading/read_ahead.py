"""How many batches a loader has under way, and into how many parts it cuts them.

One slow file stalls its rank, and at the next all-reduce every other rank too. Among hundreds of ranks some file is
slow in nearly every step. A read that takes 200 ms is hidden only if it began 200 ms before its batch is needed, which
with steps of 15 ms is 14 batches ahead.
"""

import math

from dtrain.runtime import resources

LEAST_DEPTH = 3  # the batch that is asked for, and two ahead of it
_DEFAULT_MOST_DEPTH = 32
_MOST_DEPTH = 256
_DEFAULT_MOST_BYTES = 512_000_000
_DEFAULT_SHARE_OF_MEMORY = 0.05
_PARTS_FOR_EACH_WORKER = 4


def training_depth(batch_bytes: int, budget: int | None, ranks_on_node: int) -> int:
    """Return the most batches that a rank's training loader has under way. It is never below `LEAST_DEPTH`.

    Args:
        batch_bytes: The size of the rank's largest batch, as uint8.
        budget: `--read-ahead`: the bytes that those batches may take. By default the ranks of a node together take
            5% of its free memory, and each at most 512 MB and 32 batches.
        ranks_on_node: How many ranks share the node's memory.
    """
    if budget is not None:
        return max(LEAST_DEPTH, min(_MOST_DEPTH, budget // batch_bytes))
    default = min(_DEFAULT_MOST_BYTES, int(resources.free_memory() // ranks_on_node * _DEFAULT_SHARE_OF_MEMORY))
    return max(LEAST_DEPTH, min(_DEFAULT_MOST_DEPTH, default // batch_bytes))


def parts_of_batch(samples: int, workers: int, place: int) -> int:
    """Return how many parts to cut a batch into, if it is number `place` of those under way, counted from 1.

    All the workers share a batch that is needed soon. But every part costs the rank a message, so a batch that has
    time is cut into fewer: with 16 workers, the 32nd is cut in two. The queue still holds several parts for each
    worker, and workers that keep up with the steps render the batch in a quarter of the time until it is needed.
    """
    enough = math.ceil(_PARTS_FOR_EACH_WORKER * workers / place)
    return max(1, min(samples, workers, enough))
