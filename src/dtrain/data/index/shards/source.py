"""One split's shards as a random-access source."""

import os
from bisect import bisect_right
from functools import cached_property, partial

import numpy as np

from dtrain.config import DataConfig
from dtrain.config.labels import NO_COLUMN
from dtrain.data import format1
from dtrain.data.index import vector_labels
from dtrain.data.index.categories import Categories
from dtrain.data.index.class_list import class_list_of
from dtrain.data.index.shards import tar, text_fields
from dtrain.data.index.shards.container import Tars
from dtrain.data.index.shards.index import Index
from dtrain.data.index.shards.labels import Scan, forget_scan, read_label_table, scan_shards
from dtrain.data.index.vector_labels import LabelReading
from dtrain.data.sources.base import WHOLE, Sample, Source
from dtrain.data.sources.shard_set import ShardSet
from dtrain.data.store import locations
from dtrain.data.store.byte_cache import Store
from dtrain.data.store.fetcher import ShardFetcher
from dtrain.data.store.measuring import current_checksums, measure_shards
from dtrain.data.store.shard_files import ShardFiles
from dtrain.distributed.world import World
from dtrain.errors import UserError
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest

_MOST_LABELS_AT_HAND = 20_000_000
# Where an index gives counts but no checksums, the first shards stand for all. These limits are part of a run's
# identity, and hold on a disk too, so that data is the same after it has moved to a server.
_MOST_SHARDS_COMPARED = 16
_MOST_SAMPLES_COMPARED = 10_000


class Shards(Source):
    """Every rank must build this together, and ask for its `labels` together: the ranks share the work.

    Samples are numbered through the shards in order. With counts from an index, no shard is opened until one of its
    samples is read. Without them, all shards are scanned once.

    Args:
        name: What messages call the source.
        index: The dataset's shards.
        split: Which of `index.splits` to open.
        config: The run's data settings.
        world: The ranks.
        labelled: False if the samples need no labels.
    """

    def __init__(self, name: str, index: Index, split: str, config: DataConfig, world: World, labelled: bool) -> None:
        self.name = name
        self.label_form = None if config.label_field else index.label_form
        self._wanted_form = config.label_form or self.label_form
        self._fields = _fields(index, config, labelled, as_tags=self._wanted_form == "tags")
        self.classes = _class_names(index, config, self._fields)
        self.lists_tags = self._wanted_form == "tags" and not index.classes and len(config.label_field) <= 1
        self._wants_one_class = vector_labels.wants_one_class(self._wanted_form, self.classes, config)
        self.defaults = index.settings
        self._world = world
        self._cache_dir = config.cache_dir
        self._timeout = config.fetch_timeout
        self._index_table = index.tables.get(split)
        # The index's table has the labels that were packed, which need not be the field that the user asks for.
        is_read_as_packed = not config.label_field and (index.label_form or self._wanted_form != "tags")
        self._label_table = self._index_table if is_read_as_packed else None
        self._packed_label_shape = (index.label_width,) if index.label_form else ()

        measured = measure_shards(index.splits[split], name, config, world)
        shards = measured.shards
        store = Store(config.cache_dir, config.cache_size)
        self._files = ShardFiles(measured, Tars(self._fields), store, config.fetch_timeout)
        self._files.on_change = partial(forget_scan, self._files, config.cache_dir)
        self._unverified: set[int] = set()  # the shards whose tables have yet to be compared with the scan

        index_has_counts = all(shard.count is not None for shard in shards)
        if index_has_counts:
            self._counts = np.array([shard.count for shard in shards], np.int64)
        else:
            self._counts = self._scan.counts
        self._index_has_counts = index_has_counts
        self._starts = [0, *np.cumsum(self._counts).tolist()]  # each shard's first index, then the total
        self.labels_at_hand = not index_has_counts or self._label_table_is_cheap()

        fetcher = ShardFetcher(name, self._files, self._counts) if any(self._files.needs_fetch) else None
        self.shards = ShardSet(self._counts, fetcher)

        self._field_file = index.field_files.get(split)
        group_field = _group_field(index, split, config)
        if labelled and len(self) and group_field:
            self.groups = self._read_groups(group_field)
        if labelled and config.fold_field and split in ("train", WHOLE):
            self.folds = self._packed(config.fold_field) or self._scanned(config.fold_field, "--fold-field")

    def _read_groups(self, field: str) -> Categories:
        groups = self._packed(field)
        if groups is None:
            text_fields.check_first_sample(self._files, self._locate(0)[0], field)
            groups = self._scanned(field, "--group-field")
        if groups.names[0] == "":
            example = self.describe(int(np.argmin(groups.codes)))
            raise UserError(f"--group-field {field}: the sample {example} has no group. Give it one.")
        return groups

    def _packed(self, field: str) -> Categories | None:
        if not self._field_file:
            return None
        return text_fields.read_packed(self._field_file, field, len(self), self._timeout)

    def _scanned(self, field: str, flag: str) -> Categories:
        return Categories.of(field, text_fields.scan_field(self._files, field, flag, self._world, self._cache_dir))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> Sample:
        number, table, row = self._locate(index)
        label = table.labels[row]
        if label.ndim and self._wants_one_class:
            (label,) = vector_labels.as_classes(label[None], self._wanted_form, lambda _: self.describe(index))
        return self._files.read_images(number, row), label

    def label_shape(self) -> tuple[int, ...]:
        if self._label_table and not self._wants_one_class:
            return self._packed_label_shape
        return super().label_shape()

    def key(self, index: int) -> str:
        _, table, row = self._locate(index)
        return table.keys[row]

    def describe(self, index: int) -> str:
        number, table, row = self._locate(index)
        return f"{table.keys[row]} in {self._files.name(number)}"

    def describe_fields(self) -> str:
        number, _, _ = self._locate(0)
        return self._files.describe_fields(number, self._fields)

    def _locate(self, index: int) -> tuple[int, tar.Table, int]:
        """The number of the shard that holds the sample, that shard's table, and the sample's row in it."""
        number = bisect_right(self._starts, index) - 1
        table = self._files.table(number)
        if number in self._unverified:
            if self._scan.digests[number] != table.version():
                raise self._files.changed(number)
            self._unverified.discard(number)
        return number, table, index - self._starts[number]

    @cached_property
    def labels(self) -> np.ndarray:
        labels = None
        if self._label_table:
            labels = read_label_table(self._label_table, (len(self), *self._packed_label_shape), self._timeout)
        if labels is None:
            labels = self._scan.labels
        if labels.ndim == 2 and self._wants_one_class:
            return vector_labels.as_classes(labels, self._wanted_form, self.describe)
        return labels

    def _label_table_is_cheap(self) -> bool:
        if not self._label_table:
            return False
        return os.path.exists(self._label_table) and len(self) <= _MOST_LABELS_AT_HAND

    @cached_property
    def _scan(self) -> Scan:
        scan = scan_shards(self._files, self.name, self._world, self._cache_dir)
        self._unverified = set(range(len(scan.digests)))
        return scan

    @cached_property
    def fingerprint(self) -> str:
        names_and_sizes = [(locations.name_of(shard.location), shard.size) for shard in self._files.shards]
        return digest(self._counts, *names_and_sizes)

    def version(self) -> str:
        """The index's checksums; or else the samples' keys and labels, as far as they are known without a full scan."""
        return self._known_version

    @cached_property
    def _known_version(self) -> str:
        shards = self._files.shards
        if all(shard.sha256 for shard in shards):
            return digest(*current_checksums(shards, self._index_table))
        if not all(shard.version or shard.sha256 for shard in shards):
            log.warning(
                f"{self.name} comes with no checksums, ETags or dates, so the copies in the cache are taken to be "
                f"current. If you pack its shards again, delete {self._files.store.folder.parent} on every node."
            )
        if not self._index_has_counts:
            return digest(*self._scan.digests)

        within_limit = bisect_right(self._starts, _MOST_SAMPLES_COMPARED) - 1
        compared = min(max(within_limit, 1), _MOST_SHARDS_COMPARED)
        if compared < len(shards):
            log.warning(
                f"The index of {self.name} has no checksums, so labels are compared with an earlier run's in only "
                f"the first {compared} of its {len(shards):,} shards. If you correct others, give --fresh."
            )
        return digest(*(self._files.table(number).version() for number in range(compared)))

    def stamp(self) -> str:
        self._files.confirm(range(len(self._files.shards)))
        return self._files.stamp()


