"""The flag that a run names when it waits for its data."""

import numpy as np
import pytest

from dtrain import Config
from dtrain.data.facts import FACTS
from dtrain.data.loading.advice import best_flag
from dtrain.data.sources.base import Source
from dtrain.runtime import resources


class Squares(Source):
    """1,000 colour images of one side, whose facts are known."""

    labels = np.zeros(1000, np.int64)

    def __init__(self, side):
        self.side = side

    def known_facts(self, rows):
        facts = np.ones((len(rows), 1), FACTS)
        facts["height"] = facts["width"] = self.side
        return facts


@pytest.mark.parametrize(
    ("side", "settings", "words"),
    [
        (32, {}, None),
        (32, {"workers": 1}, "leaving out `--workers 1`"),
        (400, {}, "`--cache decoded` should help most"),  # 0.48 GB of pixels
        (400, {"cache": "decoded"}, None),
        (420, {}, "`--cache encoded` should help most"),  # 0.53 GB
        (420, {"cache": "encoded"}, None),
        (2000, {}, "`--cache-max-side 96` should help most"),
        (2000, {"cache": "decoded"}, "`--cache-max-side 96` should help most"),
        (2000, {"cache": "none"}, "`--cache decoded --cache-max-side 96`"),
    ],
)
def test_the_advice_follows_the_images_sizes_and_the_free_memory(monkeypatch, side, settings, words):
    monkeypatch.setattr(resources, "free_memory", lambda: 10**9)
    advice = best_flag(Squares(side), Config(channels=3, image_size=32, **settings), cores=8, for_crops=False)
    if words is None:
        assert advice is None
    else:
        assert words in advice
