"""Folds partition the samples, and never part a group."""

import csv
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedGroupKFold
from support.images import numbered, numbers_in, write_tar
from support.memory import SETTINGS, numbers_in_table, numbers_seen
from support.runs import global_batches
from support.servers import serving

import dtrain
from dtrain.cli import main
from dtrain.data.index.categories import Categories
from dtrain.data.sampling import folds
from dtrain.errors import UserError

SAMPLES = range(1, 49)
samples_and_groups = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 30)), min_size=2, max_size=150)


def patient(number):
    return f"p{int(number**0.7)}"  # 15 patients, with 1 to 5 images


def write_manifest(name="d/all.csv", numbers=SAMPLES, **columns):
    """Each of `columns` is a function of a sample's number."""
    columns = {"label": lambda n: "rare" if n % 4 == 0 else "common", "patient": patient} | columns
    Path(name).parent.mkdir(exist_ok=True)
    with open(name, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["path", *columns])
        for number in numbers:
            Path(name).with_name(f"{number}.png").write_bytes(numbered(number))
            writer.writerow([f"{number}.png", *(cell(number) for cell in columns.values())])
    return name


def validation_set(data, world_size=1, **settings):
    settings |= {"train": False, "split": "val", "image_size": 8, "dtype": torch.uint8, "workers": 0, "cache": "none"}
    numbers = []
    for rank in range(world_size):
        with closing(dtrain.Loader(data, rank=rank, world_size=world_size, device="cpu", **settings)) as loader:
            numbers += [number for images, _ in loader for number in numbers_in(images)]
    return sorted(numbers)


def train(**settings):
    return dtrain.train(dtrain.Config(**SETTINGS | {"data": "d/all.csv", "out": "run"} | settings))


@given(samples_and_groups, st.integers(2, 6), st.integers(0, 9), st.randoms())
def test_every_fold_gets_whole_groups_whatever_the_order_of_the_samples(samples, count, seed, random):
    assume(len({group for _, group in samples}) >= count)

    def folds_of_groups(samples):
        groups = Categories.of("patient", [str(group) for _, group in samples])
        dealt = folds.deal_groups(np.array([label for label, _ in samples]), groups, [1 / count] * count, seed)
        return {(group, fold) for (_, group), fold in zip(samples, dealt.tolist(), strict=True)}

    pairs = folds_of_groups(samples)
    assert len(pairs) == len({group for _, group in samples})
    assert {fold for _, fold in pairs} == set(range(count))
    assert folds_of_groups(random.sample(samples, len(samples))) == pairs


@given(st.lists(st.integers(0, 5), min_size=6, max_size=200), st.integers(2, 6), st.integers(0, 9))
def test_without_groups_each_class_is_divided_as_evenly_as_can_be(labels, count, seed):
    labels = np.array(labels)
    dealt = folds.deal_samples(labels, count, seed)
    assert np.ptp(np.bincount(dealt, minlength=count)) <= 1
    for label in set(labels):
        assert np.ptp(np.bincount(dealt[labels == label], minlength=count)) <= 1


def test_grouped_folds_are_stratified_about_as_well_as_scikit_learns():
    def unevenness(labels, dealt):
        return np.mean([np.bincount(dealt[labels == n], minlength=5).std() / (labels == n).sum() for n in range(3)])

    ours, theirs = [], []
    for seed in range(10):
        random = np.random.default_rng(seed)
        groups = np.repeat(np.arange(120), random.geometric(0.2, 120))
        usual = random.choice(3, 120, p=[0.75, 0.17, 0.08])[groups]
        labels = np.where(random.random(len(groups)) < 0.2, 0, usual)
        dealt = folds.deal_groups(labels, Categories.of("g", list(map(str, groups))), [0.2] * 5, seed)
        ours.append(unevenness(labels, dealt))
        for fold, (_, held_out) in enumerate(StratifiedGroupKFold(5).split(labels, labels, groups)):
            dealt[held_out] = fold
        theirs.append(unevenness(labels, dealt))
    assert np.mean(ours) <= 1.1 * np.mean(theirs)


