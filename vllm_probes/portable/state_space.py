"""Mamba2's recurrence in plain PyTorch, one token at a time. The arguments are those of vLLM's C++ operators."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def scan_prompts(
    out: Tensor,
    final_states: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    cu_seqlens: Tensor,
    chunk_states: Tensor | None = None,
    cu_chunk_seqlens: Tensor | None = None,
) -> None:
    """x: [tokens, heads, P]; dt: [tokens, heads]; A and D: [heads]; B and C: [tokens, groups, N].

    `final_states` [requests, heads, P, N] comes in holding the first states. `chunk_states` gets the state
    at the end of each chunk, which is what the prefix cache keeps.
    """
    decay, written = (dt * A).exp()[:, :, None, None], dt[:, :, None] * x
    B, C = _by_head(B, x.shape[1]), _by_head(C, x.shape[1])
    chunk_ends = [] if cu_chunk_seqlens is None else cu_chunk_seqlens[1:].tolist()
    chunk_ending_at = {end: chunk for chunk, end in enumerate(chunk_ends)}
    read = torch.zeros_like(written)
    for state, (start, end) in zip(final_states, pairwise(cu_seqlens.tolist()), strict=True):
        for token in range(start, end):
            read[token] = _advance(state, decay[token], written[token], B[token], C[token])
            if chunk_states is not None and token + 1 in chunk_ending_at:
                chunk_states[chunk_ending_at[token + 1]] = state
    out.copy_(_finish(read, x, None if D is None else D.view(x.shape[1], -1), z))


def scan_next_tokens(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    dt_bias: Tensor | None,
    dt_softplus: bool,
    state_batch_indices: Tensor | None,
    dst_state_batch_indices: Tensor | None,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None,
    cu_seqlens: Tensor | None,
) -> None:
    """state: [slots, heads, P, N]; x and dt: [requests, heads, P]; A: [heads, P, N]; B and C: [requests, groups, N]."""
    if state_batch_indices is None or num_accepted_tokens is not None:
        raise NotImplementedError("on a CPU, Mamba2 layers do not support speculation")
    sources = state_batch_indices.flatten().long()
    targets = sources if dst_state_batch_indices is None else dst_state_batch_indices.flatten().long()
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = softplus(dt) if dt_softplus else dt
    states, heads = state[sources].float(), x.shape[1]
    read = _advance(states, (dt[..., None] * A).exp(), dt * x, _by_head(B, heads), _by_head(C, heads))
    is_real = targets != null_block_id
    state[targets[is_real]] = states[is_real].to(state.dtype)
    out.copy_(_finish(read, x, D, z))


def _advance(state: Tensor, decay: Tensor, written: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Moves `state` [..., P, N] on by one token, in place, and returns what C reads from it: [..., P]."""
    state.mul_(decay).addcmul_(written[..., None], B[..., None, :])
    return (state @ C[..., None])[..., 0]


def _by_head(by_group: Tensor, heads: int) -> Tensor:
    return by_group.float().repeat_interleave(heads // by_group.shape[1], 1)


def _finish(read: Tensor, x: Tensor, skip: Tensor | None, gate: Tensor | None) -> Tensor:
    read = read if skip is None else read + skip * x
    return read if gate is None else read * silu(gate)
