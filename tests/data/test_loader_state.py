import pytest
from support.images import numbered, write_shards
from torch.utils.data import Subset

import dtrain
from dtrain.errors import UserError


@pytest.fixture
def shards(tmp_path):
    return write_shards(tmp_path / "shards", [12, 12, 12])


def loader(data, **settings):
    return dtrain.Loader(data, **{"batch_size": 6, "image_size": 8, "workers": 0} | settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("seed", 1), ("batch_size", 4), ("shuffle", "full"), ("repeats", 2), ("balance_classes", True)],
        *[("lanes", 2), ("lane_window", 1), ("steps_per_epoch", 3)],
    ],
)
def test_a_state_is_refused_under_another_order_and_the_message_gives_the_setting(shards, name, value):
    state = loader(shards, **{name: value}).state_dict()
    with pytest.raises(UserError, match=f"Use .*{name}={value!r}"):
        loader(shards).load_state_dict(state)
    loader(shards, **{name: value}).load_state_dict(state)


def test_a_state_loads_under_settings_that_leave_the_order_alone(shards):
    first = loader(shards, shuffle="full")
    next(iter(first))
    second = loader(shards, shuffle="full", lanes=2, steps_per_epoch=6, image_size=12)
    second.load_state_dict(first.state_dict())
    assert [labels.tolist() for _, labels in second] == [labels.tolist() for _, labels in first]


def test_a_state_is_refused_for_another_fold_of_the_same_size():
    samples = [(numbered(number), number % 2) for number in range(24)]
    state = loader(Subset(samples, range(12))).state_dict()
    with pytest.raises(UserError, match="other data"):
        loader(Subset(samples, range(12, 24))).load_state_dict(state)


def test_a_format_1_state_past_the_end_of_an_epoch_is_refused(shards):
    state = loader(shards).state_dict() | {"format": 1, "step": 4}
    with pytest.raises(UserError, match="step 4 of an epoch"):
        loader(shards, steps_per_epoch=3).load_state_dict(state)
