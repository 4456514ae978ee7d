"""Holds the policies in use, checks them against the served model, and fits our mixins to vLLM's front end."""

import logging
from collections.abc import Callable, Sequence
from functools import cached_property

from vllm.lora.request import LoRARequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from ...core.fingerprint import Fingerprint, adapter_fingerprint, checkpoint_fingerprint
from ...core.verification import check_lora, check_probes
from ...request.call import Call
from ...request.request import RoutedRequest
from ...request.served import ServedDeployment, ServedPolicy, ServedRules
from ...routing.deployment import Deployment
from ...routing.policy import BASE, Policy
from ...routing.weights import Weights
from ..seams import check_seams, extend
from ..support import check_supported
from .admission import AdmittingProcessor
from .harmony import renderer_for
from .origins import MarkingRenderer
from .outputs import RoutingOutputProcessor
from .seals import SECRET, Seals

logger = logging.getLogger("vllm.probes")


class FrontEnd:
    """Until `serve` is called, it runs only errands."""

    served: ServedDeployment
    weights: Weights

    def __init__(self, engine: AsyncLLM | LLMEngine) -> None:
        check_seams("frontend")
        self.config, self.renderer = engine.vllm_config, renderer_for(engine.renderer, engine.vllm_config)
        self.observers: list[Callable[[RoutedRequest], None]] = []  # Told of each prompt once, when it ends.
        self.requires_call = False  # A server opens one for each path that it routes.
        self.default_tenant: str | None = None
        self.fault: str | None = None  # Why the canaries last failed.
        self.reads_bare_text = True  # Unless its canary failed.
        self.seals: Seals | None = None
        self.watched_columns = 0
        extend(engine.renderer, MarkingRenderer).front_end = self  # type: ignore[type-abstract]
        extend(engine.input_processor, AdmittingProcessor).front_end = self
        self.outputs = extend(engine.output_processor, RoutingOutputProcessor)
        self.outputs.start(self)

    def serve(self, deployment: Deployment, workers_digests: Sequence[str]) -> None:
        self.weights = Weights(deployment.policies)
        if set(workers_digests) != {self.weights.digest}:
            raise ValueError("the workers loaded other probes than the front end: do all machines see the same files?")
        self.watched_columns = len(self.weights.watched)
        self.served = ServedDeployment(deployment, {policy: self.prepare(policy) for policy in deployment.policies})
        self.renderer.markers  # noqa: B018  Learns them before the first request.
        if self.config.kv_transfer_config is not None:
            self.seals = Seals.of(deployment, self.weights)
            if self.seals is None and self.config.kv_transfer_config.kv_role != "kv_both":
                raise ValueError(f"disaggregated prefill with probes from the Hub needs the same {SECRET} on all nodes")
            if self.seals is None:
                logger.warning(
                    "vllm-probes: without %s, a decode node would prefill and score each prompt again", SECRET
                )

    def prepare(self, policy: Policy) -> ServedPolicy:
        check_supported(self.config, [policy])
        for probes in policy.probe_sets.values():
            check_probes(
                probes, self.config.model_config.hf_config, lambda: self.fingerprint, policy.file.allow_model_mismatch
            )
        if not policy.file.allow_model_mismatch:
            check_lora(policy.probes, None)
        return ServedPolicy(policy, self.weights, self.renderer)

    @cached_property
    def fingerprint(self) -> Fingerprint:
        model = self.config.model_config
        return checkpoint_fingerprint(
            model.model_weights or model.model,
            model.hf_config,
            self.renderer,
            model.revision,
            self.config.load_config.download_dir,
        )

    def default_call(self) -> Call:
        served, tenant = self.served, self.default_tenant
        return Call(
            served.root if tenant is None else served.tenants[tenant],
            tenant,
            obstacle="this entry point is not routed" if self.requires_call else None,
            cache_owner=None if served.names is None else tenant or "",
        )

    def rules_for(self, served: ServedPolicy, lora: LoRARequest | None) -> ServedRules:
        """Raises ValueError if the policy has no probes for this adapter."""
        if lora is None:
            return served.rules[BASE]
        rules = served.rules[served.policy.probe_set(lora.lora_name)]
        is_checked = rules.probe_set != BASE and not served.file.allow_model_mismatch
        if is_checked and (fingerprint := adapter_fingerprint(lora.lora_path)) != rules.adapter_fingerprint:
            check_lora(rules.probes, fingerprint)
            rules.adapter_fingerprint = fingerprint
        return rules

    def bare_text_obstacle(self, rules: ServedRules) -> str | None:
        if rules.need_template and self.renderer.markers:  # Without markers, a rendered prompt looks bare too.
            return f"the probe '{rules.need_template[0]}' reads whole prompts, template included"
        return None if self.reads_bare_text else "the canary for bare text failed on this model"

    def observe(self, request: RoutedRequest) -> None:
        for observe in self.observers if request.call.is_traffic else ():
            observe(request)
