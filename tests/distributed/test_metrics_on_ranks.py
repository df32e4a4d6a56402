"""Every metric is that of the whole split, on any number of real ranks and for any evaluation batch.

The test set has two samples. On 3 and on 7 ranks, rank 0 is among those that get none.
"""

import json
from pathlib import Path

import pytest
import scipy.stats
import torch
from sklearn import metrics as sk
from support import known_outputs
from support.expected_scores import expected_of_classes, expected_of_tags, expected_of_values
from support.runs import NETS, metrics, run

import dtrain
from dtrain.data.sampling.sampler import split_evenly

pytestmark = [pytest.mark.processes, pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")]
SPLITS = {"val": slice(None), "test": slice(2)}


@pytest.fixture(
    scope="module",
    params=[pytest.param(ranks, marks=pytest.mark.xdist_group(f"scores-{ranks}")) for ranks in (1, 3, 7)],
)
def launch(request, tmp_path_factory):
    """The folder of one launch of score_on_ranks.py."""
    folder = tmp_path_factory.mktemp("scores")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run(request.param, target=[NETS.with_name("score_on_ranks.py")], imports=["torchmetrics"])
    assert len(list(folder.glob("scores-*.json"))) == request.param
    return folder


def scores_of(folder, name, split, keys):
    scores = json.loads(Path(folder, "scores-0.json").read_text())[name][split]
    return {key: scores[key] for key in keys}


def test_rank_0_has_no_sample_of_the_test_set():
    assert len(split_evenly(2, 3)[0]) == 0
    assert len(split_evenly(2, 7)[0]) == 0


def test_every_rank_gets_the_same_scores(launch):
    assert len({path.read_text() for path in launch.glob("scores-*.json")}) == 1


@pytest.mark.parametrize("split", SPLITS)
def test_the_metrics_of_classes_equal_scikit_learns(launch, split):
    logits, labels = (tensor[SPLITS[split]] for tensor in known_outputs.classification())
    expected = expected_of_classes(logits, labels)
    for batch_size in (1, 10, 64):
        assert scores_of(launch, f"classes-{batch_size}", split, expected) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("split", SPLITS)
def test_the_metrics_of_values_equal_scikit_learns_on_any_scale(launch, split):
    for scale in (1, 1e-8, 1e6):
        outputs, targets = (tensor[SPLITS[split]] for tensor in known_outputs.regression(scale))
        expected = expected_of_values(outputs, targets)
        assert scores_of(launch, f"values-{scale:g}", split, expected) == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize("split", SPLITS)
def test_the_metrics_of_tags_equal_scikit_learns_on_the_known_labels(launch, split):
    logits, labels = (tensor[SPLITS[split]] for tensor in known_outputs.tags())
    expected = expected_of_tags(logits, labels)
    expected["hamming"] = sk.hamming_loss(labels[labels != -1], logits[labels != -1] > 0)
    for batch_size in (1, 10):
        assert scores_of(launch, f"tags-{batch_size}", split, expected) == pytest.approx(expected, rel=1e-6)


def test_the_training_loss_of_tags_is_that_of_the_whole_batch(launch):
    logits, labels = known_outputs.tags()
    seen = torch.cat([images[:, 0, 0, 0] for images, _ in first_batches(labels)]).long()
    expected = expected_of_tags(logits[seen], labels[seen])["loss"]
    assert metrics(launch / "tags-10")[0]["train/loss"] == pytest.approx(expected, rel=1e-5)


def first_batches(labels):
    data = known_outputs.Numbered(range(len(labels)), labels)
    tags = {"task": "multi-label", "minus_one": "unknown"}
    loader = dtrain.Loader(data, 14, **tags, augment="none", dtype=torch.uint8, device="cpu", workers=0)
    return list(loader)[:2]


@pytest.mark.parametrize("split", SPLITS)
def test_the_metrics_of_several_targets_equal_scikit_learns(launch, split):
    outputs, targets = (tensor[SPLITS[split]] for tensor in known_outputs.regression(1, width=[3]))
    expected = expected_of_values(outputs, targets)
    assert scores_of(launch, "vectors", split, expected) == pytest.approx(expected, rel=1e-6)


def test_the_tags_that_a_split_lacks_are_named(launch):
    log = (launch / "tags-10" / "log.txt").read_text()
    assert log.count("split dog can have no average_precision") == 1
    assert log.count("split dog, fox can have no auroc") == 1


def test_the_classes_that_a_split_lacks_are_named(launch):
    log = (launch / "classes-10" / "log.txt").read_text()
    assert log.count("split dog can have no f1") == 1
    assert log.count("split cat, dog, eel, fox can have no f1") == 1


@pytest.mark.parametrize("split", SPLITS)
def test_a_function_sees_the_whole_split_once_and_in_order(launch, split):
    logits, labels = (tensor[SPLITS[split]].tolist() for tensor in known_outputs.classification())
    in_order = sum(place * (labels[place] + logits[place][0]) for place in range(len(labels)))
    expected = {"seen": len(labels), "in_order": in_order, "calls": 1}
    for batch_size in (1, 10, 64):
        assert scores_of(launch, f"classes-{batch_size}", split, expected) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("split", SPLITS)
def test_torchmetrics_objects_and_collections_cover_the_whole_split(launch, split):
    logits, labels = (tensor[SPLITS[split]] for tensor in known_outputs.classification())
    guesses = logits.argmax(1)
    expected = {
        "kappa": sk.cohen_kappa_score(labels, guesses),
        "micro_precision": sk.precision_score(labels, guesses, average="micro"),
        "weighted_recall": sk.recall_score(labels, guesses, average="weighted", zero_division=0),
        "weighted_f1": sk.f1_score(labels, guesses, average="weighted", zero_division=0),
        "matthews": sk.matthews_corrcoef(labels, guesses),
    }
    for batch_size in (1, 10, 64):
        assert scores_of(launch, f"classes-{batch_size}", split, expected) == pytest.approx(expected, abs=1e-6)


def test_torchmetrics_objects_whose_states_are_not_sums_do_too(launch):
    """Not on the test set: torchmetrics gives Pearson's coefficient as NaN if no rank has two samples."""
    outputs, targets = known_outputs.regression(1)
    expected = {
        "pearson": scipy.stats.pearsonr(outputs, targets).statistic,
        "spearman": scipy.stats.spearmanr(outputs, targets).statistic,
    }
    assert scores_of(launch, "values-1", "val", expected) == pytest.approx(expected, abs=1e-5)
