"""Every sample's group or fold: from the file that `dtrain pack` wrote, or from a scan of every shard."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from dtrain.data.index.categories import MAX_NAME_LENGTH, Categories, MissingGroups
from dtrain.data.index.shards.tar_fields import Members
from dtrain.data.index.shards.tar_headers import MAX_FIELD_BYTES
from dtrain.data.store import transfer
from dtrain.data.store.per_rank import all_gather_by_shard, own_shards
from dtrain.data.store.shard_files import ShardFiles
from dtrain.distributed.world import World
from dtrain.errors import UserError, abbreviate
from dtrain.runtime.files import CacheError, atomic, cache_folder
from dtrain.runtime.logs import log
from dtrain.runtime.progress import track
from dtrain.runtime.seeding import digest

PACKED_FIELD = "meta.json"  # the member in which `dtrain pack` keeps a sample's group and fold
_MAX_BYTES_PER_SAMPLE = 4 * MAX_NAME_LENGTH


def read_packed(location: str, wanted: str, count: int, timeout: float) -> Categories | None:
    """The field `wanted` of `count` samples, from a pack's file; or None if the file or that field is not there."""
    try:
        data = transfer.read_whole(location, _MAX_BYTES_PER_SAMPLE * (count + 1), timeout)
    except transfer.Missing:
        return None
    with suppress(ValueError, AttributeError, RecursionError):
        cells = json.loads(data).get(wanted)
        if cells is None:
            return None
        if isinstance(cells, list) and len(cells) == count and all(isinstance(cell, str) for cell in cells):
            return Categories.of(wanted, cells)
    raise UserError(f"{location} is damaged, or belongs to other shards. Restore it, or delete it.")


def scan_field(files: ShardFiles, wanted: str, flag: str, world: World, cache_dir: str | None) -> list[str]:
    """Every rank must call this. It reads the field `wanted` of every sample, unless some node's cache has it.

    A sample that lacks the field gets "".
    """
    numbers = own_shards(len(files.shards), world)
    files.confirm(numbers)
    entry_name = digest(files.stamp(), wanted)[:32]
    kept = None
    if world.local_rank == 0:
        with suppress(OSError, ValueError, CacheError):
            kept = json.loads((cache_folder(cache_dir, "scans") / entry_name).read_bytes())
    (rank_with_it,) = world.all_reduce_max(-1 if kept is None else world.rank)
    if rank_with_it >= 0:
        return list(world.broadcast(kept, rank_with_it) or ())

    log.info(f"{flag} {wanted}: no index holds this field, so {len(files.shards)} shards are scanned once.")
    own_results = []
    for number in track(numbers, len(numbers), "Scanning shards"):
        own_results.append(json.dumps(files.map_samples(number, partial(_read_text, wanted))).encode())
    by_shard = all_gather_by_shard(own_results, len(files.shards), world)
    cells = [cell for of_shard in by_shard for cell in json.loads(of_shard)]
    if world.local_rank == 0:
        with suppress(OSError, CacheError), atomic(cache_folder(cache_dir, "scans") / entry_name, False) as file:
            file.write(json.dumps(cells).encode())
    return cells


def check_first_sample(files: ShardFiles, number: int, wanted: str) -> None:
    """Refuse a mistyped `--group-field` by the first sample of the shard `number`, before all shards are scanned."""
    text, fields = files.map_samples(
        number, lambda descriptor, members: (_read_text(wanted, descriptor, members), list(members)), most=1
    )[0]
    if not text:
        raise MissingGroups(
            f"--group-field {wanted}: the first sample of {files.name(number)} has no such field or key, only the "
            f"fields {abbreviate(fields, 20)}. Name a field, or json.KEY for a key in one."
        )


def _read_text(wanted: str, descriptor: int, members: Members) -> str:
    """`patient` is the field `patient` or `patient.txt`, or a key in a JSON field. `json.patient` names both."""
    for field in (wanted.lower(), f"{wanted.lower()}.txt"):
        if field in members:
            return _content(descriptor, members[field]).strip()[:MAX_NAME_LENGTH]
    for field, key in _places_in_json(wanted):
        if field in members:
            with suppress(ValueError, AttributeError, RecursionError):  # it is no JSON object
                value = json.loads(_content(descriptor, members[field])).get(key)
                if isinstance(value, str | int | float):
                    return str(value).strip()[:MAX_NAME_LENGTH]
    return ""


def _places_in_json(wanted: str) -> Sequence[tuple[str, str]]:
    """The fields that may hold `wanted`, each with the key that it would have there."""
    field, _, key = wanted.rpartition(".")
    return (field.lower(), key), ("json", wanted), (PACKED_FIELD, wanted)


def _content(descriptor: int, span: tuple[int, int]) -> str:
    offset, size = span
    return os.pread(descriptor, min(size, MAX_FIELD_BYTES), offset).decode("utf-8-sig", errors="replace")
