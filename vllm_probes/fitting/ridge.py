"""Weighted ridge regression on class labels, and its exact scores for rows as if they had been left out."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from .features import CHUNK_ROWS, allocate


class Ridge:
    """One factorisation serves any targets.

    With each row scaled by the root of its weight, the fitted values are `U U' targets`. All else follows from U.
    """

    def __init__(self, design: Callable[[slice], Tensor], weights: np.ndarray, shrinkage: float) -> None:
        """`design` gives [rows, D], a chunk at a time."""
        self.roots = torch.tensor(weights, dtype=torch.float32).sqrt()
        chunks = [slice(first, first + CHUNK_ROWS) for first in range(0, len(weights), CHUNK_ROWS)]
        # With far fewer rows than features, the solution lies in the rows' own span.
        is_wide = 2 * len(weights) < design(slice(0, 1)).shape[1]
        self.span = torch.linalg.qr(design(slice(0, len(weights))).T).Q if is_wide else None

        gram: Tensor | float = 0.0
        for chunk in chunks:
            rows = design(chunk) if self.span is None else design(chunk) @ self.span
            rows = rows * self.roots[chunk, None].to(rows.device)
            if chunk is chunks[0]:
                self.u = allocate(len(weights), rows.shape[1])
            self.u[chunk], gram = rows, gram + rows.T @ rows
        assert isinstance(gram, Tensor)
        gram.diagonal().add_(shrinkage)
        self.factor = torch.linalg.cholesky(gram, upper=True)
        for chunk in chunks:
            self.u[chunk] = torch.linalg.solve_triangular(
                self.factor, self.u[chunk].to(gram.device), upper=True, left=False
            )

    def solve(self, targets: Tensor) -> Tensor:
        """From [rows] to weights [D]."""
        projected = ((targets * self.roots) @ self.u).to(self.factor.device)
        weights = torch.linalg.solve_triangular(self.factor, projected[:, None], upper=True)[:, 0]
        return weights if self.span is None else self.span @ weights


class LeaveGroupOut:
    """Scores each group of rows as if ridge had been fitted without it, and without any few that a probe drops."""

    def __init__(self, ridge: Ridge, groups: np.ndarray) -> None:
        self.ridge, self.u, self.roots = ridge, ridge.u, ridge.roots
        order = np.argsort(groups, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        sizes = sorted({len(rows) for rows in members})
        stacked = [torch.tensor(np.stack([rows for rows in members if len(rows) == size])) for size in sizes]
        # Each is [groups, size], with those groups' blocks of I - U U'.
        self.blocks = [
            (rows, torch.eye(rows.shape[1]) - _outer(self.u[rows]))
            for same_size in stacked
            for rows in same_size.split(max(CHUNK_ROWS // same_size.shape[1], 1))
        ]

    def fit(self, targets: Tensor, dropped: Tensor) -> tuple[Tensor, Tensor]:
        """targets: [rows]; dropped: [rows] of booleans. Returns weights [D], and each row's score without its group.

        That score is exact, except in a group that has a dropped row.
        """
        scaled, rows = targets * self.roots, dropped.nonzero()[:, 0]
        # Dropping rows is the same as giving them the targets that the other rows predict.
        coupling = -(self.u @ self.u[rows].T)
        coupling[rows, torch.arange(len(rows))] += 1
        factor = torch.linalg.cholesky(coupling[rows], upper=True)
        correction = torch.linalg.solve_triangular(factor, coupling, upper=True, left=False)
        scaled[rows] -= torch.linalg.solve_triangular(factor, (scaled @ correction)[:, None], upper=True)[:, 0]

        residuals, left_out = scaled - self.u @ (scaled @ self.u), scaled.clone()
        for members, block in self.blocks:
            is_intact = ~dropped[members].any(1)[:, None, None]
            left_out[members] -= torch.linalg.solve(block - is_intact * _outer(correction[members]), residuals[members])
        return self.ridge.solve(scaled / self.roots), left_out / self.roots


def _outer(rows: Tensor) -> Tensor:
    return rows @ rows.mT
