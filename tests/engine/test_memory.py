"""`--micro-batch-size auto`, and running out of memory. tests/distributed/test_big_models.py has several ranks."""

import gc

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import runs
from support.big_models import at_step, conv_net, stop, train, with_memory, with_room_for
from support.fake_cuda import FakeCuda
from support.runs import saved, summary
from torch import nn

import dtrain
from dtrain.data.loading.prefetch import Batch
from dtrain.engine.memory import InPieces
from dtrain.errors import UserError


def recorded(folder="run"):
    return saved(folder)["numerics"]["micro_batch_size"]


def assert_same_weights(folder, reference):
    torch.testing.assert_close(saved(folder)["model"], saved(reference)["model"], rtol=0, atol=0)


def test_a_batch_that_fits_stays_whole_and_the_search_leaves_no_trace():
    train(conv_net(), micro_batch_size="auto")
    train(conv_net(), out="plain")
    assert recorded() is None
    assert_same_weights("run", "plain")


def test_it_is_the_default_on_a_gpu_and_is_shown(capsys):
    with with_room_for(11), FakeCuda().installed():
        train(conv_net(), device="cuda")
    assert recorded() == summary()["starts"][0]["micro_batch_size"] == 11
    assert "up to 11 samples" in capsys.readouterr().out


def test_the_largest_images_of_the_run_decide():
    with with_memory(lambda features: features[:, 0].numel() <= 9 * 15 * 15):  # 9 images of 32 pixels, after a stride
        train(conv_net(), micro_batch_size="auto", start_image_size=16, image_size=32, resize_span=(0.5, 0.5))
    assert recorded() == 9


def test_mixed_pairs_stay_together():
    with with_room_for(7):
        train(conv_net(), micro_batch_size="auto", mixup=0.5)
    assert recorded() == 6


def test_a_model_that_fits_one_sample_trains_with_a_step_of_the_users():
    def step(model, batch):
        return {"loss": F.cross_entropy(model(batch.images), batch.targets)}

    with with_room_for(1):
        train(conv_net(nn.Identity), {"train_step": step}, micro_batch_size="auto", batch_size=4)
    assert (summary()["status"], recorded()) == ("finished", 1)


@pytest.mark.parametrize(("room", "batch_size"), [(1, 6), (2, 5)])
def test_batch_norm_is_never_left_a_single_sample(room, batch_size):
    with with_room_for(room), pytest.raises(UserError, match=r"Out of memory .* --grad-checkpointing"):
        train(conv_net(), micro_batch_size="auto", batch_size=batch_size)


@pytest.mark.parametrize(("room_now", "expected"), [(100, 10), (7, 7)])
def test_a_continued_run_keeps_its_size_while_it_fits(room_now, expected):
    with with_room_for(10):
        train(conv_net(), {"callbacks": at_step(1, stop)}, micro_batch_size="auto", steps=5)
    with with_room_for(room_now):
        assert train(conv_net(), micro_batch_size="auto", steps=5).steps_now < 5
    assert [start["micro_batch_size"] for start in summary()["starts"]] == [10, expected]


def bytes_of_all_tensors():
    tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, nn.Parameter)]
    tensors += [tensor.grad for tensor in tensors if isinstance(tensor, nn.Parameter) and tensor.grad is not None]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.fixture
def without_collections():
    """A collection may come at any time or much too late, so a GPU's memory must not wait for one."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def wide_net():
    model = conv_net()
    model[-1] = nn.Sequential(nn.Linear(24, 2000), nn.Linear(2000, 1000), nn.Linear(1000, 10))
    return model


def test_the_search_holds_as_much_as_a_step_with_moments_an_average_and_added_up_gradients(without_collections):
    model = wide_net()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    held = []

    def fits(features):
        if len(features) == 19 and torch.is_grad_enabled():
            held.append(bytes_of_all_tensors())
        return len(features) <= 19

    before = bytes_of_all_tensors() - weights
    with with_memory(fits):
        train(model, micro_batch_size="auto", optimizer="adamw", lr=1e-3, ema=0.9, steps=2)
    _, in_the_search, *_, in_the_last_step = ((total - before) / weights for total in held)
    assert in_the_search == pytest.approx(5, abs=0.2)  # the weights, their average, two moments and the gradients
    assert in_the_last_step == pytest.approx(5, abs=0.2)


def test_validations_and_saves_leave_no_copy_of_the_weights_behind(without_collections):
    model = wide_net()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    before = bytes_of_all_tensors() - weights
    held = []
    callbacks = [lambda report: held.append(bytes_of_all_tensors())]
    train(model, {"callbacks": callbacks}, lr=1e-3, ema=0.9, steps=8, val_every=1, checkpoint_every=1)
    # The weights, their average and the momentum; the same in a save under way; and the callback's own weights.
    assert (max(held) - before) / weights < 7.5


def test_running_out_later_gives_a_cure_that_works():
    with with_room_for(30), pytest.raises(UserError, match=r"with 38 samples .* --micro-batch-size 28 or less"):
        train(conv_net())
    with with_room_for(30):
        assert train(conv_net(), micro_batch_size=28).status == "finished"


def test_evaluation_takes_as_many_images_as_fit_whatever_training_takes():
    sizes = set()

    def fits(features):
        if torch.is_grad_enabled():
            return len(features) <= 4
        sizes.add(len(features))
        return len(features) <= 20

    reference = train(conv_net(), micro_batch_size=4, out="reference")
    with with_memory(fits):
        result = train(conv_net(), micro_batch_size="auto")
    assert {38, 19} <= sizes
    assert result.val == pytest.approx(reference.val)


def test_pieces_keep_their_order_and_their_size_and_one_image_is_the_least():
    sizes = []

    def double(numbers):
        sizes.append(len(numbers))
        return 2 * conv_net()[3](numbers)

    def batch_of(count):
        return Batch(torch.arange(count), torch.arange(count), None, np.arange(count), {})

    in_pieces = InPieces(double)
    with with_room_for(3):
        for count in (10, 4):
            pieces = list(in_pieces(batch_of(count)))
            assert [index for piece, _ in pieces for index in piece.indices] == list(range(count))
            assert all(torch.equal(outputs, 2 * piece.labels) for piece, outputs in pieces)
    assert sizes == [10, 5, 3, 3, 3, 1, 3, 1]
    with with_room_for(0), pytest.raises(UserError, match="--eval-batch-size"):
        next(in_pieces(batch_of(4)))


def test_another_error_is_not_taken_for_a_lack_of_memory():
    with with_memory(lambda features: len(features) < 20 or 1 / 0), pytest.raises(ZeroDivisionError):
        train(conv_net(), micro_batch_size="auto")


def test_eval_and_predict_give_the_same_answers_in_little_memory(photos):
    def has_room_for_two(layer, inputs):
        if isinstance(layer, nn.Conv2d) and len(inputs[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def answers():
        rows = dtrain.predict("run", photos / "val", workers=0)
        scores = dtrain.evaluate("run", workers=0)
        return [(row["key"], row["classes"]) for row in rows], [scores[name] for name in ("count", "top1", "loss")]

    runs.train(data=photos, max_samples=None, batch_size=6, steps=1, image_size=16, workers=0)
    rows, scores = answers()
    with nn.modules.module.register_module_forward_pre_hook(has_room_for_two):
        assert answers() == (rows, pytest.approx(scores))
