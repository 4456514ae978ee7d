"""The one objective: the logistic loss of the served score, with both classes weighing alike, plus shrinkage."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .folds import FOLDS
from .labelled import Labelled
from .logistic import Bags, balanced, log_loss, minimise
from .rows import TrainingRows
from .thresholds import Scored

SHRINKAGES = (2e-4, 4e-5, 8e-6)  # Tried in this order, each from the last one's weights.
UNLABELLED_SHARE = 0.2  # Of an example's, which its copies divide among them.
PASTED_FACTOR = 3  # Copies beside pasted text count more, since a probe errs most on those.
DESCRIBED_QUANTILE = 0.25  # Of the positives' scores, out of fold.
MAX_SCORES = 1 << 25  # Candidates times labels times folds, in one solve.


class Targets(NamedTuple):
    values: Tensor  # [rows, labels]: 1 or 0.
    shares: Tensor  # [rows, labels]: how much each row counts within its class.
    is_unlabelled: Tensor  # [rows, 1]
    is_traffic: Tensor  # [rows, 1]

    @classmethod
    def of(cls, data: Labelled, rows: TrainingRows) -> "Targets":
        count = len(rows.all)
        labelled = np.flatnonzero([row.setting.keeps_labels for row in rows.examples])
        sources = np.array([rows.examples[index].source for index in labelled])
        values = np.zeros((count, data.labels.shape[1]), np.float32)
        values[labelled] = data.labels[sources] == 1
        shares = np.full_like(values, UNLABELLED_SHARE)
        shares[labelled] = ~np.isnan(data.labels[sources]) / np.bincount(sources)[sources, None]
        shares[np.flatnonzero([row.setting.is_pasted for row in rows.examples])] *= PASTED_FACTOR
        places = np.arange(count)[:, None]
        return cls(
            *map(torch.tensor, (values, shares, ~np.isin(places, labelled), places >= count - len(rows.traffic)))
        )


class Solution(NamedTuple):
    weights: Tensor  # [labels, folds, components + 1], each fitted without its fold.
    shrinkages: Tensor  # [labels]
    targets: Tensor  # [labels, rows]
    shares: Tensor  # [labels, rows]: zero for a row that was dropped.

    def scored(self, scores: np.ndarray) -> list[Scored]:
        """By label, from [rows, labels]. Rows that do not count have no label."""
        shares = self.shares.cpu().numpy()
        labels = np.where(shares > 0, self.targets.cpu().numpy(), np.nan)
        return list(map(Scored, scores.T, labels, shares))


def solve(bags: Bags, targets: Targets) -> Solution:
    values, shares, *masks = (tensor.to(bags.vectors.device) for tensor in targets)
    size = max(MAX_SCORES // (len(bags.vectors) * FOLDS), 1)
    groups = zip(values.split(size, 1), shares.split(size, 1), strict=True)
    solved = [_solve_together(bags, Targets(*group, *masks)) for group in groups]
    return Solution(*map(torch.cat, zip(*solved, strict=True)))


def _solve_together(bags: Bags, targets: Targets) -> Solution:
    """Unlabelled rows are negatives, except those that score as positives do: the label seems to describe them.

    Traffic may be full of such rows, so it starts out dropped. Each fold's fit drops by its own scores,
    since another's would tell it of the labels that it must not see.
    """
    path: list[Tensor] = []
    values, is_dropped = targets.values[..., None], targets.is_traffic[..., None].expand(-1, -1, FOLDS)
    for shrinkage in (SHRINKAGES[0], *SHRINKAGES):
        by_fold = balanced(values, targets.shares[..., None] * ~is_dropped)
        path.append(minimise(bags, targets.values, by_fold, shrinkage, path[-1] if path else None))
        scores = bags.scores(path[-1])
        as_positives = bags.held_out(scores).where(targets.values == 1, torch.nan).nanquantile(DESCRIBED_QUANTILE, 0)
        is_dropped = targets.is_unlabelled[..., None] & (scores >= as_positives[:, None])
    shares = balanced(targets.values, targets.shares * ~bags.held_out(is_dropped))
    best = torch.stack([log_loss(bags.out_of_fold(each), targets.values, shares) for each in path[1:]]).argmin(0).cpu()
    weights = torch.stack(path[1:])[best, torch.arange(len(best))]
    return Solution(weights, torch.tensor(SHRINKAGES, dtype=torch.float64)[best], targets.values.T, shares.T)
