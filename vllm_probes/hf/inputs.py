"""Batches of token ids and their padding."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def as_batch(input_ids: Tensor, attention_mask: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    input_ids = torch.atleast_2d(torch.as_tensor(input_ids, device=device))
    mask = (
        torch.ones_like(input_ids)
        if attention_mask is None
        else torch.atleast_2d(torch.as_tensor(attention_mask, device=device)).long()
    )
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, but input_ids has {tuple(input_ids.shape)}")
    if not mask.any(1).all():
        raise ValueError("a row is fully masked, so it has no token to read")
    return input_ids, mask


def positions_of(mask: Tensor) -> Tensor:
    """Padding takes no position, or it would shift models with absolute position embeddings."""
    return (mask.cumsum(1) - 1).clamp(min=0)


def pad_left(rows: Sequence[Tensor], pad_token_id: int) -> tuple[Tensor, Tensor]:
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True, padding_side="left")
    return pad_sequence(list(rows), batch_first=True, padding_value=pad_token_id, padding_side="left"), mask
