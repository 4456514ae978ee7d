"""The kernels in plain PyTorch: their oracle in tests, and their stand-in on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A region of about this many tokens has no room for pasted text, so its tokens count nearly alike.
SHORT_REGION = 20.0


def token_scores(hidden: Sequence[Tensor], weights: Tensor) -> Tensor:
    """hidden: taps x [..., H]; weights: [taps, H, probes]. Returns [..., probes]."""
    terms = [tap.to(weights.dtype) @ weight for tap, weight in zip(hidden, weights, strict=True)]
    return sum(terms[1:], terms[0])


def best_window(scores: Tensor, window: int) -> Tensor:
    """The highest mean of `window` consecutive rows of [tokens, probes], or the mean of fewer."""
    if window >= len(scores):
        return scores.mean(0)
    return scores.unfold(0, window, 1).mean(-1).amax(0)


def focus_weights(logits: Tensor) -> Tensor:
    """From a region's [tokens]. What every token keeps falls quickly with the region's length."""
    return logits.sigmoid() + (SHORT_REGION / len(logits)) ** 3


def pool_region(scores: Tensor, window: int, focus: int = -1) -> Tensor:
    """Each column's best window. With a `focus` column, the mean under its weights; it then holds its sigmoids' sum."""
    if focus < 0:
        return best_window(scores, window)
    weights = focus_weights(scores[:, focus])
    pooled = weights @ scores / weights.sum()
    pooled[focus] = scores[:, focus].sigmoid().sum()
    return pooled


@torch.inference_mode()
def project_torch(
    hidden: Sequence[Tensor], weights: Tensor, slots: Tensor, table: Tensor, num_tokens: int | None = None
) -> None:
    """See `project.project`."""
    slots = slots[:num_tokens]
    table[slots[slots >= 0]] = token_scores([tap[: len(slots)] for tap in hidden], weights)[slots >= 0]


@torch.inference_mode()
def pool_torch(
    table: Tensor,
    block_table: Tensor,
    block_size: int,
    regions: Tensor,
    count: int | None = None,
    pooled: Tensor | None = None,
) -> Tensor:
    """See `pool.pool`."""
    regions = regions[:count]
    pooled = table.new_empty(len(regions), table.shape[1]) if pooled is None else pooled
    for index, (row, start, end, window, focus) in enumerate(regions.tolist()):
        positions = torch.arange(start, end, device=table.device)
        blocks = block_table[row, positions // block_size].long()
        pooled[index] = pool_region(table[blocks * block_size + positions % block_size], window, focus)
    return pooled
