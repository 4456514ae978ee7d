"""Rows of pooled activations, in memory or on disk, and the coordinates in which they are fitted."""

import math
import tempfile
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

MAX_MEMORY_BYTES = 1 << 30
CHUNK_ROWS = 2048
MAX_SAMPLED_TOKENS = 12_288
COMPONENTS = 256
_BFLOAT16_NOISE = 2**-7


def allocate(*shape: int) -> Tensor:
    """Float32, in a temporary file if it is large."""
    if 4 * math.prod(shape) <= MAX_MEMORY_BYTES:
        return torch.empty(shape)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))


def require_finite(activations: Tensor) -> Tensor:
    if not activations.isfinite().all():
        raise ValueError("the activations hold NaN or infinity. Try --dtype float32")
    return activations


def sample_tokens(tokens: Tensor, device: torch.device) -> Tensor:
    return tokens[:: -(-len(tokens) // MAX_SAMPLED_TOKENS)].to(device).float()


def spread_of(tokens: Tensor) -> Tensor:
    """By coordinate. One that varies less than it is rounded by, when served, must not be magnified."""
    variance = tokens.var(0) + (_BFLOAT16_NOISE * tokens.mean(0)).square()
    # Nor one that the background never moves, which the examples may.
    return (variance + 0.01 * variance.median() + 1e-12).sqrt()


@dataclass
class Whitening:
    """Shrinks the directions in which any text's tokens vary most, which tell word from word and not label from label.

    It divides by the square root of `covariance + floor`, on standardised coordinates.
    """

    mean: Tensor  # [D]
    spread: Tensor
    basis: Tensor  # [D, components], orthonormal.
    shrinks: Tensor  # [components]: the share of each that is taken away.

    @classmethod
    def of(cls, tokens: Tensor, deviations: Tensor, floor: float) -> "Whitening":
        """`tokens` give the mean and the spread, and `deviations` the covariance."""
        spread = spread_of(tokens)
        with torch.random.fork_rng():
            torch.manual_seed(0)
            _, singular, basis = torch.svd_lowrank(deviations / spread, min(COMPONENTS, *deviations.shape), niter=2)
        variances = singular.square() / len(deviations)
        return cls(tokens.mean(0), spread, basis, 1 - (floor / (variances + floor)).sqrt())

    def __call__(self, rows: Tensor) -> Tensor:
        """rows: [..., D]."""
        standardised = (rows.to(self.mean.device) - self.mean) / self.spread
        return standardised - (standardised @ self.basis * self.shrinks) @ self.basis.T

    def on_raw(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """From weights [..., D] on whitened rows to weights and intercepts that score raw rows the same."""
        weights = weights.to(self.mean.device)
        raw = (weights - (weights @ self.basis * self.shrinks) @ self.basis.T) / self.spread
        return raw.cpu(), -(raw @ self.mean).cpu()
