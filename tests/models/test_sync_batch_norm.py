"""`--sync-bn` leaves the network as it was. Without a process group, a synchronized norm is a plain one."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dtrain import Config
from dtrain.engine.ddp import micro_batch_rows
from dtrain.errors import UserError
from dtrain.models.drop_path import add_drop_path
from dtrain.models.modes import BatchNorm
from dtrain.models.sync_batch_norm import synchronize_batch_norms


class SlowNorm(nn.BatchNorm2d):
    """Only its defaults differ."""

    def __init__(self, channels):
        super().__init__(channels, eps=0.1, momentum=0.01)


class DoublingNorm(nn.BatchNorm2d):
    def forward(self, images):
        return 2 * super().forward(images)


class FreezesItsNorms(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        for layer in self[:2]:
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self


def resnet_with_drop_path():
    model = torchvision.models.resnet18(num_classes=5)
    add_drop_path(model, 0.5)
    return model


def with_a_shared_norm():
    norm = nn.BatchNorm2d(3)
    return nn.Sequential(norm, nn.Tanh(), norm, nn.Flatten(2), nn.BatchNorm1d(3, affine=False))


MODELS = {
    "timm's norms with activations": lambda: timm.create_model("efficientnet_b0", num_classes=5),
    "hooks": resnet_with_drop_path,
    "a subclass with other defaults": lambda: nn.Sequential(nn.Conv2d(3, 4, 3), SlowNorm(4)),
    "a shared norm": with_a_shared_norm,
}


def outputs(model, training):
    torch.manual_seed(0)
    with torch.no_grad():
        return model.train(training)(torch.randn(4, 3, 32, 32))


@pytest.mark.parametrize("name", MODELS)
def test_a_converted_model_computes_and_stores_the_same(name):
    original = MODELS[name]()
    converted = copy.deepcopy(original)
    synchronize_batch_norms(converted)

    assert all(isinstance(layer, nn.SyncBatchNorm) for layer in converted.modules() if isinstance(layer, BatchNorm))
    assert torch.equal(outputs(converted, training=True), outputs(original, training=True))
    assert torch.equal(outputs(converted, training=False), outputs(original, training=False))
    assert list(converted.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(converted.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_converted_model_can_be_pickled_and_converted_again():
    model = nn.Sequential(timm.layers.BatchNormAct2d(3))
    expected = outputs(model, training=True)
    synchronize_batch_norms(model)
    model = pickle.loads(pickle.dumps(model))
    synchronize_batch_norms(model)
    assert torch.equal(outputs(model, training=True), expected)


def test_a_norm_that_the_model_freezes_stays_frozen():
    model = FreezesItsNorms(nn.BatchNorm2d(3), DoublingNorm(3), nn.BatchNorm2d(3)).train()
    synchronize_batch_norms(model)
    assert [layer.training for layer in model.train()] == [False, False, True]
    assert [isinstance(layer, nn.SyncBatchNorm) for layer in model] == [False, False, True]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make", [lambda: DoublingNorm(3), nn.LazyBatchNorm2d, lambda: torch.jit.script(nn.BatchNorm2d(3))]
)
def test_a_norm_that_would_change_is_refused_and_nothing_is_converted(make):
    model = nn.Sequential(nn.BatchNorm2d(3), make())
    with pytest.raises(UserError, match="--sync-bn cannot convert the layer 1, a "):
        synchronize_batch_norms(model)
    assert type(model[0]) is nn.BatchNorm2d


def rows_of_each_rank(ranks, norm=nn.SyncBatchNorm, **settings):
    plan = SimpleNamespace(config=Config(**settings), model=norm(3))
    return [micro_batch_rows(plan, ranks, rank) for rank in range(ranks)]


def test_only_synchronized_norms_make_a_rank_take_more_micro_batches():
    settings = {"batch_size": 9, "micro_batch_size": 4}
    assert rows_of_each_rank(2, **settings) == [[range(2), range(2, 4)], [range(2), range(2, 5)]]
    assert rows_of_each_rank(2, nn.BatchNorm2d, **settings) == [[range(4)], [range(2), range(2, 5)]]


def test_a_rank_with_too_few_samples_for_its_micro_batches_is_refused_with_cures_that_work():
    with pytest.raises(UserError, match="Raise --micro-batch-size, or make --batch-size a multiple of 2"):
        rows_of_each_rank(2, batch_size=5, micro_batch_size=1)
    assert [len(rows) for rows in rows_of_each_rank(2, batch_size=5, micro_batch_size=2)] == [2, 2]
    assert [len(rows) for rows in rows_of_each_rank(2, batch_size=6, micro_batch_size=1)] == [3, 3]


@given(
    ranks=st.integers(1, 6), batch_size=st.integers(24, 70), largest=st.integers(4, 9), mixup=st.sampled_from([0, 1])
)
def test_all_ranks_take_equally_many_micro_batches_which_hold_each_sample_once(ranks, batch_size, largest, mixup):
    of_ranks = rows_of_each_rank(ranks, batch_size=batch_size, micro_batch_size=largest, mixup=mixup)
    sizes = [len(rows) for pieces in of_ranks for rows in pieces]
    assert len({len(pieces) for pieces in of_ranks}) == 1
    assert sum(sizes) == batch_size
    assert min(sizes) >= 1
    assert max(sizes) <= largest
