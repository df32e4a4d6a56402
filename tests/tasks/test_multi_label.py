"""A run whose labels are vectors, through training and every command after it."""

import csv
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics as sk
from support import known_outputs
from support.expected_scores import expected_of_each_tag, expected_of_tags
from support.images import numbered, write_tar
from support.runs import NETS, assert_same_run, cue, saved, train

import dtrain
from dtrain.cli import main
from dtrain.data.sampling.order import hold_out
from dtrain.data.sources.arrays import ArraySource
from dtrain.data.sources.view import View
from dtrain.errors import UserError
from dtrain.runtime.seeding import digest
from dtrain.tasks.multi_label import MultiLabel

NAMES = ["red", "green", "blue"]
RANDOM = np.random.default_rng(0)
LIT = RANDOM.random((120, 3)) < [0.5, 0.3, 0.2]
LABELS = np.where(RANDOM.random(LIT.shape) < 0.15, -1, LIT)
PIXELS = (150 * LIT + RANDOM.integers(0, 100, LIT.shape)).astype(np.uint8)
SETTINGS = {"data": "tags.csv", "val_fraction": 0.2, "max_samples": None, "augment": "none", "image_size": 16}
TAGGED = SETTINGS | {"task": "multi-label", "model": f"{NETS}:plain", "lr": 0.05}


def write_table(name, rows):
    lines = [",".join([f"{number}.png", *map(str, row)]) for number, row in enumerate(rows)]
    Path(name).write_text("\n".join(["path,red,green,blue", *lines]))


@pytest.fixture
def colours():
    """Images of one colour each. A channel's tag says whether it is bright."""
    for number, pixel in enumerate(PIXELS):
        Image.new("RGB", (16, 16), tuple(pixel)).save(f"{number}.png")
    write_table("tags.csv", LABELS)


