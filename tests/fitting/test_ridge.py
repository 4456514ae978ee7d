import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge as Reference

from vllm_probes.fitting.features import Whitening
from vllm_probes.fitting.folds import deal_folds
from vllm_probes.fitting.ridge import LeaveGroupOut, Ridge


def problem(rows, width):
    torch.manual_seed(0)
    return torch.randn(rows, width), torch.rand(rows).round(), 0.2 + torch.rand(rows).numpy()


@pytest.mark.parametrize("rows", [10, 5000], ids=["wide", "tall"])
def test_ridge_matches_scikit_learn(rows):
    values, targets, weights = problem(rows, 24)
    expected = Reference(0.3, fit_intercept=False).fit(values, targets, weights).coef_
    assert Ridge(values.__getitem__, weights, 0.3).solve(targets).numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dropped", [[], [3, 8]])
@pytest.mark.parametrize("width", [5, 40])
def test_the_closed_form_equals_refitting_without_each_group(dropped, width):
    (values, targets, weights), groups = problem(9, width), np.array([0, 1, 0, 2, 3, 3, 3, 1, 4])
    is_dropped = np.isin(np.arange(9), dropped)
    ridge = LeaveGroupOut(Ridge(values.__getitem__, weights, 0.5), groups)
    solution, scores = ridge.fit(targets, torch.tensor(is_dropped))

    def refitted(kept):
        return Reference(0.5, fit_intercept=False).fit(values[kept], targets[kept], weights[kept])

    assert solution.numpy() == pytest.approx(refitted(~is_dropped).coef_, abs=1e-4)
    for group in range(5):
        expected = refitted((groups != group) & ~is_dropped).predict(values[groups == group])
        assert scores[groups == group].numpy() == pytest.approx(expected, abs=1e-3)


def test_whitening_shrinks_a_loud_direction_and_maps_weights_back():
    torch.manual_seed(0)
    tokens = torch.randn(4000, 32) + 5 * torch.randn(4000, 1) + 3
    whitening = Whitening.of(tokens, tokens - tokens.mean(0), 1.0)
    assert torch.linalg.eigvalsh(whitening(tokens).T.cov()).max() < 1
    raw, intercept = whitening.on_raw(weights := torch.randn(32))
    torch.testing.assert_close(tokens @ raw + intercept, whitening(tokens) @ weights, atol=1e-4, rtol=0)


def test_folds_keep_groups_and_rare_labels():
    groups, labels = np.arange(20_000) // 2, np.zeros((20_000, 2))
    labels[:10_000, 0], labels[5000:5010, 1] = 1, 1
    folds = deal_folds(groups, labels)
    assert (folds[::2] == folds[1::2]).all() and np.bincount(folds[labels[:, 1] == 1]).tolist() == [2] * 5