def _group_field(index: Index, split: str, config: DataConfig) -> str | None:
    """Data that was packed with groups keeps them, since a split that ignored them would leak."""
    if config.group_field == NO_COLUMN:
        return None
    if index.group_field and not any(shard.has_fields for shard in index.splits[split]):
        return None  # a test set from elsewhere, packed without groups
    return config.group_field or index.group_field


def _fields(index: Index, config: DataConfig, labelled: bool, as_tags: bool) -> tar.Fields:
    listed = class_list_of(config)
    names = index.classes or (listed.names if listed else ())
    if as_tags and not names:
        names = [str(number) for number in range(config.num_classes or 0)]
    classes = {name: number for number, name in enumerate(names)}
    if listed and not index.classes and format1.rules(config).numbers_are_matched_by_name:
        classes = listed.label_of_each_name()

    # Only tags change what a scan finds. Other forms share their tables in the cache, with or without --task.
    reading = LabelReading()
    if as_tags:
        reading = LabelReading.of(config)._replace(form="tags")
        classes = {name: classes[name] for name in names}  # one for each value of a label, in their order
    return tar.Fields(
        images=config.image_field or index.image_field,
        label=config.label_field,
        labelled=labelled,
        classes=classes,
        reading=reading,
    )


def _class_names(index: Index, config: DataConfig, fields: tar.Fields) -> list[str] | None:
    """The name of each class number, or of each value of a vector."""
    if len(fields.label) > 1:
        return [name.removeprefix("json.") for name in fields.label]
    if fields.reading.form == "tags" and fields.classes:
        return list(fields.classes)
    return index.classes
