"""How far any kind of archive may grow as it is unpacked."""

from dtrain.data.index.tar_members import Damage
from dtrain.errors import format_bytes

# Images hardly shrink, and raw pixels perhaps tenfold. An archive that grows by more than this is a bomb.
_MOST_GROWTH = 200
_BYTES_ALWAYS_ALLOWED = 250_000_000


def check_growth(archive_bytes: int, unpacked_bytes: int) -> None:
    """Raise `Damage` if an archive of this size may not unpack to so much."""
    limit = max(_BYTES_ALWAYS_ALLOWED, _MOST_GROWTH * archive_bytes)
    if unpacked_bytes > limit:
        raise Damage(f"it unpacks to more than {format_bytes(limit)}, the limit for its size")
