"""A mixin over vLLM's scheduler: routes each request once, when its prompt's scores arrive.

An exception here would kill the engine, so the front end has already validated what it stamps.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from cachetools import LRUCache
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.core.sched.scheduler import Scheduler as SyncScheduler
from vllm.v1.request import Request, RequestStatus

from ..core.readout import flatten
from ..routing.decider import Decider, Decision
from .protocol import CARRIER, PLAN, STAMP, Order, Plan, Stamp
from .settings import check_installation

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler as SchedulerBase
else:
    SchedulerBase = object

UNSTAMPED = RequestError("validation_error", "This request did not pass through vllm-probes, so it cannot be routed.")


@dataclass
class Routing:
    """A request's own state, kept on the request so that it goes when the request does."""

    stamp: Stamp | None
    order: Order
    plan: tuple[Plan, Decider] | None = None
    is_routed: bool = False


class RoutingScheduler(SchedulerBase):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.tokens_per_hash = kwargs["hash_block_size"]
        self.plans: LRUCache[str, tuple[Plan, Decider]] = LRUCache(64)
        self.families: LRUCache[str, tuple[Decision, int]] = LRUCache(1 << 16)
        self.prefilling: set[str] = set()  # Scheduled at least once, and not yet routed.
        self.to_resend: set[str] = set()

    def add_request(self, request: Request) -> None:
        headers = dict(request.trace_headers or {})
        request.routing = routing = Routing(None, Order([]))
        if STAMP in headers:
            routing.stamp = stamp = msgspec.json.decode(headers.pop(STAMP), type=Stamp)
            routing.order = Order(flatten(stamp.regions), capture=stamp.task == "capture")
            routing.is_routed = stamp.task == "pass"
            if stamp.plan:
                routing.plan = self._plan(stamp.plan, headers.pop(PLAN))
            request.trace_headers = headers or None
        if self.connector is not None and request.prefix_cache_hit_limit is None:
            # KV from a connector would come without its scores. Any limit keeps hits local.
            request.prefix_cache_hit_limit = self.max_model_len
        super().add_request(request)

    def _plan(self, name: str, serialized: str) -> tuple[Plan, Decider]:
        if name not in self.plans:
            plan = msgspec.json.decode(serialized, type=Plan)
            self.plans[name] = plan, plan.decider()
        return self.plans[name]

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        if self.to_resend:
            self._send_again(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            self.to_resend.discard(new.req_id)
            routing = self.requests[new.req_id].routing
            new.probe_order = routing.order
            if not routing.is_routed:
                self.prefilling.add(new.req_id)
        super()._update_after_schedule(scheduler_output)

    def _free_request(self, request: Request, *args: Any, **kwargs: Any) -> Any:
        self.prefilling.discard(request.request_id)
        self.to_resend.discard(request.request_id)
        return super()._free_request(request, *args, **kwargs)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        scores = getattr(model_runner_output, "scores", None)
        if self.prefilling:
            outputs = self._update_and_route(scheduler_output, model_runner_output, scores.prompts if scores else {})
        else:
            outputs = super().update_from_output(scheduler_output, model_runner_output)
        if scores and scores.tokens is not None:
            # One message a front end, which runs the monitors: no work here grows with the batch.
            for batch in outputs.values():
                if batch.outputs:
                    _carry(batch.outputs[0], tokens=(model_runner_output.req_ids, scores.tokens.tobytes()))
        return outputs

    def _update_and_route(self, scheduler_output: Any, model_runner_output: Any, pooled: dict[str, np.ndarray]) -> Any:
        stock = super()._update_request_with_output
        verdicts: dict[str, dict[str, Any]] = {}
        rewound: list[tuple[Request, Any]] = []

        def update(request: Request, tokens: list[int], is_stale: bool = False) -> tuple[list[int], bool]:
            routing = request.routing
            if routing.is_routed:
                return stock(request, tokens, is_stale)
            routing.is_routed, routing.order = True, Order([])
            self.prefilling.discard(request.request_id)
            verdict = verdicts[request.request_id] = self._judge(routing, pooled.get(request.request_id))
            decision: Any = verdict.get("decision")
            if "error" in verdict or routing.stamp.task != "route" or decision.action == "respond":
                # The front end supplies a canned text, so its length costs the engine nothing.
                status = RequestStatus.FINISHED_ERROR if "error" in verdict else RequestStatus.FINISHED_STOPPED
                _finish_at_prompt(request, status)
                verdict["withhold"] = True
                return [], True
            if decision.steered:
                self._steer(request, decision)
            if decision.action == "prefix":
                rewound.append((request, request.structured_output_request))
                request.structured_output_request = None  # For this step: the grammar must not see the token.
                return tokens[:1], self._append_prefix(request, decision)  # The front end drops this token.
            if decision.steered:
                rewound.append((request, request.structured_output_request))
            return stock(request, tokens, is_stale)

        # Only for this step, so that steps of pure decoding pay no call per request.
        self._update_request_with_output = update
        try:
            outputs = super().update_from_output(scheduler_output, model_runner_output)
        finally:
            del self._update_request_with_output
        for request, grammar in rewound:
            request.structured_output_request = grammar
            if not request.is_finished():
                self._rewind(request)
        for batch in outputs.values() if verdicts else ():
            for output in batch.outputs:
                if verdict := verdicts.get(output.request_id):
                    if verdict.pop("withhold", False):
                        output.new_prompt_logprobs_tensors = output.prompt_token_id_logprobs = None
                    output.error = verdict.pop("error", None)
                    if "decision" in verdict:
                        verdict["decision"] = vars(verdict["decision"])
                    _carry(output, **verdict)
        return outputs

    def _judge(self, routing: Routing, pooled: np.ndarray | None) -> dict[str, Any]:
        if (stamp := routing.stamp) is None:
            return {"error": UNSTAMPED}
        if routing.plan is None:
            return {"pooled": b"" if pooled is None else pooled.tobytes()}
        decider = routing.plan[1]
        # Rounding could put two choices of one prompt on different sides of a threshold.
        decision, waiting = self.families.pop(stamp.family, (None, stamp.choices))
        if decision is None:
            regions = stamp.regions[: len(decider.readout.poolings)]
            raw_scores = None if pooled is None else decider.readout.raw_scores([regions], pooled)[0]
            decision = decider.decide(raw_scores, stamp.constrained)
        if waiting > 1:
            self.families[stamp.family] = decision, waiting - 1
        if decision.action == "error":
            return {
                "decision": decision,
                "error": RequestError("probe_error", f"Cannot route this request: {decision.error}."),
            }
        return {"decision": decision}

    def _append_prefix(self, request: Request, decision: Decision) -> bool:
        """Returns whether the prefix leaves no room to generate. The client gets all of it either way."""
        stamp = request.routing.stamp
        tokens = stamp.opening + request.routing.plan[0].prefixes[decision.route]
        if len(tokens) >= min(stamp.max_tokens, self.max_model_len - request.num_prompt_tokens):
            _finish_at_prompt(request, RequestStatus.FINISHED_LENGTH_CAPPED)
            return True
        request.append_output_token_ids(tokens)
        return False

    def _steer(self, request: Request, decision: Decision) -> None:
        entries = request.routing.plan[1].policy.steer
        request.routing.order = Order(
            [], strengths=[entry.strength * (entry.name in decision.steered) for entry in entries]
        )
        if request._block_hasher is not None:
            request._block_hasher = _private_after_prompt(request._block_hasher, self.tokens_per_hash)

    def _rewind(self, request: Request) -> None:
        """Goes back to the end of the prompt, keeping its KV, so that the runner can be sent new tokens and orders.

        Under async scheduling a step computed without them is in flight. Its output is dropped.
        """
        request.spec_token_ids = []
        request.num_output_placeholders = request.num_output_placeholder_steps = 0
        request.drop_stale_output, request.num_stale_output_tokens = True, request.num_in_flight_tokens
        # It stays among the running requests, where vLLM can preempt it. Waiting ones keep their
        # blocks, and two of those would deadlock a full cache. A preempted one is sent whole anyway.
        if request.status == RequestStatus.RUNNING:
            request.num_computed_tokens, request.is_prefill_chunk = request.num_prompt_tokens, True
            self.to_resend.add(request.request_id)

    def _send_again(self, scheduler_output: Any) -> None:
        """The runner learns tokens only from new requests, and lets one replace a request that it holds."""
        cached = scheduler_output.scheduled_cached_reqs
        for index, req_id in enumerate(cached.req_ids):
            if req_id in self.to_resend:
                request, cached.new_block_ids[index] = self.requests[req_id], None
                blocks = self.kv_cache_manager.get_block_ids(req_id)
                scheduler_output.scheduled_new_reqs.append(
                    NewRequestData.from_request(request, blocks, request.prefill_token_ids)
                )


def _finish_at_prompt(request: Request, status: RequestStatus) -> None:
    """Under async scheduling a step past the prompt is in flight, and must not count as computed."""
    request.status = status
    request.num_computed_tokens = min(request.num_computed_tokens, request.num_prompt_tokens)


def _carry(output: Any, **items: Any) -> None:
    params = output.kv_transfer_params = output.kv_transfer_params or {}  # A connector may be using it too.
    params.setdefault(CARRIER, {}).update(items)


def _private_after_prompt(
    hasher: Callable[[Request], list[bytes]], tokens_per_hash: int
) -> Callable[[Request], list[bytes]]:
    """Steered KV differs from what its tokens would give, so its blocks get hashes that only this request has."""

    def hash_blocks(request: Request) -> list[bytes]:
        shared = request.num_prompt_tokens // tokens_per_hash - len(request.block_hashes)
        return [
            value if index < shared else hashlib.shake_256(value + request.request_id.encode()).digest(len(value))
            for index, value in enumerate(hasher(request))
        ]

    return hash_blocks


class SyncRoutingScheduler(RoutingScheduler, SyncScheduler):
    pass


class AsyncRoutingScheduler(RoutingScheduler, AsyncScheduler):
    pass


def Scheduler(**kwargs: Any) -> RoutingScheduler:
    """The callable behind `--scheduler-cls`."""
    config = kwargs["vllm_config"]
    check_installation(config)
    return (AsyncRoutingScheduler if config.scheduler_config.async_scheduling else SyncRoutingScheduler)(**kwargs)
