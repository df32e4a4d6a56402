"""The one rule that turns a label into a class, for every source and every command.

A run has one list of classes, in the order of the head's outputs. It is the trained head's, or else that of
`--classes`, or else the training set's. **A label is matched to that list by name.** A label that is a bare number,
in a manifest, a shard, an FFCV file or a user's dataset, first gets its name from the first of these that applies:

1. `--classes` numbers its classes (`1 cat`): the name that has this number.
2. The classes are named by numbers, as the folders `0` to `42` are: that very name. The label 16 is the class "16",
   though that is the ninth name in the order of text.
3. The name at that place in the list, counting from 0.

If nothing names the classes, the label n is the head's output n, and so is a folder called n.
"""

import posixpath
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from dtrain.config import DataConfig
from dtrain.data.doubts import doubt
from dtrain.data.index.class_list import ClassList, class_list_of
from dtrain.data.index.spelling import is_named_like_a_part, numeral, split_name, splits_named_in
from dtrain.data.index.table import is_image_name
from dtrain.data.sources.base import Sample, Source
from dtrain.data.sources.view import View
from dtrain.data.splits import Splits
from dtrain.errors import UserError, abbreviate, did_you_mean
from dtrain.runtime.logs import log
from dtrain.runtime.seeding import digest


class ClassNumbering:
    """A run's classes, and the numbering of its data's labels by them.

    Args:
        config: The run's data settings.
        train: The training set, or the only split that there is.
        head_classes: The classes of a trained head, if there is one.

    Attributes:
        classes: The name of each of the head's outputs. None if nothing names them.
    """

    def __init__(self, config: DataConfig, train: Source, head_classes: Sequence[str] | None) -> None:
        self._config = config
        self._listed = class_list_of(config) if config.classes else None
        if self._listed:
            self._listed = self._listed.as_spelled_in([*(head_classes or ()), *(train.classes or ())])

        self.classes: Sequence[str] | None = train.classes
        self._origin = "the training set"
        self._has_trained_head = bool(head_classes)
        if head_classes:
            self.classes, self._origin = head_classes, "the run's classes"
            if self._only_renames(head_classes):
                self._listed = None
        elif self._listed:
            self.classes, self._origin = self._listed.names, str(config.classes)
            self._refuse_a_title(self._listed, train)
        self._places = {name: place for place, name in enumerate(self.classes or ())}

    def _refuse_a_title(self, listed: ClassList, train: Source) -> None:
        """A title that is taken for the first class moves every other name by one. The data may show it is a class."""
        if listed.may_have_title and listed.names[0] not in (train.classes or ()):
            raise UserError(
                f"The first line of {self._origin}, {listed.names[0]!r}, may be a title or the class 0. "
                "If it is a title, remove it. If it is a class, write the names as a JSON list."
            )

    def _only_renames(self, head_classes: Sequence[str]) -> bool:
        """Whether `--classes` has words for a head that was trained on bare numbers, and knows only those."""
        if not self._listed or not set(self._listed.names).isdisjoint(head_classes):
            return False
        return all(numeral(name) is not None for name in head_classes)

    def apply(self, splits: Splits) -> Splits:
        """Every rank must call this. It returns `splits` with each label as the number of one of the head's outputs."""
        bare = {split: source for split, source in splits.items() if source.classes is None}
        numbered = {split: self.by_name(source) for split, source in splits.items() if split not in bare}
        for split, source in list(bare.items()):
            if source.wrapped_classes and self._places.keys() >= set(source.wrapped_classes):
                numbered[split] = self._relabelled(source, dict(enumerate(source.wrapped_classes)))
                del bare[split]
        if bare and self.classes:
            names = self._names_of_numbers(list(bare.values()))
            numbered |= {split: self._relabelled(source, names) for split, source in bare.items()}
        return splits | numbered

    # Labels that have names.

    def by_name(self, source: Source) -> Source:
        """`source` with its named classes numbered by their places. Bare numbers are left as they are."""
        own = list(source.classes or ())
        if source.classes is None or own == list(self.classes or ()):
            return source
        used = own
        if source.labels_at_hand:
            used = [own[int(label)] for label in np.unique(source.labels) if 0 <= label < len(own)]
        places = self._places
        if not places.keys() >= set(used):
            places = self._places_of_numerals(own) | places
        self._refuse_unknown(source, [name for name in used if name not in places])
        view = View(source, label_map=np.array([places.get(name, -1) for name in own]))
        view.classes = self.classes
        return view

    def _places_of_numerals(self, names: Sequence[str]) -> dict[str, int]:
        """The places of those of `names` that are numbers, by steps 1 and 2 of the rule: "007" is the class "7"."""
        numbers = {name: number for name in names if (number := numeral(name)) is not None}
        if not self.classes:
            return numbers
        labels = (self._listed or ClassList(self.classes)).label_of_each_name()
        is_numbered = bool(self._listed and self._listed.numbers)
        place_of_number = {
            label: self._places[name]
            for name, label in labels.items()
            if name in self._places and (is_numbered or numeral(name) is not None)
        }
        return {name: place_of_number[number] for name, number in numbers.items() if number in place_of_number}

    def _refuse_unknown(self, source: Source, unknown: list[str]) -> None:
        if not unknown:
            return
        cure = "Rename or remove them, or list every class in --classes FILE, a name a line."
        if self._has_trained_head:  # no class list can give it another output
            cure = "Rename or remove them; or give --data the folder of one split that has only the run's classes."
        hint = did_you_mean(unknown[0], self._places)
        raise UserError(
            f"{source.name} has classes that are not in {self._origin}: {abbreviate(map(repr, unknown))}.{hint} {cure}"
        )

    # Labels that are bare numbers.

    def _names_of_numbers(self, sources: list[Source]) -> dict[int, str] | None:
        """The name that each number in `sources` stands for. None if the numbers are the head's outputs as they are.

        All the sources are judged together, so that a number means the same in each.
        """
        listed = self._listed or ClassList(self.classes or ())
        if listed.numbers is not None:
            return dict(zip(listed.numbers, listed.names, strict=True))
        if listed.has_misplaced_numerals():
            return self._names_among_numerals(sources, listed)

        # Labels that are not at hand are checked against the head as they are read. Spare outputs would let one by.
        has_spare_outputs = (self._config.num_classes or 0) > len(listed.names)
        used = _used_labels([source for source in sources if source.labels_at_hand or has_spare_outputs])
        check_count_from_0(used, _names_of(sources), listed.names, self._config)
        if not self._listed and numeral(listed.names[0]) is None:
            log.info(
                f"The labels of {_names_of(sources)} are read as places in the list {abbreviate(listed.names, 3)}, "
                "counted from 0. --classes FILE gives another order."
            )
        if list(listed.names) == list(self.classes or ()):
            return None
        return dict(enumerate(listed.names))

    def _names_among_numerals(self, sources: list[Source], listed: ClassList) -> dict[int, str]:
        """Step 2 of the rule, or step 3 where the labels cannot be names."""
        by_name = {label: name for name, label in listed.label_of_each_name().items()}
        by_place = dict(enumerate(listed.names))
        used = _used_labels(sources)
        can_be_places = used <= by_place.keys()
        numbers = [numeral(name) for name in listed.names]
        is_ascending = numbers == sorted(number or 0 for number in numbers)
        cure = "give --classes FILE with each class's label before its name, as in `0,NAME`"

        if used <= by_name.keys():
            differing = [int(label) for label in sorted(used) if by_name[int(label)] != by_place.get(int(label))]
            if differing and can_be_places and not is_ascending and not self._are_written_names(sources, by_name):
                label = differing[0]
                doubt(
                    f"{_names_of(sources)}: the label {label} may be the class named {by_name[label]!r}; or a place in "
                    f"the list, as ImageFolder's labels are, which is {by_place[label]!r}. To say which, {cure}."
                )
            return by_name
        # Folders 1 to 12 with labels 0 to 11 could be in the order of text or of numbers. A user's list has one order.
        has_one_order = self._listed is not None or (len(used) == len(by_place) and is_ascending)
        if can_be_places and (has_one_order or None in numbers):
            log.info(f"{_names_of(sources)}: the labels are not all class names, so they are places in the list.")
            return by_place
        unknown = [f"{label:.15g}" for label in sorted(used - by_name.keys())]
        raise UserError(
            f"{_names_of(sources)} has labels that name no class in {self._origin}: {abbreviate(unknown)}. The classes "
            f"are {abbreviate(listed.names)}. Correct the labels; or, if they are numbered in another way, {cure}."
        )

    def _are_written_names(self, sources: list[Source], by_name: Mapping[int, str]) -> bool:
        """Whether the labels stand beside files' names, as in a manifest, and no file is in another class's folder.

        Shards, FFCV files and datasets are mostly written from an `ImageFolder`, whose labels are places.
        """
        for source in sources:
            for index, label in enumerate(source.labels.tolist()):
                folder, name = posixpath.split(source.key(index))
                folder = posixpath.basename(folder)
                if not is_image_name(name) or (folder in self._places and folder != by_name[int(label)]):
                    return False
        return True

    def _relabelled(self, source: Source, names: Mapping[int, str] | None) -> Source:
        if names is None:
            return source
        if source.labels_at_hand:
            used = [names[int(label)] for label in sorted(_used_labels([source])) if label in names]
            self._refuse_unknown(source, [name for name in used if name not in self._places])
        places = {label: self._places[name] for label, name in names.items() if name in self._places}
        if places == {place: place for place in self._places.values()}:
            return source
        return _Relabelled(source, places, self.classes, self._origin)


