"""`dtrain pack`: any source as shuffled WebDataset shards, with an index.

samples.py turns a sample into tar members, shards.py divides a split into shards and writes them, and index_files.py
writes the index. The shards are made in a hidden folder inside the output, which is removed last. Readers refuse an
output that still has it, and the same command continues from what it holds.
"""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from dtrain.commands.pack import index_files
from dtrain.commands.pack.samples import SampleEncoder, carried
from dtrain.commands.pack.shards import RECEIPT_SUFFIX, Packer, ShardPlan, write_in_workers
from dtrain.config import Config
from dtrain.config.packing import PackConfig
from dtrain.data.facts import digests_of, survey
from dtrain.data.image_defaults import decide_pixel_range
from dtrain.data.index.shards import index_file
from dtrain.data.splits import pick
from dtrain.data.store.measuring import measure_shards
from dtrain.data.store.shard import Shard
from dtrain.data.store.shard_files import note_as_checked
from dtrain.data.store.table_cache import TableCache
from dtrain.data.transforms import seekable
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runs.dataset import open_dataset
from dtrain.runs.own_inputs import refuse_to_replace
from dtrain.runtime.files import locked
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest

_STAMP_PATTERN = "[0-9a-f]" * 64


def pack(config: Config, packing: PackConfig, out_dir: str) -> None:
    """Write every split of `config.data` as shards in `out_dir`, or finish what an interrupted call began there.

    The same data and settings give the same bytes, with any number of workers.

    Args:
        config: Names the data. Its `seed` decides the shuffle.
        packing: The shards' size, and how the images are encoded.
        out_dir: A new or empty folder. One that already holds this very pack is left as it is.
    """
    if packing.seekable and not packing.quality and not seekable.has_jpegtran():
        raise UserError(
            "--seekable needs jpegtran to rewrite JPEGs without loss. Run `apt install libjpeg-turbo-progs` or "
            "`conda install -c conda-forge libjpeg-turbo`, or give --quality to encode every image anew."
        )
    out = Path(out_dir).expanduser()
    dataset = open_dataset(config, World())
    for source in dataset.splits.values():
        source.check_room(len(source), "shuffling, which reads every shard all the time,")

    train = pick(dataset.splits, "train")
    facts = survey(train, World())
    pixel_range = config.pixel_range or train.defaults.get("pixel_range")
    if packing.max_side or packing.quality or train.runs_user_code:  # otherwise the files are packed as they are
        pixel_range = decide_pixel_range(config, train, {}, facts, is_new_run=True)
    config = replace(config, pixel_range=pixel_range)
    encoder = SampleEncoder(config, packing, dataset.task.label_form, train.label_shape(), facts.shape[1])
    packer = Packer(dataset.splits, encoder, work=out / index_file.UNFINISHED)
    header = index_files.header(dataset, encoder)
    stamp = _stamp(packer, header)
    try:
        if not packer.work.exists() and out.is_dir() and any(out.iterdir()):
            is_known = not any(source.runs_user_code for source in dataset.splits.values())  # no stamp covers those
            if not is_known or index_files.stamp_of_whole_pack(out) != stamp:
                raise UserError(
                    f"{out} is not empty, and is not known to hold this data packed with these settings. "
                    "Pack into a new folder, or delete this one."
                )
            log.info(
                f"{out} already holds these files and labels, packed with these settings. Delete it to pack again."
            )
            return
        refuse_to_replace([*out.glob("*.tar"), out / "index.json"], vars(config))
        _write_pack(out, packer, header, stamp)
    except OSError as error:
        raise UserError(
            f"Cannot write to {out}: {error.strerror}. Put that right; the same command then continues."
        ) from None
    log.info(f"Train on it with --data {out}")


def _stamp(packer: Packer, header: dict[str, Any]) -> str:
    """A hash that changes with an image, a label, or any setting that shows in the shards, but not with a move."""
    encoder = packer.encoder
    parts = [
        header,
        *encoder.settings(),
        encoder.config.seed,
        encoder.packing.shard_samples,
        encoder.packing.shard_size,
    ]
    for split, source in packer.sources.items():
        parts += [split, source.fingerprint, digests_of(source, World()).values, source.version()]
        parts += [column.digest() for column in carried(source)]
    return digest(*parts)


def _write_pack(out: Path, packer: Packer, header: dict[str, Any], stamp: str) -> None:
    work = packer.work
    work.mkdir(parents=True, exist_ok=True)
    with locked(work / "lock"):
        plans = packer.plan()
        if not (work / stamp).exists():
            _discard_other_work(work)
            (work / stamp).touch()
        remaining = [plan for plan in plans if not packer.receipt_path(plan).exists()]
        if len(remaining) < len(plans):
            log.info(f"Continuing: {len(plans) - len(remaining)} of {len(plans)} shards are done.")
        write_in_workers(packer, remaining)

        splits = index_files.write_tables(out, packer, plans)
        _move_into_place(out, work, plans)
        _note_checksums(out, splits, TableCache(packer.encoder.config.cache_dir))
        index_files.write_index(out, header, stamp, splits)
        shutil.rmtree(work)


def _discard_other_work(work: Path) -> None:
    """Delete the shards that an interrupted pack made from other data, or with other settings."""
    for receipt in work.glob(f"*{RECEIPT_SUFFIX}"):
        shard = receipt.with_suffix(".tar")
        for path in (receipt, shard, work.parent / shard.name):
            path.unlink(missing_ok=True)
    for stamp in work.glob(_STAMP_PATTERN):
        stamp.unlink()


def _move_into_place(out: Path, work: Path, plans: list[ShardPlan]) -> None:
    for plan in plans:
        with suppress(FileNotFoundError):  # an interrupted pack has moved it already
            (work / plan.name).replace(out / plan.name)


def _note_checksums(out: Path, splits: dict[str, Any], cache: TableCache) -> None:
    """Spare the first run the reading of every shard, by which it would find out that none has been edited."""
    entries = [entry for split in splits.values() for entry in split["shards"]]
    shards = [Shard(str(out / entry["name"]), sha256=entry["sha256"]) for entry in entries]
    for shard in measure_shards(shards, str(out), timeout=0, world=World()):
        note_as_checked(shard, cache)
