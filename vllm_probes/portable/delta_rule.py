"""Gated DeltaNet (Qwen3.5, Qwen3-Next) in plain PyTorch, one request and one token at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor
from torch.nn.functional import softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadata
from vllm.v1.attention.backends.utils import NULL_BLOCK_ID

from .convolution import convolve

if TYPE_CHECKING:
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

NORM_EPSILON = 1e-6


@dataclass
class Run:
    """One request's tokens in a step, and the cache slots of its states."""

    rows: Tensor  # In the batch.
    slot: int  # Of the convolution's inputs.
    source: int | None  # Of the recurrent state to start from. None at the start of a prompt.
    targets: dict[int, int]  # Of the recurrent state after so many tokens.
    accepted: int | None = None  # With speculation, how many tokens of the step before were kept.


def attend(mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, layer_name: LayerNameType) -> None:
    """mixed_qkv: [tokens, channels]; b and a: [tokens, heads]; core_attn_out: [tokens, heads, V]."""
    context = get_forward_context()
    if not isinstance(context.attn_metadata, dict):  # A profiling run.
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    metadata = context.attn_metadata[layer.prefix]
    assert isinstance(metadata, GDNAttentionMetadata)
    decay, rate = (-layer.A_log.float().exp() * softplus(a.float() + layer.dt_bias)).exp(), b.float().sigmoid()
    for run in (*_plain_runs(metadata), *_speculative_runs(metadata)):
        if len(run.rows) and run.slot != NULL_BLOCK_ID:
            convolved = _convolve(layer, run, mixed_qkv[run.rows])
            read = _recur(layer, run, convolved, decay[run.rows], rate[run.rows])
            core_attn_out[run.rows] = read.to(core_attn_out.dtype)


def _plain_runs(metadata: GDNAttentionMetadata) -> Iterator[Run]:
    starts, slots = metadata.non_spec_query_start_loc, metadata.non_spec_state_indices_tensor
    if starts is None or slots is None:
        return
    rows, checkpoint = _rows(metadata, metadata.non_spec_token_indx), metadata.checkpoint
    for request, ((start, end), slot) in enumerate(zip(pairwise(starts.tolist()), slots.tolist(), strict=False)):
        continues = metadata.has_initial_state is None or metadata.has_initial_state[request]
        targets = {end - start: slot}
        if checkpoint is not None and checkpoint.state_indices[request] != NULL_BLOCK_ID:  # For the prefix cache.
            targets = {int(checkpoint.checkpoint_offsets[request]): int(checkpoint.state_indices[request])} | targets
        yield Run(rows[start:end], slot, slot if continues else None, targets)


def _speculative_runs(metadata: GDNAttentionMetadata) -> Iterator[Run]:
    """Any draft may be the last one accepted, so the state after each token gets a slot of its own."""
    starts, table = metadata.spec_query_start_loc, metadata.spec_state_indices_tensor
    if starts is None or table is None or metadata.num_accepted_tokens is None:
        return
    rows = _rows(metadata, metadata.spec_token_indx)
    for request in range(metadata.num_spec_decodes):
        slots, accepted = table[request].tolist(), int(metadata.num_accepted_tokens[request])
        own = rows[starts[request] : starts[request + 1]]
        yield Run(own, slots[0], slots[accepted - 1], dict(enumerate(slots, 1)), accepted)


def _rows(metadata: GDNAttentionMetadata, chosen: Tensor | None) -> Tensor:
    return torch.arange(metadata.num_actual_tokens) if chosen is None else chosen.long()


def _convolve(layer: "QwenGatedDeltaNetAttention", run: Run, tokens: Tensor) -> Tensor:
    """tokens, and the result: [tokens, channels]."""
    cache = layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].transpose(1, 2)
    reach, first = layer.conv_kernel_size - 1, (run.accepted or 1) - 1
    before = cache[run.slot, :, first : first + reach]
    inputs = torch.cat((torch.zeros_like(before) if run.source is None else before, tokens.T.to(cache.dtype)), 1)
    if run.accepted is None:
        for count, slot in run.targets.items():
            cache[slot, :, :reach] = inputs[:, count : count + reach]
    else:  # The first token is sure to be kept. The next step skips one column for each further one.
        cache[run.slot, :, : inputs.shape[1] - 1] = inputs[:, 1:]
    weight = cast(Tensor, layer.conv1d.weight).flatten(1)
    return convolve(inputs, weight, layer.conv1d.bias, layer.activation).T


def _recur(layer: "QwenGatedDeltaNetAttention", run: Run, tokens: Tensor, decay: Tensor, rate: Tensor) -> Tensor:
    """decay and rate: [tokens, heads]. Returns [tokens, heads, V]."""
    cache = layer.kv_cache[1]  # [slots, heads, V, K]
    queries, keys, values = (each[0].float() for each in layer.rearrange_mixed_qkv(tokens))
    queries, keys = (_unit(each).repeat_interleave(cache.shape[1] // each.shape[1], 1) for each in (queries, keys))
    state = torch.zeros(cache.shape[1:]) if run.source is None else cache[run.source].to(torch.float32, copy=True)
    read = torch.empty_like(values)
    for token, (query, key, value) in enumerate(zip(queries, keys, values, strict=True)):
        state *= decay[token, :, None, None]
        error = value[:, :, None] - state @ key[:, :, None]
        state.addcmul_(rate[token, :, None, None] * error, key[:, None, :])
        read[token] = (state @ query[:, :, None])[:, :, 0]
        if token + 1 in run.targets:
            cache[run.targets[token + 1]] = state
    return read * layer.head_k_dim**-0.5


def _unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + NORM_EPSILON).rsqrt()
