import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import pad

from vllm_probes.fitting.basis import Basis
from vllm_probes.fitting.folds import FOLDS, deal_folds
from vllm_probes.fitting.logistic import Bags, balanced, minimise


def bags_of(vectors, counts):
    folds = [row % FOLDS for row in range(len(counts))]
    return Bags.of(pad(vectors, (0, 1), value=1), counts, folds, vectors.square().mean(0))


def test_each_fold_gets_what_scikit_learn_fits_without_it():
    torch.manual_seed(0)
    vectors, shrinkage = torch.randn(300, 8), 0.01
    targets = (vectors[:, :2] + torch.randn(300, 2) > 0.5).float()
    bags, shares = bags_of(vectors, [1] * 300), balanced(targets, 0.2 + torch.rand(300, 2))
    weights = minimise(bags, targets, shares, shrinkage)
    for label, fold in np.ndindex(2, FOLDS):
        rest = bags.folds != fold
        own = shares[rest, label].numpy() * FOLDS / (FOLDS - 1)
        reference = LogisticRegression(alpha=shrinkage, fit_intercept=False, tol=1e-8)
        reference.fit(bags.vectors[rest].numpy(), targets[rest, label].numpy(), own)
        assert weights[label, fold].numpy() == pytest.approx(reference.coef_[0], abs=0.01)


def test_one_candidate_among_many_is_enough_to_learn_from():
    torch.manual_seed(0)
    vectors, targets = torch.randn(400, 10, 6), (torch.arange(400) % 2).float()[:, None]
    vectors[1::2, 3, 0] += 6
    bags = bags_of(vectors.flatten(0, 1), [10] * 400)
    scores = bags.out_of_fold(minimise(bags, targets, balanced(targets, torch.ones(400, 1)), 1e-3))
    assert ((scores >= 0) == targets).float().mean() >= 0.97  # The mean of the ten would get 83%.


def test_weights_in_the_basis_score_raw_activations_the_same():
    torch.manual_seed(0)
    tokens = torch.randn(500, 32) * torch.logspace(-2, 2, 32) + 3
    basis, weights = Basis.of(tokens.clone(), 16), torch.randn(16)
    torch.testing.assert_close(
        tokens @ basis.raw_weights(weights), basis.coordinates(tokens) @ weights, atol=1e-3, rtol=0
    )


def test_folds_keep_groups_and_rare_labels():
    groups, labels = np.arange(20_000) // 2, np.zeros((20_000, 2))
    labels[:10_000, 0], labels[5000:5010, 1] = 1, 1
    folds = deal_folds(groups, labels)
    assert (folds[::2] == folds[1::2]).all() and np.bincount(folds[labels[:, 1] == 1]).tolist() == [2] * 5
