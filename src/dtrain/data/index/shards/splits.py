"""Each split's tar shards as a source, with the classes, groups and folds that the flags and their index give."""

from collections.abc import Sequence

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data.index.categories import Categories, MissingGroups
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.formats import Request
from dtrain.data.index.labels.vectors import LabelReading, wants_one_class
from dtrain.data.index.shards import patterns
from dtrain.data.index.shards.discovery import discover
from dtrain.data.index.shards.index_file import Index, PackedShard
from dtrain.data.index.shards.packed import PackedColumns
from dtrain.data.index.shards.tar import Fields, tar_format
from dtrain.data.index.spelling import SPLITS
from dtrain.data.sources.base import WHOLE, Source
from dtrain.data.store.measuring import measure_shards
from dtrain.data.store.sharded_source import MOST_SAMPLES_IN_MEMORY, ShardedSource
from dtrain.errors import UserError, abbreviate


def open_splits(request: Request) -> dict[str, Source]:
    """Every rank must call this. Rank 0 lists the shards for all."""
    shown = patterns.shown(request.text)
    world = request.world
    sources: dict[str, Source] = {}
    for index in world.broadcast(discover(request.text, request.config.fetch_timeout) if world.rank == 0 else []):
        for split in (*SPLITS, WHOLE):
            if split in index.splits:
                sources[split] = _open_split(shown if split == WHOLE else f"{shown} ({split})", index, split, request)
        if not sources:
            raise UserError(
                f"{shown} has no train, val or test split, only {abbreviate(index.splits)}. "
                "Name the shards by a pattern."
            )
    return sources


def _open_split(name: str, index: Index, split: str, request: Request) -> Source:
    config = request.config
    shards = measure_shards(index.splits[split], name, config.fetch_timeout, request.world)
    fields = _fields(index, config, request.labelled)
    in_pack = [shard for shard in shards if isinstance(shard, PackedShard)]
    packed = PackedColumns(in_pack, index, fields, config.fetch_timeout) if len(in_pack) == len(shards) else None

    group_field = _group_field(index, in_pack, config) if request.labelled else None
    fold_field = config.fold_field if request.labelled and split in ("train", WHOLE) else None
    groups = packed.texts(group_field) if packed and group_field else None
    folds = packed.texts(fold_field) if packed and fold_field else None
    fields = fields._replace(group=None if groups else group_field, fold=None if folds else fold_field)
    fields = fields._replace(finds_group=request.labelled and config.group_field is None and not in_pack)

    source = ShardedSource(name, shards, tar_format(fields), config, request.world, packed)
    source.classes = _class_names(index, fields)
    source.label_form = None if config.label_field else index.label_form
    source.lists_tags = fields.form == "tags" and not index.classes and len(config.label_field) <= 1
    source.defaults = index.settings
    if packed and packed.has_labels_on_disk() and len(source) <= MOST_SAMPLES_IN_MEMORY:
        source.labels_at_hand = True
    # Where nothing is held out, no shard is opened just to look for groups.
    holds_out = config.draws_validation_set or config.val_data or config.test_data or len(index.splits) > 1
    may_have_groups = fields.group or (fields.finds_group and (holds_out or source.labels_at_hand))
    source.groups = _scanned_groups(source) if may_have_groups and len(source) else groups
    source.folds = source.scan().folds if fields.fold else folds
    return source


def _group_field(index: Index, in_pack: Sequence[PackedShard], config: DataConfig) -> str | None:
    """Data that was packed with groups keeps them, since a split that ignored them would leak."""
    if config.group_field == NO_COLUMN:
        return None
    if index.group_field and not any(shard.split.fields for shard in in_pack):
        return None  # a test set from elsewhere, packed without groups
    return config.named_group or index.group_field


def _scanned_groups(source: ShardedSource) -> Categories | None:
    first = source.first_table()
    if first.groups is None:
        return None
    if not first.groups[0]:  # a mistyped flag is refused before all shards are scanned
        raise MissingGroups(
            f"--group-field {first.groups.field}: the first sample of {first.name} has no such field or key "
            f"({first.fields}). Name a field, or json.KEY for a key in one."
        )
    groups = source.scan().groups
    assert groups is not None
    if groups.names[0] == "" or len(groups.codes) < len(source):
        where = source.describe(int(np.argmin(groups.codes))) if groups.names[0] == "" else f"A shard of {source.name}"
        raise UserError(f"{where} has no group in {groups.field!r}. Give every sample one, or --group-field ignore.")
    return groups


def _fields(index: Index, config: DataConfig, labelled: bool) -> Fields:
    form = config.label_form or (None if config.label_field else index.label_form)
    listed = class_list_of(config)
    names = index.classes or (listed.names if listed else ())
    if form == "tags" and not names:
        names = [str(number) for number in range(config.num_classes or 0)]
    classes = {name: number for number, name in enumerate(names)}
    if listed and not index.classes:
        classes = listed.label_of_each_name()

    reading = LabelReading()  # only tags change how a shard's labels are read
    if form == "tags":
        reading = LabelReading.of(config)._replace(form="tags")
        classes = {name: classes[name] for name in names}  # one for each value of a label, in their order
    images = tuple(config.image_field or index.image_field)
    fields = Fields(images, tuple(config.label_field), labelled, classes, reading, form=form)
    return fields._replace(wants_one_class=wants_one_class(form, _class_names(index, fields), config))


def _class_names(index: Index, fields: Fields) -> list[str] | None:
    """The name of each class number, or of each value of a vector."""
    if len(fields.label) > 1:
        return [name.removeprefix("json.") for name in fields.label]
    if fields.form == "tags" and fields.classes:
        return list(fields.classes)
    return index.classes