def rows_of(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


def outputs_of(keys):
    model, transform, classes = dtrain.load_model("run")
    assert classes == NAMES
    return model(torch.stack([transform(key) for key in keys])).detach()


def numbers(keys):
    return [int(key.removesuffix(".png")) for key in keys]


def training_loss(labels, **settings):
    data = ArraySource("tags", np.zeros((len(labels), 1, 1, 3)), labels.numpy(), None)
    return MultiLabel(labels.shape[1]).losses("bce", dtrain.Config(**settings), data).train


@pytest.mark.parametrize(("balanced", "weights"), [(True, ()), (False, (1, 2, 3, 4, 5, 6))])
def test_the_loss_weighs_smooths_and_leaves_out_as_written_by_hand(balanced, weights):
    logits, labels = known_outputs.tags()
    total = 0
    for column, truth, weight in zip(logits.T.double(), labels.T, weights or [1] * 6, strict=True):
        positives, negatives = (truth == 1).sum(), (truth == 0).sum()
        boost = negatives / positives if balanced and positives and negatives else 1
        target = torch.where(truth == 1, 0.95, 0.05)
        cells = boost * target * (1 + (-column).exp()).log() + (1 - target) * (1 + column.exp()).log()
        total += weight * cells[truth != -1].sum()
    loss = training_loss(labels, balance_loss=balanced, label_smoothing=0.1, class_weights=weights)
    assert loss(logits, labels.float()).item() == pytest.approx(total.item() / labels.numel(), rel=1e-5)


@given(st.integers(1, 52))
def test_the_loss_of_a_batch_is_the_weighted_mean_of_its_parts(cut):
    logits, labels = known_outputs.tags()
    loss, labels = training_loss(labels, balance_loss=True), labels.float()
    parts = cut * loss(logits[:cut], labels[:cut]) + (53 - cut) * loss(logits[cut:], labels[cut:])
    torch.testing.assert_close(parts / 53, loss(logits, labels))


def test_a_blend_is_unknown_where_an_image_in_it_is():
    own, partner = torch.tensor([[1.0, -1, 0, 1]] * 3), torch.tensor([[0.0, 1, -1, 1]] * 3)
    targets = MultiLabel(4).mixed_targets(own, partner, torch.tensor([0.75, 1, 0]))
    assert targets.tolist() == [[0.75, -1, -1, 1], [1, -1, 0, 1], [0, 1, -1, 1]]


def test_a_rare_tag_is_held_out_in_proportion():
    labels = np.column_stack([np.arange(1000) % 2, np.arange(1000) < 10])
    source = ArraySource("tags", np.zeros((1000, 1, 1, 3)), labels, None)
    for seed in range(10):
        assert labels[hold_out(source, MultiLabel(2).strata(labels), 0.2, seed), 1].sum() == 2


def test_a_part_of_a_large_table_of_tags_is_checked_and_counted_without_a_copy():
    table = np.zeros((8000, 4000), np.int8)
    table[np.arange(8000), np.arange(8000) % 3000] = 1
    table[7000, 5] = 2
    source, rows = ArraySource("tags", np.zeros((8000, 1, 1, 3)), table[:, 0], None), np.arange(1000, 8000)
    source.labels, task = table, MultiLabel(4000)
    tracemalloc.start()
    labels = View(source, rows).labels
    found = digest(labels), task.find_bad_label(labels)[0], len(task.absent_classes(labels)), task.strata(labels)
    task.summarize_labels(labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.size / 4
    assert found[:3] == (digest(table[rows].tobytes()), 6000, 1000)
    assert found[3].tolist() == (rows % 3000).tolist()
    assert labels[5].tolist() == np.asarray(labels)[5].tolist() == table[1005].tolist()
    assert (labels == 1).sum() == 7000


def test_it_learns_and_every_command_agrees(colours, capsys):
    result = train(**TAGGED, epochs=6, balance_loss=True)
    assert result.best["average_precision"] > 95
    assert "multi-label, 3 classes" in Path("run/log.txt").read_text()

    capsys.readouterr()
    main.run(["eval", "run", "--json", "--metric", "auroc", "f1", "precision", "recall"])
    scores = json.loads(capsys.readouterr().out)
    keys = [row["key"] for row in rows_of("run/eval/val/predictions.csv")]
    logits, labels = outputs_of(keys), LABELS[numbers(keys)]
    expected = expected_of_tags(logits, torch.tensor(labels))
    assert {key: scores[key] for key in expected} == pytest.approx(expected, rel=1e-4)

    main.run(["predict", "run", "--data", "tags.csv", "--out", "said.csv"])
    said = rows_of("said.csv")
    logits = outputs_of(row["key"] for row in said)
    chances = [[float(row[f"probability_{name}"]) for name in NAMES] for row in said]
    np.testing.assert_allclose(chances, logits.sigmoid(), atol=1e-5)
    assert [row["tags"] for row in said] == ["|".join(np.array(NAMES)[row]) for row in (logits > 0).numpy()]

    main.run(["export", "run", "--out", "model.safetensors"])
    with safetensors.safe_open("model.safetensors", "pt") as file:
        about = json.loads(file.metadata()["dtrain"])
    assert (about["task"], about["classes"]) == ("multi-label", NAMES)
    capsys.readouterr()
    header, *lines = Path("tags.csv").read_text().splitlines()
    Path("held.csv").write_text("\n".join([header, *(lines[number] for number in numbers(keys))]))
    main.run(["eval", "--pretrained", "model.safetensors", "--model", TAGGED["model"], "--data", "held.csv", "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected["loss"], rel=1e-4)


def test_eval_scores_each_class_and_lists_the_worst_mistakes():
    logits, labels = (tensor.numpy() for tensor in known_outputs.tags())
    analysis = MultiLabel(6).analyse(list(map(str, range(53))), labels, logits, None)
    header, *rows = analysis.tables["per_class"]
    for key, expected in expected_of_each_tag(logits, labels).items():
        scores = {int(row[0]): row[header.index(key)] for row in rows if row[header.index(key)] != ""}
        assert scores == pytest.approx(expected, abs=1e-4)
    key, name, true, _ = analysis.tables["mistakes"][1]
    assert (name, true) == ("0", 0)
    assert logits[int(key), 0] == logits[labels[:, 0] == 0, 0].max()


def test_it_resumes_exactly_with_mixing_and_from_any_cache(colours, monkeypatch):
    mixed = SETTINGS | {"task": "multi-label", "mixup": 1, "cutmix": 1}
    train(**mixed, cache="none", out="unbroken")
    cue(monkeypatch, [5, 0, "SIGUSR1"])
    assert train(**mixed, cache="encoded").status == "interrupted"
    train(**mixed, cache="decoded")
    assert_same_run("run", "unbroken")

    replayed = main.run(["replay", "run", "--step", "3"])
    batch = torch.load("run/replay/3/batch.pt", weights_only=True)
    assert replayed == 0
    assert batch["labels"].tolist() == LABELS[numbers(batch["keys"])].tolist()


def test_micro_batches_give_the_same_weights(colours):
    train(**TAGGED, steps=3, mixup=1, balance_loss=True, out="whole")
    train(**TAGGED, steps=3, mixup=1, balance_loss=True, micro_batch_size=10)
    torch.testing.assert_close(saved()["model"], saved("whole")["model"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("num_classes", [None, 12])
def test_tags_that_are_numbers_keep_their_outputs_in_eval(colours, capsys, num_classes):
    """Sorted as text, the tag 10 has the third output. Under --num-classes it has the eleventh."""
    cells = [f"{number % 11} {number % 3}" for number in range(len(LABELS))]
    Path("numbers.csv").write_text("\n".join(["path,tags", *(f"{n}.png,{cell}" for n, cell in enumerate(cells))]))
    result = train(**TAGGED | {"data": "numbers.csv"}, num_classes=num_classes, steps=2)
    assert dtrain.load_model("run").classes.index("10") == (10 if num_classes else 2)
    capsys.readouterr()
    main.run(["eval", "run", "--json"])
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.best["loss"], rel=1e-5)

    Path("new.png").write_bytes(numbered(1))
    write_tar(Path("other.tar"), [("a.png", numbered(1)), ("a.cls", b"10 2")])
    Path("other.csv").write_text("path,tags\nnew.png,10 2")
    for data in ("other.tar", "other.csv"):
        main.run(["eval", "run", "--data", data, "--out", "scored"])
        assert set(rows_of("scored/predictions.csv")[0]["label"].split("|")) == {"10", "2"}


def test_predict_takes_a_dataset_whose_labels_are_vectors(colours):
    train(**TAGGED, steps=1)
    Path("own.py").write_text(
        "class Own(list):\n    classes = ['a', 'b']\n\ndef data():\n    return Own([('0.png', [1, 1])])\n"
    )
    main.run(["predict", "run", "--data", "own.py:data", "--out", "said.jsonl"])
    said = json.loads(Path("said.jsonl").read_text())["probabilities"]
    assert list(said.values()) == pytest.approx(outputs_of(["0.png"])[0].sigmoid(), abs=1e-5)


def test_a_changed_label_makes_another_run(colours):
    train(**TAGGED, steps=1)
    write_table("tags.csv", np.where(LABELS == -1, 0, LABELS))
    with pytest.raises(UserError, match="files or labels"):
        train(**TAGGED, steps=1)


@pytest.mark.slow
def test_it_learns_from_a_pack_without_flags(colours, logged):
    main.run(["pack", "tags.csv", "packed", "--task", "multi-label", "--shard-samples", "30", "--workers", "1"])
    result = train(**TAGGED | {"data": "packed", "task": None}, epochs=6)
    assert result.best["average_precision"] > 95
    assert main.run(["eval", "run"]) == 0
    main.run(["doctor", "--data", "packed", "--only", "data"])
    assert ["red", str((LABELS[:, 0] == 1).sum()), str((LABELS[:, 0] == -1).sum())] in map(
        str.split, logged().splitlines()
    )


def test_several_targets_are_learnt_and_named_in_every_table(colours):
    write_table("targets.csv", PIXELS / 255)
    result = train(**TAGGED | {"data": "targets.csv", "task": None}, label_field=NAMES, epochs=8, mixup=0.2)
    assert result.best["mae"] < 0.12  # always guessing the median gives about 0.23
    main.run(["eval", "run"])
    said = rows_of("run/eval/val/predictions.csv")
    keys = [row["key"] for row in said]
    outputs = outputs_of(keys)
    np.testing.assert_allclose([[float(row[f"value_{name}"]) for name in NAMES] for row in said], outputs, atol=1e-5)
    expected = sk.r2_score(PIXELS[numbers(keys)] / 255, outputs, multioutput="raw_values")
    r2 = {row["target"]: float(row["r2"]) for row in rows_of("run/eval/val/per_target.csv")}
    assert r2 == pytest.approx(dict(zip(NAMES, expected, strict=True)), abs=1e-4)

    main.run(["predict", "run", "--data", keys[0], "--out", "said.jsonl"])
    assert list(json.loads(Path("said.jsonl").read_text())["values"].values()) == pytest.approx(outputs[0], abs=1e-5)
