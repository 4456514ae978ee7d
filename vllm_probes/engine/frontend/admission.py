"""A mixin over vLLM's input processor: makes each prompt a `RoutedRequest`, and gives the scheduler its task."""

from collections.abc import Mapping
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, override

import msgspec
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from ...core.files import digest
from ...core.spans import Spans
from ...request.call import CALL, Call
from ...request.request import Origin, RoutedRequest
from ...request.served import ServedRules
from ...request.tasks import Decide, Errand, Route
from ..settings import local_ranks
from ..wire import PLAN, SEALED_VERDICT, TASK
from .origins import origin_of

if TYPE_CHECKING:
    from .front_end import FrontEnd

_encode = msgspec.json.Encoder().encode
_turns = count()


class Headers(dict[str, str]):
    """A request's trace headers. Within this process they also hold what vLLM's request has no field for."""

    subject: Origin | Errand | RoutedRequest | None = None


class AdmittingProcessor(InputProcessor):
    front_end: "FrontEnd"

    @override
    def process_inputs(self, request_id: str, prompt: object, *args: object, **kwargs: object) -> EngineCoreRequest:
        request = super().process_inputs(request_id, prompt, *args, **kwargs)  # type: ignore[arg-type]
        request.trace_headers = headers = Headers(request.trace_headers or ())
        headers.subject = origin_of(prompt)
        return request

    @override
    def assign_request_id(self, request: EngineCoreRequest) -> None:  # type: ignore[override]
        """The last that vLLM does to a request before it splits it into choices. Raises what it reports as a 400."""
        InputProcessor.assign_request_id(request)
        headers = request.trace_headers
        if not isinstance(headers, Headers):
            request.trace_headers = headers = Headers(headers or ())
        if not isinstance(headers.subject, Errand):
            headers.subject = self._admit(request, headers)
        headers[TASK] = _encode(headers.subject.task).decode()

    def _admit(self, request: EngineCoreRequest, headers: Headers) -> RoutedRequest:
        front_end, params, lora = self.front_end, request.sampling_params, request.lora_request
        call = CALL.get() or front_end.default_call()
        origin = (
            headers.subject if isinstance(headers.subject, Origin) else Origin(call.reserve(1), messages=call.messages)
        )
        routed = RoutedRequest(
            request.external_req_id or "",
            call,
            origin,
            request.prompt_token_ids or [],
            front_end.observe,
            lora.lora_name if lora else None,
            params.n if params else 1,
        )
        call.requests.append(routed)
        # A cache hit shows in a request's usage and timing, and would confirm a guess at another tenant's prompt.
        # With tenants, the root's clients' own salts are wrapped too, or one of them could name a tenant's.
        if call.cache_owner or call.cache_owner is not None and request.cache_salt:
            request.cache_salt = digest(call.cache_owner, request.cache_salt or "", length=64)
        if call.is_exempt:
            return routed
        try:
            if obstacle := call.obstacle or origin.obstacle or _obstacle(request, call):
                raise ValueError(obstacle)
            if front_end.fault and call.is_traffic:
                raise ValueError(front_end.fault)
            assert params is not None
            routed.rules = rules = front_end.rules_for(call.policy, lora)
            self._assign_task(routed, rules, request, params)
        except (ValueError, OSError) as error:
            if call.must_be_routed:
                raise VLLMValidationError(routed.reject(str(error))) from None
            routed.leave_unscored(str(error))
            return routed

        ranks = local_ranks(self.vllm_config)
        is_unknown = len(rules.informed) < ranks or bool(call.staying)  # By now its policy may be long replaced.
        # Only choices in one scheduler can share a verdict.
        if ranks > 1 and request.data_parallel_rank is None and (is_unknown or params.n > 1):
            candidates = [rank for rank in range(ranks) if rank not in rules.informed] or range(ranks)
            request.data_parallel_rank = candidates[next(_turns) % len(candidates)]
        if is_unknown:
            headers[PLAN], routed.rank = rules.plan, request.data_parallel_rank or 0
        return routed

    def _assign_task(
        self, routed: RoutedRequest, rules: ServedRules, request: EngineCoreRequest, params: SamplingParams
    ) -> None:
        call, renderer = routed.call, self.front_end.renderer
        spans = self._spans(routed, rules, request)
        routed.is_uncalibrated_length = rules.is_uncalibrated(spans)
        routed.demands_format = (
            params.structured_outputs is not None if call.demands_format is None else call.demands_format
        )
        views, verdict = rules.decider.views(spans), call.staying.get(routed.origin.number)
        stays, is_prefill_leg = verdict is not None, False
        if (transfer := self.vllm_config.kv_transfer_config) is not None:
            fields: Mapping[str, object] = (params.extra_args or {}).get("kv_transfer_params") or {}
            is_prefill_leg = params.max_tokens == 1 and (
                bool(fields.get("do_remote_decode")) or transfer.kv_role == "kv_producer"
            )
            if (seals := self.front_end.seals) and (is_prefill_leg or SEALED_VERDICT in fields):
                media = [feature.identifier for feature in request.mm_features or ()]
                subject = _encode((rules.digest, routed.lora, routed.token_ids, media, views))
                routed.seal = partial(seals.seal, subject) if is_prefill_leg else None
                verdict = verdict or seals.open(subject, fields.get(SEALED_VERDICT))
        if call.only_decides or is_prefill_leg:  # The decode node acts, so the prefill node says nothing.
            routed.task = Decide(rules.key, views)
            return
        routed.task = task = Route(
            rules.key, [] if verdict else views, params.max_tokens or 0, verdict=verdict, stays=stays
        )
        if rules.has_prefix:
            task.may_insert = not (routed.demands_format or routed.origin.is_continued)
            task.opening = renderer.answer_opening(request)
        if params.n > 1:
            task.family, task.choices = request.request_id, params.n
        if rules.file.monitors:  # A token is scored when it is fed back in, so the last one takes one more step.
            params.max_tokens = task.max_tokens + 1

    def _spans(self, routed: RoutedRequest, rules: ServedRules, request: EngineCoreRequest) -> Spans:
        renderer = self.front_end.renderer
        token_ids = request.prompt_token_ids or []
        if renderer.is_fragmented(routed.origin.messages or (), token_ids):
            raise ValueError("a message is cut into many short content parts, which probes misread; join them")
        if (spans := routed.origin.spans) is None:
            spans = renderer.parse(token_ids).spans
            if spans.is_bare and routed.call.is_traffic and (obstacle := self.front_end.bare_text_obstacle(rules)):
                raise ValueError(f"{obstacle}, so a prompt must follow the chat template")
        if request.mm_features:
            routed.has_media, places = True, [feature.mm_position for feature in request.mm_features]
            spans = renderer.without_media(
                spans, routed.token_ids, [(each.offset, each.offset + each.length) for each in places]
            )
        routed.spans = spans
        return spans


def _obstacle(request: EngineCoreRequest, call: Call) -> str | None:
    if request.sampling_params is None:
        return "pooling requests are not routed"
    if request.prompt_embeds is not None:
        return "prompt_embeds is not supported: the probes were fitted on text"
    if request.resumable:
        return "streamed input is not routed"
    if request.mm_features and call.policy.file.media == "refuse":
        return "the policy refuses images, audio and video, which its probes do not read"
    return None
