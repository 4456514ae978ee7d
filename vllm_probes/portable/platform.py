"""vLLM's CPU platform, without the C++ extension that only its CPU build has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

if TYPE_CHECKING:  # vLLM loads its platform while it is still importing its configuration.
    from vllm.config import VllmConfig

MIN_KV_CACHE_BYTES = 1 << 30


class PortablePlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_attn_backend_cls(cls, *args: object, **kwargs: object) -> str:
        return "vllm_probes.portable.attention.PagedAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        parallel, scheduler, cache = vllm_config.parallel_config, vllm_config.scheduler_config, vllm_config.cache_config
        model = vllm_config.model_config
        is_delta_net = model and hasattr(model.hf_text_config, "linear_num_value_heads")
        if vllm_config.speculative_config and model.is_hybrid and not is_delta_net:
            raise ValueError("on a CPU, a model with LFM2 or Mamba2 layers cannot use speculation")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_probes.portable.worker.PortableWorker"
        # Keep what a GPU would use: the CPU platform overrides these.
        executor, async_scheduling = parallel.distributed_executor_backend, scheduler.async_scheduling
        start_method = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "fork")
        with _triton_assumed() as is_interpreting:
            super().check_and_update_config(vllm_config)
        if is_interpreting:  # Otherwise workers must be spawned, to import Triton afresh.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = start_method
        parallel.distributed_executor_backend, scheduler.async_scheduling = executor, async_scheduling
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if cache.kv_cache_memory_bytes is None and model:
            # vLLM would take nearly all of the machine's memory. This holds one longest sequence.
            assert isinstance(model.dtype, torch.dtype)
            heads = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel)
            sequence = 2 * heads * model.get_head_size() * model.dtype.itemsize * (model.max_model_len + 1024)
            cache.kv_cache_memory_bytes = max(MIN_KV_CACHE_BYTES, sequence)


@contextmanager
def _triton_assumed() -> Iterator[bool]:
    """A program that imported vLLM or Triton before choosing this platform has no interpreter. Only workers need it."""
    import triton
    from vllm import triton_utils

    found, triton_utils.HAS_TRITON = triton_utils.HAS_TRITON, True
    try:
        yield found and not isinstance(triton.language.sum, triton.JITFunction)
    finally:
        triton_utils.HAS_TRITON = found
