"""Checks a policy against the served model, and turns each prompt into a stamp for the scheduler."""

import logging
import secrets
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import msgspec
import numpy as np
from transformers import AutoTokenizer
from vllm.exceptions import VLLMValidationError
from vllm.reasoning import ReasoningParserManager

from ..core.fingerprint import Fingerprint, adapter_fingerprint, checkpoint_fingerprint
from ..core.markers import find_spans
from ..core.readout import token_regions
from ..core.renderer import ChatTemplate
from ..core.spans import as_text
from ..core.verification import check_lora, check_probes
from ..routing.decider import Decision
from ..routing.policy import BASE, Policy
from .exchange import Exchange, Ticket
from .protocol import Plan, Stamp
from .settings import check_supported

logger = logging.getLogger("vllm.probes")


class ServedPolicy:
    """One version of the policy, with all that a request needs worked out in advance."""

    def __init__(self, policy: Policy, template: ChatTemplate) -> None:
        self.policy, file = policy, policy.file
        texts = {entry.action.text for entry in file.routes} | {entry.stop for entry in file.monitors if entry.stop}
        self.tokens = {text: template.tokenize(text) for text in texts}
        self.route_actions = {entry.name: entry.action for entry in file.routes}
        prefixes = {entry.name: self.tokens[entry.prefix] for entry in file.routes if entry.prefix}
        self.plans = {
            name: msgspec.json.encode(Plan.of(decider, prefixes)).decode() for name, decider in policy.deciders.items()
        }
        holdbacks = [entry.holdback for entry in file.monitors if entry.stop and file.enforces(entry)]
        self.can_stop, self.holdback = bool(holdbacks), max(holdbacks, default=0)
        self.markers = (
            template.markers if any(probe.span not in ("prompt", "response") for probe in policy.all_probes) else None
        )
        turns = [turn for turn in (self.markers.user, self.markers.tool) if turn] if self.markers else []
        self.reserved = sorted({template.decode(ids).strip() for turn in turns for ids in (turn.opening, turn.closing)})
        self.reads_whole_prompt = any(probe.span == "prompt" for probe in policy.all_probes)

        self.longest_spans: dict[str, dict[str, int]] = {}  # By probe set and span: the least that any probe has seen.
        self.watched_columns: dict[str, list[int]] = {}  # By probe set: its share of the response columns.
        first = 0
        for name, probes in policy.probe_sets.items():
            longest = self.longest_spans[name] = {}
            for probe in probes.values():
                if (length := probe.provenance.longest_span) and probe.span != "response":
                    longest[probe.span] = min(length, longest.get(probe.span, length))
            self.watched_columns[name] = list(range(first, first := first + len(policy.deciders[name].watched)))


def load_template(model: Any, override: str | None, options: dict[str, Any] | None = None) -> ChatTemplate:
    """`model` is vLLM's ModelConfig. Its own tokenizer may be another kind than the one that fitting saw."""
    tokenizer = AutoTokenizer.from_pretrained(
        model.tokenizer, revision=model.tokenizer_revision, trust_remote_code=model.trust_remote_code
    )
    return ChatTemplate(tokenizer, override)


