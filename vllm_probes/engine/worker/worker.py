"""The class behind `--worker-cls`: this platform's own worker, with the probe runner mixed in."""

from collections import Counter
from importlib.metadata import version
from typing import TYPE_CHECKING, override

import numpy as np
import safetensors.numpy

from ... import portable

if portable.is_selected() and not TYPE_CHECKING:
    from ...portable.worker import PortableWorker as PlatformWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as PlatformWorker

from vllm.v1.core.single_type_kv_cache_manager import MambaManager
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ...core.files import digest
from ...routing.deployment import Deployment
from ...routing.weights import Weights
from ..seams import check_seams, extend
from ..settings import SETTINGS_KEY, check_installation
from ..support import check_supported
from .drafting import DraftingRunner
from .runner import Load, ProbeRunner
from .steering import SteeringRunner, transform_of

MAX_SPARE_BYTES = 1 << 30  # Of the table's room for scores whose KV a connector holds.
SPARE_TOKENS = 1 << 21  # If the connector does not say how much it holds.


class Worker(PlatformWorker):
    model_runner: ProbeRunner

    @override
    def init_device(self) -> None:
        config = self.vllm_config
        settings = check_installation(config)
        check_seams("worker")
        policies = Deployment.load(settings.policy).policies if settings.policy else []
        check_supported(config, policies)
        width, depth = config.model_config.get_hidden_size(), config.model_config.hf_text_config.num_hidden_layers
        if policies:
            weights = Weights(policies)
            transforms = list(map(transform_of, weights.steering))
            load, self.weights_digest = (
                Load(weights.columns.taps, weights.columns.weights, weights.watched, transforms),
                weights.digest,
            )
        else:
            taps = settings.taps or []  # With any direction, for the canaries.
            load = Load(taps, np.random.default_rng(0).standard_normal((len(taps), width, 1), np.float32), [], [])
        if load.weights.shape[1] != width:
            raise ValueError(f"the probes have width {load.weights.shape[1]}, but the model's is {width}")
        if max(load.taps) > depth:
            raise ValueError(f"the probes read layer {max(load.taps)}, out of range for {depth} layers")
        # vLLM's compile cache ignores plugins but covers additional_config, so all that shapes the graph goes there.
        steering = [
            (
                type(getattr(each, "inner", each)).__name__,
                each.preserve_norm,
                {layer: direction.shape for layer, direction in each.directions.items()},
            )
            for each in load.transforms
        ]
        assert isinstance(config.additional_config, dict)
        config.additional_config[f"{SETTINGS_KEY}_graph"] = digest(repr((load.taps, steering, version("vllm-probes"))))
        self.load = load
        super().init_device()

    @override
    def _make_model_runner(self) -> GPUModelRunner:
        # Each kind extends only the methods that it needs, so a step pays for no feature that is off.
        wanted = {SteeringRunner: self.load.transforms, DraftingRunner: self.vllm_config.speculative_config}
        kinds = (*(kind for kind, is_wanted in wanted.items() if is_wanted), ProbeRunner)
        runner: ProbeRunner = extend(super()._make_model_runner(), type("ProbeRunner", kinds, {}))
        runner.load = self.load
        return runner

    @override
    def determine_available_memory(self) -> int:
        """Splits the KV cache's budget between the cache and the score table."""
        available = super().determine_available_memory()
        # A block holds one token's KV for the layers of one group, which are as many as the rarest kind of layer.
        by_kind: Counter[type] = Counter()
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        counts = Counter(layer.manager_cls for layer in layers)
        for layer in layers:
            if not issubclass(layer.manager_cls, MambaManager):  # A recurrent state has no tokens.
                by_kind[layer.manager_cls] += layer.spec.page_size_bytes // layer.spec.block_size
        per_layer = min((size // counts[kind] for kind, size in by_kind.items()), default=1)
        kv_bytes, table_bytes = per_layer * min(counts.values(), default=1), 4 * self.load.weights.shape[2]
        if (transfer := self.vllm_config.kv_transfer_config) and transfer.kv_role == "kv_both":
            held = int(transfer.kv_connector_extra_config.get("cpu_bytes_to_use", 0)) // kv_bytes or SPARE_TOKENS
            self.load.spare_tokens = min(held, MAX_SPARE_BYTES // table_bytes)
        if self.cache_config.kv_cache_memory_bytes is not None:
            return available
        return (available - self.load.spare_tokens * table_bytes) * kv_bytes // (kv_bytes + table_bytes)

    def probes_weights_digest(self) -> str:
        return self.weights_digest

    def set_probe_weights(self, serialized: bytes) -> None:
        """For offline scoring. The caller must then reset the prefix cache, whose scores are gone."""
        if self.model_runner.is_last_pp_rank:
            self.model_runner.set_probe_weights(safetensors.numpy.load(serialized)["weights"])