class _Relabelled(View):
    """A source of bare numbers, each replaced by its class's place. The numbers may be ids, far apart."""

    def __init__(self, base: Source, places: Mapping[int, int], classes: Sequence[str] | None, origin: str) -> None:
        super().__init__(base)
        self.classes = classes
        self._place_of_label = places
        self._origin = origin

    def _place(self, label: float, index: int) -> int:
        if label % 1 == 0 and int(label) in self._place_of_label:
            return self._place_of_label[int(label)]
        raise UserError(
            f"{self.describe(index)} has the label {label:.15g}, which stands for no class in {self._origin}. "
            f"The labels that do are {abbreviate(self._place_of_label)}. Correct the label, or --classes."
        )

    @cached_property
    def labels(self) -> np.ndarray:
        distinct, first_rows, which = np.unique(self._base.labels, return_index=True, return_inverse=True)
        places = [self._place(label, row) for label, row in zip(distinct.tolist(), first_rows.tolist(), strict=True)]
        return np.array(places, np.int64)[which]

    def read(self, index: int) -> Sample:
        images, label = self._base.read(index)
        return images, self._place(label, index)

    @cached_property
    def fingerprint(self) -> str:
        return digest(self._base.fingerprint, np.array(sorted(self._place_of_label.items()), np.int64))


