"""A mixin over vLLM's scheduler: routes each request once, when its prompt's scores arrive.

An exception here would kill the engine, so the front end has already validated each task.
"""

import sys
from collections import defaultdict
from typing import override

import msgspec
from vllm.outputs import RequestError
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler as StockScheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

from ...request.tasks import Capture, Decide, Order, Pass, Plan, Reply, Route, StepOrders, StepScores
from ...routing.actions import Effect
from ...routing.decider import NONE, Verdict
from ..wire import ORDERS, PLAN, REPLY, TASK, ScoredOutput
from .jobs import Families, Job, Plans, decode_task, judge
from .rewind import finish_at_prompt, keep_private, rewind

UNADMITTED = RequestError("validation_error", "This request did not pass through vllm-probes, so it cannot be routed.")
BROKEN = RequestError("probe_error", "Cannot route this request: a probe score is missing or not finite.")
_encode = msgspec.msgpack.Encoder().encode
_stock_update = StockScheduler._update_request_with_output  # Called directly, since every decoded token passes here.


class RoutingScheduler(StockScheduler):
    def start(self, tokens_per_hash: int) -> None:
        self.tokens_per_hash, self.plans, self.families = tokens_per_hash, Plans(), Families()
        self.jobs: dict[str, Job] = {}  # Until each is routed.
        self.steered: dict[str, Order] = {}
        self.to_resend: set[str] = set()
        # A recurrent state cannot be rewound. So a request that may need that waits for its verdict, for one step.
        self.must_hold = self.has_mamba_layers and bool(self.scheduler_config.async_scheduling)
        self.to_hold: set[str] = set()
        # What this step's routing leaves to do once vLLM has made its outputs.
        self.replies: defaultdict[int, Reply] = defaultdict(lambda: Reply({}, {}, []))  # By front end.
        self.ended: dict[str, RequestError | None] = {}
        self.rewound: list[tuple[Request, StructuredOutputRequest | None]] = []

    @override
    def add_request(self, request: Request) -> None:
        headers = dict(request.trace_headers or ())
        task, plan = decode_task(headers.pop(TASK)) if TASK in headers else None, None
        if isinstance(task, Decide):
            plan = self.plans.find(request.client_index, task.plan, headers.pop(PLAN, None))
        elif isinstance(task, Capture):
            request.prefix_cache_hit_limit = task.start
        request.trace_headers = headers or None
        if not isinstance(task, Pass):
            self.jobs[request.request_id] = Job.of(task, plan)
        super().add_request(request)

    @override
    def _update_after_schedule(self, scheduler_output: SchedulerOutput) -> None:
        if self.to_resend:
            self._send_again(scheduler_output)
        if scheduler_output.scheduled_new_reqs:
            setattr(scheduler_output, ORDERS, StepOrders(self._orders(scheduler_output.scheduled_new_reqs), {}))
        super()._update_after_schedule(scheduler_output)
        for request_id in self.to_hold:
            request = self.requests[request_id]
            request.next_decode_eligible_step = 0 if request.is_prefill_chunk else sys.maxsize

    def _orders(self, new_requests: list[NewRequestData]) -> dict[str, Order]:
        orders = {}
        for new in new_requests:
            request_id = new.req_id
            if (job := self.jobs.get(request_id)) is not None:
                orders[request_id] = job.order
                if self.must_hold and job.plan and (job.plan.leads or any(job.plan.decider.strengths)):
                    self.to_hold.add(request_id)
            else:
                self.to_resend.discard(request_id)
                if request_id in self.steered:
                    orders[request_id] = self.steered[request_id]
        return orders

    def _send_again(self, scheduler_output: SchedulerOutput) -> None:
        """The runner learns tokens only from new requests, and lets one replace a request that it holds."""
        cached = scheduler_output.scheduled_cached_reqs
        for index, request_id in enumerate(cached.req_ids):
            if request_id in self.to_resend:
                request, cached.new_block_ids[index] = self.requests[request_id], None
                blocks = self.kv_cache_manager.get_block_ids(request_id)
                new = NewRequestData.from_request(
                    request, blocks, request.prefill_token_ids, uses_mrope=self.model_uses_mrope
                )
                scheduler_output.scheduled_new_reqs.append(new)

    @override
    def _free_request(
        self, request: Request, delay_free_blocks: bool = False
    ) -> tuple[dict[str, object] | None, dict[str, object] | None]:
        request_id = request.request_id
        self.jobs.pop(request_id, None)
        self.steered.pop(request_id, None)
        self.to_resend.discard(request_id)
        self.to_hold.discard(request_id)
        return super()._free_request(request, delay_free_blocks)

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, model_runner_output: ModelRunnerOutput
    ) -> dict[int, EngineCoreOutputs]:
        scores = model_runner_output.scores if isinstance(model_runner_output, ScoredOutput) else None
        if scores and scores.finished:
            judge(self.jobs, scores)
        outputs = super().update_from_output(scheduler_output, model_runner_output)
        for request, grammar in self.rewound:
            request.structured_output_request = grammar
            if not request.is_finished() and rewind(request):
                self.to_resend.add(request.request_id)
        self.rewound.clear()
        if self.ended:
            self._withhold(outputs)
        if self.replies or scores and scores.tokens is not None:
            self._reply(outputs, model_runner_output.req_ids, scores)
        return outputs

    @override
    def _update_request_with_output(
        self, request: Request, new_token_ids: list[int], is_stale: bool = False
    ) -> tuple[list[int], bool]:
        if request.request_id in self.jobs and (routed := self._route(request, new_token_ids)) is not None:
            return routed
        return _stock_update(self, request, new_token_ids, is_stale)

    def _route(self, request: Request, tokens: list[int]) -> tuple[list[int], bool] | None:
        """At the request's first token. Returns its tokens and whether it ends, or None to let it go on."""
        request_id = request.request_id
        job, reply = self.jobs.pop(request_id), self.replies[request.client_index]
        task, plan = job.task, job.plan
        if request_id in self.to_hold:
            self.to_hold.remove(request_id)
            request.next_decode_eligible_step = 0
        if not isinstance(task, Decide) or plan is None:
            reply.rows[request_id] = job.rows
            return self._end(request, UNADMITTED if task is None or isinstance(task, Decide) else None)
        verdict = job.verdict or plan.decider.without_scores()
        if isinstance(task, Route) and task.family:
            verdict = self.families.share(task, verdict)
        reply.verdicts[request_id] = verdict
        if verdict.fails or not isinstance(task, Route):
            return self._end(request, BROKEN if verdict.fails else None)
        if verdict.route == NONE and not verdict.steers:
            return None
        return self._act(request, task, plan, verdict, tokens)

    def _act(
        self, request: Request, task: Route, plan: Plan, verdict: Verdict, tokens: list[int]
    ) -> tuple[list[int], bool] | None:
        effect = Effect.GENERATE if verdict.route == NONE or task.stays else plan.decider.effects[verdict.route]
        if effect == Effect.END:  # The front end supplies a canned text, so its length costs the engine nothing.
            return self._end(request, None)
        strengths = {plan.slots[entry]: plan.decider.strengths[entry] for entry in verdict.steers}
        if is_steered := any(strengths.values()):
            self.steered[request.request_id] = Order(strengths=strengths)
            keep_private(request, self.tokens_per_hash)
        is_prefixed = effect == Effect.INSERT and task.may_insert
        if is_steered or is_prefixed:
            self.rewound.append((request, request.structured_output_request))
        if not is_prefixed:
            return None
        request.structured_output_request = None  # For this step: the grammar must not see the token.
        lead = task.opening + plan.leads[verdict.route]
        if is_full := len(lead) >= min(task.max_tokens, self.max_model_len - request.num_prompt_tokens):
            finish_at_prompt(request, RequestStatus.FINISHED_LENGTH_CAPPED)  # The client gets all of it anyway.
        else:
            request.append_output_token_ids(lead)
        return tokens[:1], is_full  # The front end drops this token.

    def _end(self, request: Request, error: RequestError | None) -> tuple[list[int], bool]:
        finish_at_prompt(request, RequestStatus.FINISHED_ERROR if error else RequestStatus.FINISHED_STOPPED)
        self.ended[request.request_id] = error
        return [], True

    def _withhold(self, outputs: dict[int, EngineCoreOutputs]) -> None:
        """Nothing that the model would have said leaves with a request that we ended."""
        for output in (output for batch in outputs.values() for output in batch.outputs):
            if output.request_id in self.ended:
                output.new_prompt_logprobs_tensors = output.prompt_token_id_logprobs = None
                output.error = self.ended[output.request_id]
        self.ended.clear()

    def _reply(self, outputs: dict[int, EngineCoreOutputs], request_ids: list[str], scores: StepScores | None) -> None:
        for client, batch in outputs.items():
            if batch.outputs:
                reply, first = self.replies[client], batch.outputs[0]
                if scores and scores.tokens is not None:  # The front end runs the monitors.
                    reply.watched, reply.tokens = request_ids, scores.tokens.tobytes()
                    reply.token_starts = None if scores.token_starts is None else scores.token_starts.tolist()
                first.kv_transfer_params = {**(first.kv_transfer_params or {}), REPLY: _encode(reply)}
        self.replies.clear()
