"""`Source`, the base class of everything that dtrain reads samples from."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from dtrain.config.labels import LabelForm
from dtrain.data.index.categories import Categories
from dtrain.data.transforms.decode import Stored
from dtrain.distributed.world import World
from dtrain.errors import BadImage, UserError
from dtrain.runtime.seeding import digest, key, preserve_global_rng

# A sample's images, still as they are stored, and its label. There is one image, unless several are stacked as
# channels. The label is a row of `Source.labels`: a number where those are [N], a vector where they are [N, K].
Sample = tuple[tuple[Stored, ...], Any]

# Opening some data gives a source for each split: "train", "val" or "test". Data without splits has this one key.
WHOLE = "all"


class Source:
    """One split of a dataset: labelled images that can be read by index, in any order.

    A source neither shuffles, decodes nor augments. The sampler picks the indices, and the loader's workers call
    `read`, from several threads or forked processes at once.

    A subclass sets `name` and `labels`, and defines `read` and `fingerprint`. The rest is optional::

        class PhotoList(Source):
            def __init__(self, paths, labels):
                self.name = "my photos"
                self.labels = np.array(labels, np.int64)
                self.paths = paths

            def read(self, index):
                return (self.paths[index].read_bytes(),), self.labels[index]

            @property
            def fingerprint(self):
                return digest([path.name for path in self.paths], self.labels)

    For `--data` to open it, give it a row in `FORMATS` (formats.py).

    Attributes:
        name: What messages call this source.
        labels: An array with a row for each sample: int64 class numbers, int8 tags, or float64 targets.
        labels_at_hand: False if `labels` is a property that has to read the whole dataset. dtrain then asks for it
            only where it must, and the subclass defines `__len__`.
        classes: The name of each class number, or of each value of a vector. None if they have no names.
        label_form: What the labels are known to be, where they are vectors. The task then needs no `--task`.
        lists_tags: Whether each sample listed its tags, so that a class which `classes` lacks is absent from all.
        wrapped_classes: Where `classes` is None, those of the dataset that this one is a part of, if it has any.
        groups: Each sample's group, if `--group-field` names a column or field that this source has.
        folds: Likewise each sample's fold, by `--fold-field`.
        defaults: Settings that suit this dataset, such as its `mean` and `std`. The user's own override them.
        block_sizes: int64 [blocks], where consecutive samples are cheap to read together, as those of one large file
            are. With [3, 0, 2], samples 0 to 2 are in block 0, and samples 3 and 4 in block 2. None if any sample
            is as cheap to read as any other.
        is_fetched: Whether reading a sample may first bring its whole block into the byte cache. dtrain then reads
            no sample that it can do without, and calls `fetch_ahead`.
        runs_user_code: Whether `read` calls the user's code, which may give another result each time.
    """

    name: str
    labels: Any  # an array; subclasses make it an attribute or a cached property
    labels_at_hand = True
    classes: Sequence[str] | None = None
    label_form: LabelForm | None = None
    lists_tags = False
    wrapped_classes: Sequence[str] | None = None
    groups: Categories | None = None
    folds: Categories | None = None
    defaults: dict[str, Any] = {}  # noqa: RUF012 - replaced, never changed in place
    block_sizes: np.ndarray | None = None
    is_fetched = False
    runs_user_code = False

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, index: int) -> Sample:
        """Return `(images, label)`. Each image is an encoded file's bytes, or uint8 pixels [H, W, C].

        Raises:
            BadImage: This one sample cannot be read. It counts against `--max-bad-samples`.
        """
        raise NotImplementedError

    def fetch_ahead(self, blocks: Sequence[int]) -> None:
        """Start fetching the blocks with these numbers, the most urgent first, and keep them. Returns at once."""

    def check_room(self, blocks: int, purpose: str) -> None:
        """Raise a `UserError` if the byte cache cannot hold so many blocks at once. `purpose` goes into the message."""

    def label_shape(self) -> tuple[int, ...]:
        """() if a label is one number, and (K,) if it is a vector. This never reads the whole dataset."""
        if self.labels_at_hand:
            return tuple(self.labels.shape[1:])
        with preserve_global_rng():
            for index in range(len(self)):
                with suppress(BadImage):
                    return np.shape(self.read(index)[1])
        return ()

    @property
    def fingerprint(self) -> str:
        """A hash of the samples' names and labels, which takes no reading. It leaves out where the data lies."""
        raise NotImplementedError

    def version(self) -> str:
        """What tells this data from other data with the same `fingerprint`, where its `facts` do not.

        For remote shards it is a hash of their checksums. It too leaves out where the data lies.
        """
        return ""

    def facts(self, world: World, rows: np.ndarray | None = None) -> np.ndarray | None:
        """Every rank must call this. It returns `FACTS` [rows, images of a sample], by default for all the rows.

        The result is None for a source that is not read ahead of training, such as remote shards or a user's dataset.
        """
        return None

    def known_facts(self, rows: np.ndarray) -> np.ndarray | None:
        """What `facts` has already returned for these rows, or None. It reads nothing."""
        return None

    def stand_in_digests(self, rows: np.ndarray) -> np.ndarray:
        """uint64 [rows], by which samples without `facts` are known: a number for the source, plus each index."""
        return np.uint64(key(self.fingerprint, self.version())) + rows.astype(np.uint64)

    def stamp(self) -> str:
        """A hash that changes when an image does. It names this source's entry in the byte cache."""
        return digest(self.fingerprint, self.version())

    @property
    def pixels(self) -> np.ndarray | None:
        """All images as uint8 [N, H, W, C], if the source holds them as one such array."""
        return None

    def key(self, index: int) -> str:
        """The sample's name within its dataset, such as its relative path."""
        return str(index)

    def describe(self, index: int) -> str:
        """Where the user can find the sample, for messages."""
        return f"{self.key(index)} in {self.name}"

    def describe_fields(self) -> str:
        """Which of a sample's fields are read, for the lines that open a run; or "" if it has no fields."""
        return ""

    def unreadable(self, index: int, error: BadImage) -> UserError:
        """The error to raise when a sample that cannot be read stops the run."""
        return UserError(
            f"Cannot read the image {self.describe(index)}: {error}. Replace it, or allow some with "
            "--max-bad-samples N. `dtrain doctor` lists them all."
        )
