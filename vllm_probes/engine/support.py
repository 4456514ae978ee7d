"""The vLLM settings under which a score or an action would be wrong."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..routing.policy import Policy

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# These find KV by vLLM's block hashes, and a steered request's are its own. Others find it by its tokens.
_CONNECTORS_BY_HASH = ("OffloadingConnector", "SimpleCPUOffloadConnector")


def check_supported(config: "VllmConfig", policies: Sequence[Policy]) -> None:
    model, parallel = config.model_config, config.parallel_config
    transfer, speculation = config.kv_transfer_config, config.speculative_config
    steers = any(policy.file.steer for policy in policies)
    refused = {
        "a model that does not generate text": model.runner_type != "generate" or model.is_encoder_decoder,
        "a diffusion model": config.diffusion_config is not None,
        "a model with recurrent (Mamba) layers alone": model.is_attention_free,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "dual-batch overlap": parallel.use_ubatching,
        "--monokernel, which runs no layer on its own": config.kernel_config.monokernel,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--skip-tokenizer-init": model.skip_tokenizer_init,
        "--return-sampling-mask": model.return_sampling_mask,
        "--enable-return-routed-experts": config.aux_output_config.enabled,
        "steering with pipeline parallelism": steers and parallel.pipeline_parallel_size > 1,
        "steering with adaptive verification": steers and speculation and speculation.enable_adaptive_verification,
        "steering with a KV connector that would export steered KV": steers
        and transfer is not None
        and transfer.kv_role == "kv_both"
        and transfer.kv_connector not in _CONNECTORS_BY_HASH,
    }
    if found := [name for name, applies in refused.items() if applies]:
        raise ValueError(f"vllm-probes does not support {', or '.join(found)}")
