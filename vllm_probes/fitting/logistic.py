"""Logistic regression in which a row scores as its best candidate does. All labels and folds are solved at once."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from .folds import FOLDS

STEPS = 30
CURVATURE = 0.05  # Of the loss, roughly. It only scales the steps, and does not move the optimum.


@dataclass
class Bags:
    """Each row is a bag of candidate vectors, such as the windows of a message."""

    vectors: Tensor  # [candidates, components]
    owners: Tensor  # [candidates]: their rows.
    folds: Tensor  # [rows]
    powers: Tensor  # [components]: about each coordinate's mean square.

    @classmethod
    def of(cls, vectors: Tensor, counts: Sequence[int], folds: Sequence[int], powers: Tensor) -> "Bags":
        """Each row owns the next `counts` vectors. Their last coordinate is 1, for the intercept, and has no power."""
        owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
        tensors = owners, torch.tensor(folds), pad(powers, (0, 1), value=1)
        return cls(vectors, *(tensor.to(vectors.device) for tensor in tensors))

    def scores(self, weights: Tensor) -> Tensor:
        """From [labels, folds, components] to [rows, labels, folds]."""
        by_candidate = self.vectors @ weights.flatten(0, 1).T
        best = by_candidate.new_zeros(len(self.folds), by_candidate.shape[1])
        best = best.scatter_reduce(
            0, self.owners[:, None].expand_as(by_candidate), by_candidate, "amax", include_self=False
        )
        return best.unflatten(1, weights.shape[:2])

    def held_out(self, by_fold: Tensor) -> Tensor:
        """From [rows, labels, folds] to [rows, labels]: each row's value in the fit that left its fold out."""
        return by_fold.take_along_dim(self.folds[:, None, None], 2)[..., 0]

    def out_of_fold(self, weights: Tensor) -> Tensor:
        return self.held_out(self.scores(weights))


def balanced(targets: Tensor, shares: Tensor) -> Tensor:
    """Scales the rows' shares, [rows, ...], so that each class has half of the total."""
    positives, negatives = (shares * targets).sum(0), (shares * (1 - targets)).sum(0)
    return shares / (2 * torch.where(targets == 1, positives, negatives)).clamp(min=1e-12)


def log_loss(scores: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
    """Sums over the rows."""
    return (shares * binary_cross_entropy_with_logits(scores, targets.expand_as(scores), reduction="none")).sum(0)


def minimise(bags: Bags, targets: Tensor, shares: Tensor, shrinkage: float, start: Tensor | None = None) -> Tensor:
    """Returns weights [labels, folds, components], each fitted without its fold.

    targets: [rows, labels]; shares: the same, or [rows, labels, folds].
    From zero all candidates tie, so the first step is that for their mean.
    """
    is_fitted = bags.folds[:, None] != torch.arange(FOLDS, device=targets.device)
    shares = torch.atleast_3d(shares) * is_fitted[:, None] * FOLDS / (FOLDS - 1)
    scale = (shrinkage + CURVATURE * bags.powers).rsqrt()
    start = scale.new_zeros(targets.shape[1], FOLDS, len(scale)) if start is None else start
    steps = (start / scale).requires_grad_()
    optimizer = torch.optim.LBFGS([steps], max_iter=STEPS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        weights = steps * scale
        value = (
            log_loss(bags.scores(weights), targets[..., None], shares).sum() + shrinkage / 2 * weights.square().sum()
        )
        value.backward()
        return value.detach()

    with torch.enable_grad():
        optimizer.step(objective)
    return steps.detach() * scale
