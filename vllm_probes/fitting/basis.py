"""The coordinates in which probes are fitted: standardised activations, on their leading principal axes."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BFLOAT16_NOISE = 2**-7


@dataclass
class Basis:
    """It is linear, with no offset, so weights in it map back to weights that score raw activations the same."""

    axes: Tensor  # [D, components]
    powers: Tensor  # [components]: each coordinate's mean square.

    @classmethod
    def of(cls, sample: Tensor, components: int) -> "Basis":
        """sample: [rows, D], which is overwritten. It is scaled so that its variances add up to 1."""
        if not sample.isfinite().all():
            raise ValueError("the activations hold NaN or infinity. Try --dtype float32")
        # A coordinate that varies less than it is rounded by, when served, must not be magnified.
        variance = sample.var(0) + (_BFLOAT16_NOISE * sample.mean(0)).square()
        spread = ((variance + 0.01 * variance.median() + 1e-12) * len(variance)).sqrt()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            _, singular, axes = torch.svd_lowrank(sample.div_(spread), min(components, *sample.shape), niter=1)
        return cls(axes / spread[:, None], singular.square() / len(sample))

    def coordinates(self, activations: Tensor) -> Tensor:
        """From [..., D] to [..., components]."""
        return activations @ self.axes

    def raw_weights(self, weights: Tensor) -> Tensor:
        """From [..., components] to [..., D]."""
        return (weights.to(self.axes.device) @ self.axes.T).cpu()