class FrontEnd:
    def __init__(self, config: Any, template: ChatTemplate) -> None:
        self.config, self.template = config, template
        self.served: ServedPolicy | None = None
        self.observers: list[Callable[[Ticket], None]] = []  # Told of each prompt once, when it ends.
        self.requires_exchange = False
        self._adapter_fingerprint = cache(lambda path, lora_id: adapter_fingerprint(path))

    @cached_property
    def fingerprint(self) -> Fingerprint:
        model = self.config.model_config
        return checkpoint_fingerprint(
            model.model, model.hf_config, self.template, model.revision, self.config.load_config.download_dir
        )

    def prepare(self, policy: Policy) -> ServedPolicy:
        check_supported(self.config, policy)
        for probes in policy.probe_sets.values():
            check_probes(
                probes, self.config.model_config.hf_config, lambda: self.fingerprint, policy.file.allow_model_mismatch
            )
        if not policy.file.allow_model_mismatch:
            check_lora(policy.probes, None)
        return ServedPolicy(policy, self.template)

    def start(self, policy: Policy, workers_digests: list[str]) -> None:
        if set(workers_digests) != {policy.engine_digest}:
            raise ValueError("the workers loaded other probes than the front end: do all machines see the same files?")
        self.served = self.prepare(policy)
        if self.config.kv_transfer_config is not None:
            logger.warning(
                "vllm-probes: KV from the connector carries no probe scores, so it is saved but never loaded. "
                "Prompts that miss the local prefix cache are prefilled again."
            )

    def admit(self, request: Any, exchange: Exchange | None, choices: int) -> Ticket:
        """`request` is vLLM's EngineCoreRequest. Raises what vLLM reports as a 400."""
        exchange = exchange or Exchange(
            self.served, obstacle="this entry point is not routed" if self.requires_exchange else None
        )
        params, lora = request.sampling_params, request.lora_request
        stamp = Stamp(exchange.regions or [], exchange.task, max_tokens=params.max_tokens if params else 0)
        token_ids = np.asarray([] if request.prompt_token_ids is None else request.prompt_token_ids)
        ticket = Ticket(request.external_req_id, exchange, stamp, token_ids, lora and lora.lora_name)
        exchange.tickets.append(ticket)
        if exchange.task not in ("route", "decide"):
            return ticket
        assert exchange.served is not None
        try:
            self._plan(ticket, exchange.served, request, choices)
        except (ValueError, OSError) as error:
            reason = str(error)
            if not (exchange.served.policy.file.is_shadow and exchange.task == "route" and params is not None):
                raise VLLMValidationError(self.refuse(exchange, reason, ticket)) from None
            ticket.decision = Decision(policy=exchange.served.policy.digest, error=reason)
            stamp.task, stamp.choices = "pass", choices
        return ticket

    def refuse(self, exchange: Exchange, reason: str, ticket: Ticket | None = None) -> str:
        """Records that a request was turned away. Returns the message for the client."""
        assert exchange.served is not None
        ticket = ticket or Ticket(f"refused-{secrets.token_hex(8)}", exchange, Stamp([]), np.empty(0, np.int32))
        ticket.decision = Decision(action="error", policy=exchange.served.policy.digest, error=reason)
        self.close(ticket, "refused")
        exchange.refusal = f"vllm-probes cannot route this request: {reason}"
        return exchange.refusal

    def close(self, ticket: Ticket, finish_reason: str) -> None:
        ticket.finish_reasons.append(finish_reason)
        if len(ticket.finish_reasons) == ticket.stamp.choices and ticket.exchange.is_traffic:
            for observe in self.observers:
                observe(ticket)

    def _plan(self, ticket: Ticket, served: ServedPolicy, request: Any, choices: int) -> None:
        policy, stamp, exchange = served.policy, ticket.stamp, ticket.exchange
        obstacles = {
            exchange.obstacle: exchange.obstacle is not None,
            "pooling requests are not routed": request.sampling_params is None,
            "the probes were fitted on text, not on images, audio or embeddings": request.mm_features
            or request.prompt_embeds is not None,
            "streamed input is not routed": request.resumable,
        }
        for reason, applies in obstacles.items():
            if applies:
                raise ValueError(reason)
        name = ticket.probe_set = policy.probe_set(ticket.adapter)
        if name != BASE and not policy.file.allow_model_mismatch:
            lora = request.lora_request
            check_lora(policy.probe_sets[name], self._adapter_fingerprint(lora.lora_path, lora.lora_int_id))

        spans = find_spans(ticket.prompt_token_ids, served.markers)
        ticket.is_uncalibrated_length = any(
            sum(end - start for start, end in spans.ranges(span)) > longest
            for span, longest in served.longest_spans[name].items()
        )
        stamp.regions, stamp.plan = policy.deciders[name].readout.regions(spans), f"{policy.digest}/{name}"
        if not any(stamp.regions):  # The runner reports a prompt by its regions, and the readout ignores this one.
            stamp.regions.append(token_regions(0, 1))
        has_grammar = request.sampling_params.structured_outputs is not None
        stamp.constrained = has_grammar if exchange.constrained is None else exchange.constrained
        stamp.opening = self._end_of_reasoning(request)
        if choices > 1:
            stamp.family, stamp.choices = request.request_id, choices

    def _end_of_reasoning(self, request: Any) -> list[int]:
        """If the model is about to think, a prefix must close that first, or what follows is no answer."""
        reasoning, ended = self.config.reasoning_config, request.reasoning_ended
        if reasoning is None or not reasoning.enabled:
            return []
        if ended is None and request.reasoning_parser_kwargs is not None:
            parser = ReasoningParserManager.get_reasoning_parser(reasoning.reasoning_parser)
            ended = parser(self.template.tokenizer, **request.reasoning_parser_kwargs).is_reasoning_end(
                list(request.prompt_token_ids)
            )
        if ended is not False:
            return []
        start, end = reasoning.reasoning_start_token_ids, reasoning.natural_reasoning_end_token_ids
        is_started = as_text(start) in as_text(request.prompt_token_ids[-len(start) - 2 :])
        return [*([] if is_started else start), *end, *self.template.tokenize("\n\n")]
