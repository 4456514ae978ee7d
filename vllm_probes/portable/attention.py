"""Paged attention in plain PyTorch. The cache is [blocks, KV heads, block size, key and value]."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionLayer, AttentionMetadataBuilder, CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.kv_cache_interface import KVCacheSpec


class PagedAttentionBuilder(AttentionMetadataBuilder[CommonAttentionMetadata]):
    def __init__(
        self, kv_cache_spec: KVCacheSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    @override
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> CommonAttentionMetadata:
        return common_attn_metadata


class PagedAttention(CPUAttentionBackendImpl):
    @override
    def do_kv_cache_update(
        self, layer: nn.Module, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        block_size = kv_cache.shape[2]
        rows = (slot_mapping >= 0).nonzero().squeeze(1)
        slots = slot_mapping[rows]
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key[rows], value[rows]), -1)

    @override
    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: object,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:
            return output.zero_()
        assert isinstance(attn_metadata, CommonAttentionMetadata)
        if self.logits_soft_cap or self.alibi_slopes is not None:
            raise NotImplementedError("on a CPU, attention supports no soft cap or ALiBi")
        block_size, window = kv_cache.shape[2], self.sliding_window
        starts, images = attn_metadata.query_start_loc.tolist(), attn_metadata.mm_req_doc_ranges or {}
        for row, length in enumerate(attn_metadata.seq_lens.tolist()):
            start, end = starts[row], starts[row + 1]
            if start == end:
                continue
            # Blocks that slid out of the window were freed and may hold anything, NaN included.
            first = max(length - (end - start) - window + 1, 0) if window > 0 else 0
            blocks = attn_metadata.block_table_tensor[row, : -(-length // block_size)].long()
            keys, values = (
                kv_cache.index_select(0, blocks).transpose(0, 1).flatten(1, 2)[None, :, first:length].chunk(2, -1)
            )
            visible = self._visible(torch.arange(first, length), end - start, images.get(row, []))
            attended = self._attend(query[None, start:end].transpose(1, 2), keys, values, visible)
            output[start:end] = attended[0].transpose(0, 1)
        return output

    def _visible(self, positions: Tensor, count: int, images: list[tuple[int, int]]) -> Tensor | None:
        """[queries, keys], where the last `count` of the keys' positions are the queries'. None for all."""
        if count == 1:
            return None
        distance = positions[-count:, None] - positions
        visible = distance >= 0
        for first, last in images:  # In models such as Gemma 3, an image's tokens all see each other.
            inside = (first <= positions) & (positions <= last)
            visible |= inside[-count:, None] & inside
        return visible & (distance < self.sliding_window) if self.sliding_window > 0 else visible

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        """Each is [1, heads, tokens, head size]."""
        if self.sinks is not None:  # A sink is one more key, with a logit for each head and a value of zero.
            logits = queries.new_zeros(*queries.shape[:3], keys.shape[2] + 1)
            logits[..., -1] = self.sinks[:, None]
            if mask is not None:
                logits[..., :-1].masked_fill_(~mask, -torch.inf)
            keys, values, mask = pad(keys, (0, 0, 0, 1)), pad(values, (0, 0, 0, 1)), logits
        return scaled_dot_product_attention(queries, keys, values, mask, scale=self.scale, enable_gqa=True)


class PagedAttentionBackend(CPUAttentionBackend):
    @staticmethod
    @override
    def get_supported_kernel_block_sizes(kv_cache_spec: KVCacheSpec | None = None) -> list[int | MultipleOf]:
        return [MultipleOf(16)]

    @staticmethod
    @override
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    @override
    def get_builder_cls() -> type:
        return PagedAttentionBuilder
