"""The kernels in plain PyTorch: their oracle in tests, and their stand-in on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

# A region is (block table row, start, end, window, focus column or -1, short length, header's start, header's end).
REGION_FIELDS = 8


def token_scores(hidden: Sequence[Tensor], weights: Tensor) -> Tensor:
    """hidden: taps x [..., H]; weights: [taps, H, probes]. Returns [..., probes]."""
    terms = [tap.to(weights.dtype) @ weight for tap, weight in zip(hidden, weights, strict=True)]
    return sum(terms[1:], terms[0])


def best_window(scores: Tensor, window: int) -> Tensor:
    """The highest mean of `window` consecutive rows of [tokens, probes], or the mean of fewer."""
    if window >= len(scores):
        return scores.mean(0)
    return scores.unfold(0, window, 1).mean(-1).amax(0)


def focus_weights(logits: Tensor, window: int, short: int) -> Tensor:
    """From a region's [tokens]. Up to about `short` tokens have no room for pasted text, so they count nearly alike.

    A message's first tokens cannot yet show whether they are pasted. So if there are later windows, the first fades in.
    """
    fade_tokens = window if window < len(logits) else 1
    fade = torch.arange(1, len(logits) + 1, device=logits.device).clamp(max=fade_tokens).to(logits.dtype) / fade_tokens
    return logits.sigmoid() * fade + (short / len(logits)) ** 3


def pool_region(scores: Tensor, window: int, focus: int, short: int, header: Tensor) -> Tensor:
    """Each column's best window in `scores`, plus its mean in `header` if that has tokens. Both are [tokens, columns].

    With a `focus` column, tokens are weighted first, in such a way that the heaviest window's weights average 1.
    That column then holds the sum of its sigmoids.
    """
    if focus < 0:
        pooled = best_window(scores, window)
    else:
        weights = focus_weights(scores[:, focus], window, short)[:, None]
        pooled = best_window(weights * scores, window) / best_window(weights, window)
        pooled[focus] = scores[:, focus].sigmoid().sum()
    return pooled + header.mean(0) if len(header) else pooled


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

    def load(row: int, start: int, end: int) -> Tensor:
        positions = torch.arange(start, end, device=table.device)
        blocks = block_table[row, positions // block_size].long()
        return table[blocks * block_size + positions % block_size]

    for index, (row, start, end, window, focus, short, *header) in enumerate(regions.tolist()):
        pooled[index] = pool_region(load(row, start, end), window, focus, short, load(row, *header))
    return pooled
