"""The score table: each cached token's score for each probe, at the token's KV slot.

Its rows live and die with vLLM's own blocks. That alone keeps scores exact under prefix caching,
chunked prefill and preemption. Nothing here waits for the device.
"""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils import platform_utils, torch_utils
from vllm_probes_kernels.pool import pool
from vllm_probes_kernels.project import PackedWeights, compile_tilings, project
from vllm_probes_kernels.reference import REGION_FIELDS, pool_torch, project_torch

from ...core.spec import require_choice
from .mailboxes import Mailboxes


class ScoreTable:
    def __init__(
        self,
        weights: np.ndarray,
        dtype: torch.dtype,
        num_blocks: int,
        block_size: int,
        device: torch.device,
        config: VllmConfig,
    ) -> None:
        """weights: [taps, H, columns]; dtype: the activations'."""
        on_gpu = device.type == "cuda"
        kernels = os.environ.get("VLLM_PROBES_KERNELS") or ("triton" if on_gpu else "torch")
        require_choice("VLLM_PROBES_KERNELS", kernels, ("triton",) if on_gpu else ("triton", "torch"))
        self.block_size, self._pool = block_size, pool if kernels == "triton" else pool_torch
        self.weights = torch.tensor(weights, device=device)
        self.packed = PackedWeights(self.weights, dtype) if kernels == "triton" else None
        # NaN, so that a row which was never written fails its request instead of passing as a score.
        self.scores = torch.full((num_blocks * block_size, weights.shape[2]), torch.nan, device=device)
        self.mailboxes = (
            Mailboxes(config.max_concurrent_batches, config.scheduler_config.max_num_seqs, weights.shape[2])
            if platform_utils.is_uva_available()  # Not under confidential computing.
            else None
        )
        if self.packed and on_gpu:
            compile_tilings(self.packed, self.scores)

    def write(self, hidden: Sequence[Tensor], slots: Tensor, num_tokens: int) -> None:
        if self.packed:
            project(hidden, self.packed, slots, self.scores, num_tokens)
        else:
            project_torch(hidden, self.weights, slots, self.scores, num_tokens)

    def pool(self, block_table: Tensor, regions: list[int]) -> np.ndarray | Tensor:
        """`regions` is flat. A launch of its own: a request can hit blocks that another fills in the same step.

        An array is filled once the device has done this step's work. A tensor is still on the device.
        """
        count = len(regions) // REGION_FIELDS
        if self.mailboxes is None:
            uploaded = self._to_device(np.array(regions, np.int32).reshape(count, -1))
            return self._pool(self.scores, block_table, self.block_size, uploaded)
        box = self.mailboxes.take(count)
        box.flat_regions[: len(regions)] = regions
        self._pool(self.scores, block_table, self.block_size, box.device_regions, count, box.device_pooled)
        return box.pooled[:count]

    @torch.inference_mode()
    def copy_blocks(self, copies: Iterable[tuple[int, int]]) -> None:
        """From source to target. All are read before any is written."""
        sources, targets = self._to_device(np.array(list(copies), np.int64)).unbind(1)
        blocks = self.scores.view(-1, self.block_size * self.scores.shape[1])
        blocks.index_copy_(0, targets, blocks.index_select(0, sources))

    def _to_device(self, array: np.ndarray) -> Tensor:
        return torch_utils.async_tensor_h2d(array, device=self.scores.device)
