"""Edits of the residual stream. They have no branches on data, so CUDA graphs can replay them."""

from collections.abc import Mapping

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def cap_norm(before: Tensor, after: Tensor) -> Tensor:
    """Scales back the tokens whose norm grew."""
    old, new = before.norm(dim=-1, keepdim=True), after.norm(dim=-1, keepdim=True)
    return after * torch.where(new > old, old / new, 1.0)


class Transform:
    """`directions` maps a layer to a tensor. `amount` scales the edit, and zero makes none."""

    preserve_norm = False

    def __init__(self, directions: Mapping[int, ArrayLike], amount: float) -> None:
        self.amount = float(amount)
        self.directions = {
            int(layer): self.prepare(torch.as_tensor(value).float()) for layer, value in directions.items()
        }
        if not self.directions:
            raise ValueError("a transform needs a direction for at least one layer")

    def prepare(self, direction: Tensor) -> Tensor:
        if not direction.isfinite().all():
            raise ValueError("steering directions must be finite")
        return direction.reshape(-1, direction.shape[-1])

    def edit(self, hidden: Tensor, direction: Tensor, amount: Tensor | float) -> Tensor:
        raise NotImplementedError

    def shift(self, hidden: Tensor, direction: Tensor, amount: Tensor) -> Tensor:
        """What to add to `hidden` [..., H], in float32; exactly zero where `amount` [..., 1] is."""
        before = hidden.float()
        after = self.edit(before, direction, amount)
        return torch.where(amount != 0, (cap_norm(before, after) if self.preserve_norm else after) - before, 0.0)


class AdditiveTransform(Transform):
    def __init__(self, directions: Mapping[int, ArrayLike], strength: float = 1.0) -> None:
        super().__init__(directions, strength)

    def prepare(self, direction: Tensor) -> Tensor:
        if len(direction := super().prepare(direction)) != 1:
            raise ValueError(f"an additive direction is one vector a layer; got {len(direction)}")
        return direction

    def edit(self, hidden: Tensor, direction: Tensor, amount: Tensor | float) -> Tensor:
        return hidden + amount * direction


class ProjectionTransform(Transform):
    """Removes `alpha` times the component along the directions, [H] or [K, H] a layer."""

    def __init__(self, directions: Mapping[int, ArrayLike], alpha: float = 1.0) -> None:
        super().__init__(directions, alpha)

    def prepare(self, direction: Tensor) -> Tensor:
        _, lengths, basis = torch.linalg.svd(super().prepare(direction), full_matrices=False)
        return basis[lengths > 1e-6 * lengths[0]]

    def edit(self, hidden: Tensor, direction: Tensor, amount: Tensor | float) -> Tensor:
        return hidden - amount * (hidden @ direction.T @ direction)  # The rows are orthonormal.


class NormPreservingTransform(Transform):
    preserve_norm = True

    def __init__(self, inner: Transform) -> None:
        self.inner, self.directions, self.amount = inner, inner.directions, inner.amount

    def edit(self, hidden: Tensor, direction: Tensor, amount: Tensor | float) -> Tensor:
        return self.inner.edit(hidden, direction, amount)
