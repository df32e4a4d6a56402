"""Telling a file that cannot be read from a machine that cannot read files."""

from dtrain.errors import StorageOutage, UserError
from dtrain.runtime.resources import limit_reached
from dtrain.runtime.slurm_job import is_outage


def raise_unless_of_the_file(error: OSError, path: str) -> None:
    """Raise the true cause of `error` if any other file could have met it too, so that `path` is not blamed."""
    if cure := limit_reached(error):
        raise UserError(cure) from None
    if is_outage(error):
        raise StorageOutage(
            f"The file system of {path} is failing: {error.strerror}. Run the same command once it is back."
        ) from None
