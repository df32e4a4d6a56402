"""`dtrain.Loader` where a `DataLoader` is expected: in a hand-written loop, and in Lightning's."""

import pytest
import torch
import torch.nn.functional as F
from support import nets
from support.images import numbered, numbers_in

import dtrain


def shapes_loader(train=True):
    return dtrain.Loader("shapes", 16, train=train, max_samples=50, device="cpu")


def labels_of(batches):
    return [labels.tolist() for _, labels in batches]


def test_the_samplers_set_epoch_chooses_the_epoch():
    in_turn = shapes_loader()
    epochs = [labels_of(in_turn) for _ in range(3)]
    assert epochs[0] != epochs[2]
    loader = shapes_loader()
    for epoch in (2, 0, 0, 1):
        loader.sampler.set_epoch(epoch)
        assert labels_of(loader) == epochs[epoch]


def test_set_epoch_is_harmless_in_evaluation():
    loader = shapes_loader(train=False)
    first = labels_of(loader)
    loader.sampler.set_epoch(3)
    assert labels_of(loader) == first


@pytest.mark.parametrize("train", [True, False])
def test_keys_name_the_latest_batchs_samples(tmp_path, train):
    for number in range(20):
        path = tmp_path / "data" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(numbered(number))
    loader = dtrain.Loader("data", 6, train=train, rank=1, world_size=2, dtype=torch.uint8, device="cpu")
    assert loader.keys == []
    batches = [(loader.keys, numbers_in(images)) for images, _ in loader]
    assert len(batches) >= 3
    for keys, numbers in batches:
        assert keys == [f"{'ab'[number % 2]}/{number}.png" for number in numbers]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::Warning:lightning")
def test_lightning_trains_and_validates_with_it():
    import lightning

    trained, validated = [], []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nets.plain(10)

        def training_step(self, batch, index):
            trained.append(batch)
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, index):
            if not self.trainer.sanity_checking:
                validated.append(batch)
            self.log("mean_label", batch[1].float().mean(), batch_size=len(batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet)
    module = Module()
    trainer.fit(module, shapes_loader(), shapes_loader(train=False))
    by_hand, val_labels = shapes_loader(), labels_of(shapes_loader(train=False))
    assert labels_of(trained) == labels_of(by_hand) + labels_of(by_hand)
    assert labels_of(validated) == val_labels + val_labels

    (scores,) = trainer.validate(module, shapes_loader(train=False), verbose=False)
    assert scores["mean_label"] == pytest.approx(sum(map(sum, val_labels)) / 50)
