"""The score table: each cached token's score for each probe, at the token's KV slot.

Its rows live and die with vLLM's own blocks. That alone keeps scores exact under prefix caching,
chunked prefill and preemption. Nothing here waits for the device.
"""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils import torch_utils
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm_probes_kernels.pool import pool
from vllm_probes_kernels.project import PackedWeights, project
from vllm_probes_kernels.reference import pool_torch, project_torch

from ..core.spec import require_choice


class ScoreTable:
    def __init__(self, weights: Tensor, dtype: torch.dtype, num_blocks: int, block_size: int) -> None:
        """weights: [taps, H, columns], on the device; dtype: the activations'."""
        kernels = os.environ.get("VLLM_PROBES_KERNELS") or ("triton" if weights.is_cuda else "torch")
        require_choice("VLLM_PROBES_KERNELS", kernels, ("triton",) if weights.is_cuda else ("triton", "torch"))
        self.weights: Any = PackedWeights(weights, dtype) if kernels == "triton" else weights
        self._project: Any = project if kernels == "triton" else project_torch
        self._pool = pool if kernels == "triton" else pool_torch
        self.block_size = block_size
        # NaN, so that a row which was never written fails its request instead of passing as a score.
        self.scores = weights.new_full((num_blocks * block_size, weights.shape[2]), torch.nan)

    def write(self, hidden: Sequence[Tensor], slots: Tensor, num_tokens: int) -> None:
        self._project(hidden, self.weights, slots, self.scores, num_tokens)

    def pool(self, block_table: Tensor, regions: list[tuple[int, ...]]) -> Tensor:
        """A launch of its own: a request can hit blocks that another fills in the same step."""
        return self._pool(self.scores, block_table, self.block_size, self._to_device(regions, np.int32))

    @torch.inference_mode()
    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        """Mirrors the KV cache's copy-on-write."""
        sources, targets = self._to_device(copies, np.int64).unbind(1)
        blocks = self.scores.view(-1, self.block_size * self.scores.shape[1])
        blocks.index_copy_(0, targets, blocks.index_select(0, sources))

    def _to_device(self, rows: Sequence[tuple[int, ...]], dtype: type) -> Tensor:
        return torch_utils.async_tensor_h2d(np.array(rows, dtype), device=self.scores.device)


def whole_history_group(kv_cache_groups: list[Any], max_model_len: int) -> int:
    """A KV cache group that keeps a slot for every token of a request."""
    for index, group in enumerate(kv_cache_groups):
        is_full = group.manager_cls is FullAttentionManager
        if is_full or (group.manager_cls is SlidingWindowManager and group.sliding_window_reach >= max_model_len - 1):
            return index
    raise ValueError(
        "vllm-probes needs one attention layer that keeps the whole prompt, and this model has none. "
        "If all its layers use a sliding window, set --max-model-len to at most that window"
    )
