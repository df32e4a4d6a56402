"""One sample as the members of a WebDataset shard: its images' files, and its label."""

import io
import json
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg

from dtrain.config import Config
from dtrain.config.labels import LabelForm
from dtrain.config.packing import PackConfig
from dtrain.data.facts import FACTS, facts_of
from dtrain.data.index.categories import Categories
from dtrain.data.index.shards.tar_fields import PACKED_FIELD
from dtrain.data.sources.base import Source
from dtrain.data.transforms import seekable
from dtrain.data.transforms.decode import Stored, decode, file_ending, to_pillow
from dtrain.data.transforms.geometry import shrink
from dtrain.runtime.seeding import key, seed_global_rng

_DEFAULT_QUALITY = 90
_KEY_CHARACTERS_KEPT = 70  # a plain tar header has room for a name of 100


@dataclass(frozen=True)
class SampleEncoder:
    """Turns samples into what `webdataset.TarWriter` takes.

    Attributes:
        config: The data's settings.
        packing: Whether images are shrunk, encoded again or made seekable.
        label_form: The task's, which decides how a label is written.
        label_shape: () if a label is one number, and (K,) if it is a vector.
        images_per_sample: More than one if they are stacked.
    """

    config: Config
    packing: PackConfig
    label_form: LabelForm
    label_shape: tuple[int, ...]
    images_per_sample: int

    @property
    def label_type(self) -> str:
        """The labels' NumPy type."""
        return {"class": "<i8", "numbers": "<f8", "tags": "i1"}[self.label_form]

    @property
    def image_fields(self) -> tuple[str, ...]:
        """The fields that hold a sample's images, "0", "1" and so on; or none if it has only one."""
        return tuple(map(str, range(self.images_per_sample))) if self.images_per_sample > 1 else ()

    def settings(self) -> tuple[Any, ...]:
        """What shows in a sample's bytes, besides the source."""
        packing = self.packing
        return self.config.channels, self.label_form, packing.max_side, packing.quality, packing.seekable

    def encode(self, source: Source, index: int) -> tuple[dict[str, Any], np.ndarray]:
        """The sample's `__key__` with the bytes of each of its fields, such as `jpg` and `cls`; and its `FACTS`.

        The facts are those of the packed images, but with the digests of the originals. A pack thus has the same
        samples as the data that it was made from, even if it is resized.

        Raises:
            BadImage: An image of the sample cannot be read or decoded.
        """
        if source.runs_user_code:
            seed_global_rng(key("pack sample", self.config.seed, index))
        images, label = source.read(index)
        fields: dict[str, Any] = {"__key__": _sample_key(source, index)}
        facts = np.zeros(len(images), FACTS)
        for position, image in enumerate(images):
            extension, data = self._image_file(image, channels=(self.config.channels or 0) // len(images))
            fields[f"{position}.{extension}" if len(images) > 1 else extension] = data
            facts[position] = facts_of(data)
        known = source.known_facts(np.array([index]))  # the source may itself be a pack
        facts["digest"] = [facts_of(image)[0] for image in images] if known is None else known[0]["digest"]
        return fields | self._label_field(label) | _group_and_fold(source, index), facts

    def _label_field(self, label: Any) -> dict[str, bytes]:
        if self.label_form == "class":
            return {"cls": str(int(label)).encode()}
        return {"json": json.dumps({"label": np.asarray(label, self.label_type).tolist()}).encode()}

    def _image_file(self, image: Stored, channels: int) -> tuple[str, bytes]:
        """An extension and a file's bytes. An image that is a file already stays as it is, unless a flag says not.

        `channels` is this image's share of `--channels`, or 0. Up to three, the image keeps its own.
        """
        # Even a file that is only copied is decoded, so that damage shows at this point.
        pixels = decode(image, channels if channels >= 4 else None, self.config.pixel_range)
        smaller = shrink(pixels, self.packing.max_side)
        was_shrunk = smaller is not pixels
        is_grey_or_rgb = pixels.shape[2] in (1, 3)
        if is_grey_or_rgb and (was_shrunk or self.packing.quality):
            encode = seekable.encode if self.packing.seekable else _as_jpeg
            return "jpg", encode(smaller, self.packing.quality or _DEFAULT_QUALITY)
        if isinstance(image, bytes) and not was_shrunk:
            return file_ending(image), seekable.rewrite(image) if self.packing.seekable else image

        file = io.BytesIO()
        if is_grey_or_rgb:
            to_pillow(smaller).save(file, "PNG")
            return "png", file.getvalue()
        np.save(file, smaller)
        return "npy", file.getvalue()


def carried(source: Source) -> list[Categories]:
    """The columns of text that go into the pack."""
    return [column for column in (source.groups, source.folds) if column]


def _group_and_fold(source: Source, index: int) -> dict[str, bytes]:
    values = {column.field: column[index] for column in carried(source)}
    return {PACKED_FIELD: json.dumps(values).encode()} if values else {}


def _sample_key(source: Source, index: int) -> str:
    """Such as `00000042-cat_001_jpg`. The number makes it unique, and the rest tells where the sample came from."""
    origin = re.sub(r"[^A-Za-z0-9-]+", "_", source.key(index))  # a dot would end the key
    return f"{index:08}-{origin[-_KEY_CHARACTERS_KEPT:]}"


def _as_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    pixels = np.ascontiguousarray(pixels)
    if pixels.shape[2] == 1:
        return simplejpeg.encode_jpeg(pixels, quality, colorspace="GRAY", colorsubsampling="Gray")
    return simplejpeg.encode_jpeg(pixels, quality, colorspace="RGB", colorsubsampling="420")
