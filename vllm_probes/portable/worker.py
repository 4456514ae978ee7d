"""vLLM's CPU worker, with PyTorch in place of the C++ operators that it would call."""

from typing import override

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.cpu_worker import CPUWorker

# Importing the worker first replaces torch's streams and events, which these modules then pick up.
# isort: split
from vllm import _cpu_ops
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker import mamba_utils
from vllm.v1.worker.cpu.model_runner import CPUModelRunner
from vllm.v1.worker.gpu.sample import gumbel

from . import convolution, delta_rule, experts, state_space
from .sampling import WholeRowLaunch

_operators = torch.library.Library("_C", "FRAGMENT")
_operators.define("init_cpu_memory_env(int[] nodes) -> ()")
_operators.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
cpu_moe.cpu_prepack_moe_weight = experts.leave_unpacked
cpu_moe.cpu_fused_moe = experts.mix_experts
_cpu_ops.causal_conv1d_weight_pack = convolution.leave_unpacked
causal_conv1d.causal_conv1d_update_cpu_vec = convolution.convolve_next_tokens
gdn_attention.cpu_gdn_attention_core = delta_rule.attend
_cpu_ops.mamba_chunk_scan_fwd_cpu = state_space.scan_prompts
_cpu_ops.selective_state_update_cpu = state_space.scan_next_tokens
layer_utils.check_cpu_sgl_kernel = lambda *args: False
topk_topp_sampler.topk_topp_triton.is_supported = lambda vocab_size: False
topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
gumbel._gumbel_sample_kernel = WholeRowLaunch(gumbel._gumbel_sample_kernel)
mamba_utils._TEMPORAL_TILES = 1  # Programs that share the copying of one recurrent state.


class PortableWorker(CPUWorker):
    def __init__(
        self,
        vllm_config: VllmConfig,
        local_rank: int,
        rank: int,
        distributed_init_method: str,
        is_driver_worker: bool = False,
    ) -> None:
        vllm_config.parallel_config.assigned_physical_gpu_ids = None  # Or each replica would need a NUMA node.
        super().__init__(vllm_config, local_rank, rank, distributed_init_method, is_driver_worker)

    @override
    def init_device(self) -> None:
        super().init_device()
        self.model_runner = self._make_model_runner()  # As on a GPU. vLLM's CPU worker does not call it.

    @override
    def _make_model_runner(self) -> CPUModelRunner:
        return self.model_runner
