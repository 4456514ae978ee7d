"""The class behind `--worker-cls`: this platform's own worker, with the probe runner mixed in."""

from collections import Counter
from importlib.metadata import version

import numpy as np
import safetensors.numpy

from .. import portable

if portable.is_selected():
    from ..portable.worker import PortableWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker  # type: ignore[no-redef]

from ..core.files import digest
from ..routing.policy import Policy
from .runner import DraftingRunner, ProbeRunner
from .settings import SETTINGS_KEY, check_installation, check_supported
from .steering import SteeringRunner, policy_transforms


class Worker(PlatformWorker):
    def init_device(self) -> None:
        config = self.vllm_config
        settings = check_installation(config)
        policy = Policy.load(settings["policy"]) if "policy" in settings else None
        check_supported(config, policy)
        self.engine_digest = policy.engine_digest if policy else ""
        width = config.model_config.get_hidden_size()
        taps, weights = (
            (policy.columns.taps, policy.columns.weights)
            if policy
            else (settings["taps"], np.zeros((len(settings["taps"]), width, 1), np.float32))
        )
        if weights.shape[1] != width:
            raise ValueError(f"the probes have width {weights.shape[1]}, but the model's is {width}")
        if max(taps) > (depth := config.model_config.hf_text_config.num_hidden_layers):
            raise ValueError(f"the probes read layer {max(taps)}, out of range for {depth} layers")
        transforms = policy_transforms(policy) if policy else []
        steering = [
            (
                entry.transform,
                entry.preserve_norm,
                {layer: direction.shape for layer, direction in transform.directions.items()},
            )
            for entry, transform in zip(policy.file.steer if policy else [], transforms, strict=True)
        ]
        # vLLM's compile cache ignores plugins but covers additional_config, so all that shapes the graph goes there.
        config.additional_config[f"{SETTINGS_KEY}_graph"] = digest(repr((taps, steering, version("vllm-probes"))))

        super().init_device()
        runner = self.model_runner
        # Each kind extends only the methods that it needs, so a step pays for no feature that is off.
        mixin = SteeringRunner if transforms else DraftingRunner if config.speculative_config else ProbeRunner
        runner.__class__ = type(f"Probe{type(runner).__name__}", (mixin, type(runner)), {})
        runner.configure_probes(taps, weights, policy.response_columns if policy else [], transforms)

    def determine_available_memory(self) -> int:
        """Splits the KV cache's budget between the cache and the score table."""
        available = super().determine_available_memory()
        if self.cache_config.kv_cache_memory_bytes is not None:
            return available
        # A block holds one token's KV for the layers of one group, which are as many as the rarest kind of layer.
        by_kind: Counter[type] = Counter()
        for layer in self.model_runner.get_kv_cache_layer_configs().values():
            by_kind[layer.manager_cls] += layer.spec.page_size_bytes // layer.spec.block_size
        kv_bytes, table_bytes = min(by_kind.values()), 4 * self.model_runner.probe_weights.shape[2]
        return available * kv_bytes // (kv_bytes + table_bytes)

    def probes_engine_digest(self) -> str:
        return self.engine_digest

    def set_probe_weights(self, serialized: bytes) -> None:
        """For offline scoring. The caller must then reset the prefix cache, whose scores are gone."""
        if self.model_runner.is_last_pp_rank:
            self.model_runner.set_probe_weights(safetensors.numpy.load(serialized)["weights"])