@pytest.mark.parametrize("classes", [3, 1000])
def test_a_fraction_of_the_groups_has_the_size_that_was_asked_for(classes):
    groups = Categories.of("g", [str(number // 3) for number in range(900)])
    drawn = [folds.deal_groups(np.arange(900) // 3 % classes, groups, (0.8, 0.2), seed) for seed in (0, 1)]
    assert abs(drawn[0].sum() - 180) <= 3
    assert (drawn[0] != drawn[1]).any()


def test_the_loaders_folds_partition_the_samples_on_any_ranks_and_with_any_seed():
    settings, data = {"group_field": "patient", "folds": 3}, write_manifest()
    held_out = [validation_set(data, ranks, fold=n, seed=n, **settings) for n, ranks in enumerate([1, 3, 7])]
    assert sorted(number for fold in held_out for number in fold) == list(SAMPLES)
    assert sum(len(set(map(patient, fold))) for fold in held_out) == len(set(map(patient, SAMPLES)))
    trained_on = global_batches(data, 3, fold=0, batch_size=8, workers=0, augment="none", **settings)
    assert {number for images, _ in trained_on for number in numbers_in(images)}.isdisjoint(held_out[0])


def test_a_pack_keeps_its_groups_and_folds_without_a_scan(logged):
    write_manifest(kfold=lambda n: n % 3)
    Path("d/5.png").write_bytes(b"damaged")
    fields = ["--group-field", "patient", "--fold-field", "kfold"]
    main.run(
        ["pack", "d/all.csv", "packed", *fields, "--shard-samples", "10", "--workers", "1", "--max-bad-samples", "1"]
    )
    write_manifest("d/readable.csv", [n for n in SAMPLES if n != 5])
    expected = validation_set("d/readable.csv", group_field="patient", folds=3, fold=1)
    with serving(Path("packed")) as server:
        assert validation_set(server.url, folds=3, fold=1) == expected
    assert validation_set("packed", fold_field="kfold", fold=0, group_field="ignore") == [
        n for n in SAMPLES if n % 3 == 0
    ]
    assert validation_set("packed", group_field="ignore", folds=3, fold=1) != expected
    assert "no index holds" not in logged()

    Path("packed/all.fields.json").write_text('{"patient": [1]}')
    with pytest.raises(UserError, match=r"fields\.json is damaged"):
        validation_set("packed", folds=3, fold=1)
    Path("packed/all.fields.json").unlink()
    assert validation_set("packed", folds=3, fold=1) == expected


@pytest.mark.parametrize("data", ["packed/train/*.tar", "packed/train/*0.tar", "packed"])
def test_a_packs_groups_hold_when_its_shards_are_named_by_a_pattern_or_a_splits_folder(data):
    write_manifest(split=lambda n: "train" if int(n**0.7) < 13 else "test")
    main.run(
        ["pack", "d/all.csv", "packed/train", "--group-field", "patient", "--shard-samples", "30", "--workers", "1"]
    )
    for shard in Path("packed/train").glob("test-*.tar"):
        shard.unlink()
    held_out = [set(map(patient, validation_set(data, folds=2, fold=fold))) for fold in (0, 1)]
    assert all(held_out)
    assert held_out[0].isdisjoint(held_out[1])


@pytest.mark.parametrize("field", ["site", "json.patient", "patient", None])
def test_other_shards_give_groups_in_a_field_or_a_json_key(field):
    members = []
    for n in SAMPLES:
        described = json.dumps({"label": int(n % 4 == 0), "patient": patient(n)}).encode()
        members += [(f"{n}.png", numbered(n)), (f"{n}.json", described), (f"{n}.site.txt", f"{patient(n)}\n".encode())]
    write_tar(Path("s/a.tar"), members[:60])
    write_tar(Path("s/b.tar"), members[60:])
    expected = validation_set(write_manifest(), group_field="patient", val_fraction=0.25)
    assert validation_set("s", group_field=field, val_fraction=0.25) == expected
    with pytest.raises(UserError, match="has no such field or key"):
        validation_set("s", group_field="doctor", val_fraction=0.25)


def test_a_manifests_own_folds_may_count_from_one_and_leave_samples_out():
    write_manifest(kfold=lambda n: -1.0 if n < 10 else n % 2 + 1.0, patient=str)
    assert validation_set("d/all.csv", fold_field="kfold", fold=2) == list(range(11, 49, 2))
    with pytest.raises(UserError, match="has no such fold, only 1, 2"):
        validation_set("d/all.csv", fold_field="kfold", fold=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 3}, "needs a --fold from 0 to 2"),
        ({"folds": 3, "fold": 3}, "needs a --fold from 0 to 2"),
        ({"fold": 0}, "--fold needs --folds"),
        ({"fold_field": "gaps"}, "needs --fold"),
        ({"folds": 3, "fold": 0, "val_fraction": 0.1}, "Give only one"),
        ({"folds": 3, "fold": 0, "val_data": "d/all.csv"}, "has a validation set already"),
        ({"folds": 20, "fold": 0, "group_field": "patient"}, "needs at least 20 groups"),
        ({"group_field": "patients"}, "has no such column"),
        ({"group_field": "gaps"}, "line 8: column 'gaps' is empty"),
        ({"fold_field": "gaps", "fold": 0}, r"the fold of .*7\.png is ''"),
        ({"data": "shapes", "group_field": "patient"}, "has no columns or fields"),
    ],
)
def test_what_cannot_be_meant_is_refused(settings, message):
    write_manifest(gaps=lambda n: "" if n == 7 else n % 2)
    with pytest.raises(UserError, match=message):
        train(**settings)


def test_eval_scores_the_runs_own_fold_or_refuses(logged):
    write_manifest()
    train(group_field="patient", folds=3, fold=0, test_data=write_manifest("t/t.csv", range(60, 64), patient=str))
    held_out = set(SAMPLES) - numbers_seen("run")
    assert set(map(patient, held_out)).isdisjoint(map(patient, numbers_seen("run")))
    assert "held out by --folds 3 --fold 0" in logged()

    def evaluated(*words):
        main.run(["eval", "run", "--out", "scores", *words])
        return numbers_in_table("scores/predictions.csv")

    shutil.copytree("d", "moved")
    assert evaluated() == held_out
    assert evaluated("--data", "moved/all.csv") == held_out
    main.run(["predict", "run", "--split", "val", "--out", "p.csv"])
    assert numbers_in_table("p.csv") == held_out
    Path("t/bare.csv").write_text("path,label\n60.png,rare\n61.png,common\n")
    assert evaluated("--val-data", "t/bare.csv") == {60, 61}
    with pytest.raises(UserError, match="too few are left for a held-out score"):
        evaluated("--fold", "1")
    with pytest.raises(UserError, match="too few are left for a held-out score"):
        train(group_field="patient", folds=3, fold=1, pretrained="run", out="second")
    write_manifest(patient=lambda n: n % 9)
    assert evaluated() == held_out


def test_doctor_and_training_name_shared_groups_and_lacking_classes(logged):
    write_manifest(split=lambda n: "val" if n in (1, 2, 3) else "train")  # the images 3 and 4 are of p2
    assert main.run(["doctor", "--only", "data", "--data", "d/all.csv", "--group-field", "patient"]) == 1
    assert "Pairs of splits that share groups: 1\n  train and val: p2" in logged()
    assert "Classes that the val set lacks: rare" in logged()
    with pytest.raises(UserError, match=r"train set and the val set share 1 group\(s\).*: p2.*--group-field ignore"):
        train()
    assert validation_set("d/all.csv", group_field="ignore") == [1, 2, 3]


def test_groups_are_refused_that_lie_in_two_given_folds_or_in_two_files():
    with pytest.raises(UserError, match="share"):
        validation_set(write_manifest(kfold=lambda n: n % 2), fold_field="kfold", fold=0)
    with pytest.raises(UserError, match="share 1 group"):
        validation_set("d/all.csv", val_data=write_manifest("v/v.csv", [60], patient=lambda n: "p2"))


@pytest.mark.parametrize("spelling", ["P1", "p 1"])
def test_groups_that_are_spelled_nearly_alike_are_refused(spelling):
    write_manifest(patient=lambda n: spelling if n == 1 else patient(n))
    with pytest.raises(UserError, match=f"The groups '{spelling}' and 'p1' may be one"):
        validation_set("d/all.csv", val_fraction=0.2)
    write_manifest("t/t.csv", [60], patient=lambda n: spelling)
    with pytest.raises(UserError, match="may be one"):
        validation_set(write_manifest(), val_data="t/t.csv")


def test_patients_stay_on_one_side_without_a_flag():
    held_out = validation_set(write_manifest(), val_fraction=0.25)
    assert set(map(patient, held_out)).isdisjoint(map(patient, set(SAMPLES) - set(held_out)))
    assert held_out != validation_set("d/all.csv", val_fraction=0.25, group_field="ignore")


def test_a_column_called_group_may_not_hold_out_whole_classes_unless_it_is_named():
    write_manifest(label=lambda n: f"c{n % 4}", patient=lambda n: n % 4)
    with pytest.raises(UserError, match=r"leaves no training sample of c\d.*--group-field patient"):
        validation_set("d/all.csv", val_fraction=0.25)
    assert len(validation_set("d/all.csv", val_fraction=0.25, group_field="patient")) == 12
