import pytest
import torch

from dtrain import AverageMeter, accuracy


def test_accuracy_by_hand_and_with_fewer_classes_than_k():
    output = torch.tensor([[3.0, 2, 1], [1, 2, 3], [2, 3, 1], [1, 3, 2]])
    assert [float(value) for value in accuracy(output, torch.tensor([0, 0, 0, 1]), (1, 2, 5))] == [50, 75, 100]


def test_a_meter_weights_numbers_and_tensors_and_reduces_once():
    meter = AverageMeter("loss", ":.1f")
    meter.update(1.0, 3)
    meter.update(torch.tensor([5.0], requires_grad=True))
    meter.all_reduce()
    meter.all_reduce()
    assert (meter.val, meter.sum, meter.count, meter.avg, str(meter)) == (5, 8, 4, 2, "loss 5.0 (2.0)")
    meter.reset()
    assert (meter.sum, meter.count, meter.avg) == (0, 0, 0)


def test_long_sums_of_half_precision_values_stay_exact():
    meter = AverageMeter()
    for _ in range(1000):
        meter.update(torch.tensor(1.5, dtype=torch.bfloat16), 7)
    assert meter.sum == pytest.approx(10500, abs=0)


@pytest.mark.parametrize(("backends", "device"), [("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")])
def test_a_meter_reduces_on_a_device_that_the_group_serves(monkeypatch, backends, device):
    """The meta device stands for a GPU. After a plain `init_process_group()`, only the group's config names NCCL."""

    def name_the_device(tensor):
        raise ConnectionError(tensor.device.type)

    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "undefined")
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda: backends)
    monkeypatch.setattr(torch.distributed, "all_reduce", name_the_device)
    with pytest.raises(ConnectionError, match=device):
        AverageMeter().all_reduce()