def check_count_from_0(used: Collection[float], name: str, classes: Sequence[str], config: DataConfig) -> None:
    """Refuse the numbers `used` in the data `name`, as places among `classes`, if they may count from 1."""
    if not used or min(used) != 1 or max(used) > len(classes) or numeral(classes[0]) is not None:
        return
    message = (
        f"The labels of {name} run from 1 to {max(used):g}, so they may count from 1. Give --classes FILE with "
        f"numbered lines: `1 {classes[0]}` and so on if they do, or `0 {classes[0]}` if they count from 0."
    )
    if max(used) == len(classes):
        raise UserError(message)
    if not config.stored_class_list:  # a trained run's labels count as they did in training
        doubt(message)


def _used_labels(sources: list[Source]) -> set[float]:
    return {label for source in sources for label in np.unique(source.labels).tolist()}


def _names_of(sources: list[Source]) -> str:
    return " and ".join(source.name for source in sources)


def doubt_one_class(train: Source, classes: Sequence[str], config: DataConfig) -> None:
    """Refuse to train on one class, unless the flags ask for it. `classes` names the head's outputs."""
    used = _used(train, classes)
    if len(used) != 1 or config.classes or config.num_classes == 1:
        return
    if not config.num_classes or numeral(used[0]) is None:
        doubt(
            f"{train.name} has one class, {used[0]!r}, so there is nothing to tell apart. Give the folder that holds a "
            "folder for each class, or name the labels with --label-field. If one class is meant, list the classes in "
            "--classes FILE."
        )


def doubt_splits_as_classes(train: Source, classes: Sequence[str], config: DataConfig) -> None:
    """Refuse classes such as `train` and `val`; or `seg_train` and `seg_test`, if all are so, unlike `test tube`."""
    used = _used(train, classes)
    parts = used if all(map(is_named_like_a_part, used)) else [name for name in used if split_name(name)]
    splits = {split for name in parts for split in splits_named_in(name)}
    if len(splits) > 1 and not (config.classes or config.label_field):
        doubt(
            f"The classes of {train.name} look like splits: {abbreviate(parts)}. Give the splits with --data and "
            "--val-data, or name the labels with --label-field. If these are the classes, list them in --classes FILE."
        )


def _used(train: Source, classes: Sequence[str]) -> list[str]:
    if not train.labels_at_hand:
        return list(classes)
    return [classes[int(label)] for label in np.unique(train.labels)]
