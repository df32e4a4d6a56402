"""The probe's solver, against scikit-learn's."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

from dtrain.distributed.world import World
from dtrain.engine.neighbours import knn_top1
from dtrain.optim.linear_head import FOLDS, Samples, fit_linear_head


def clusters(count, distance, seed=0):
    """Three classes around the corners of a triangle, off the origin and with very unequal variances."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    features = torch.randn(count, 12, generator=generator) + distance * F.one_hot(labels, 12)
    return features * torch.logspace(0, 1, 12) + 7, labels


def fitted(features, labels):
    return fit_linear_head(Samples(features, labels, torch.arange(len(labels)) % FOLDS), 3, F.cross_entropy, World())


def test_the_head_is_the_logistic_regression_with_the_decay_that_was_chosen():
    features, labels = clusters(150, distance=2)
    head = fitted(features, labels)

    centred = (features - features.mean(0)).double()
    with_bias = F.pad(centred / centred.square().sum(1).mean().sqrt(), (0, 1), value=1)
    reference = LogisticRegression(C=1 / (150 * head.decay), fit_intercept=False, tol=1e-10, max_iter=5000)
    expected = reference.fit(with_bias, labels).predict_proba(with_bias)
    np.testing.assert_allclose((features.double() @ head.weight.T + head.bias).softmax(1), expected, atol=1e-4)


def test_features_that_say_nothing_get_a_far_stronger_decay():
    assert fitted(*clusters(150, distance=0)).decay > 50 * fitted(*clusters(150, distance=4)).decay


def test_the_unit_of_the_features_changes_no_prediction():
    features, labels = clusters(60, distance=2)
    logits = []
    for scaled in (features, 1024 * features):
        head = fitted(scaled, labels)
        logits.append(scaled.double() @ head.weight.T + head.bias)
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("count", [1, 3])
def test_fewer_samples_than_folds_still_give_a_head(count):
    features, labels = clusters(count, distance=4)
    head = fitted(features, labels)
    assert (features.double() @ head.weight.T + head.bias).argmax(1).tolist() == labels.tolist()


def test_the_neighbours_vote_as_scikit_learns_do(monkeypatch):
    monkeypatch.setattr("dtrain.engine.neighbours._TRAINING_ROWS_AT_ONCE", 13)
    monkeypatch.setattr("dtrain.engine.neighbours._QUERIES_AT_ONCE", 64)
    train, held_out = clusters(90, distance=5), clusters(200, distance=5, seed=1)
    reference = KNeighborsClassifier(20, metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07))
    expected = 100 * reference.fit(*train).score(*held_out)
    assert 40 < expected < 99
    assert knn_top1(train, held_out, 3, World()) == pytest.approx(expected)
