"""Opening data as sources, without a loader or a model."""

import io

from PIL import Image

from dtrain import Config
from dtrain.data.facts import digests_of
from dtrain.data.index.formats import open_source
from dtrain.data.loading.cache import with_cache
from dtrain.data.loading.cache_choice import choose_cache
from dtrain.distributed.world import World


def splits_of(data, labelled=True, **settings):
    """The sources of `data`, by split."""
    return open_source(str(data), "--data", Config(**settings), World(), labelled=labelled)


def source_of(data, **settings):
    """The source of data that has only one."""
    (source,) = splits_of(data, **settings).values()
    return source


def numbers_and_labels(source):
    """Each sample of a source of `numbered` images, as its number and its label."""
    pairs = []
    for index in range(len(source)):
        (image,), label = source.read(index)
        red, green, _ = Image.open(io.BytesIO(image)).getpixel((0, 0))
        pairs.append((red + 256 * green, label))
    return pairs


def identity_of(source):
    """All by which a run tells `source` from other data."""
    return source.fingerprint, digests_of(source, World()).values.tolist(), source.version()


def cached_source(source, train=False, passes=10, for_crops=False, **settings):
    """`source`, read through the cache that these settings ask for."""
    config = Config(**{"channels": 3} | settings)
    return with_cache(source, choose_cache(source, config, passes, for_crops), config, World(), train)
