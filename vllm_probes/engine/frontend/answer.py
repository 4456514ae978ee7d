"""One choice's answer as the client gets it: the operator's texts verbatim, and no token that is not cleared."""

from collections import deque
from collections.abc import Sequence
from dataclasses import fields
from typing import override

import numpy as np
import torch
from vllm.outputs import CompletionOutput, PoolingRequestOutput, RequestError, RequestOutput
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer, IncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor
from vllm.v1.engine.output_processor import RequestState
from vllm.v1.outputs import LogprobsLists

from ...request.monitor import AnswerMonitor
from ...request.release import Ending, Release
from ...request.request import RoutedRequest
from ...request.tasks import Route
from ...request.text import NOTHING, FramedText, Insert
from ...routing.actions import Effect
from .rendering import EngineRenderer


class DelayedLogprobs(LogprobsProcessor):
    """Takes each token's row from `held`, since the token is released in a later step than its own."""

    def __init__(self, stock: LogprobsProcessor) -> None:
        super().__init__(**{field.name: getattr(stock, field.name) for field in fields(stock) if field.init})
        self.held: deque[LogprobsLists] = deque()

    def hold(self, rows: LogprobsLists, count: int) -> None:
        token_ids, logprobs, ranks = rows[:3]
        self.held += (LogprobsLists(token_ids[[row]], logprobs[[row]], ranks[[row]]) for row in range(count))

    @override
    def update_from_output(
        self, output: EngineCoreOutput, packed_logprobs: LogprobsLists | None = None, output_idx: int = 0
    ) -> None:
        for _ in output.new_token_ids:
            self._update_sample_logprobs(self.held.popleft())
        super().update_from_output(output)


class Answer(RequestState):
    """The operator's texts never enter the detokenizer's buffer, so stop strings cannot cut them.

    vLLM's own state becomes one of these only if the decision changes the answer, or monitors watch it.
    """

    routed: RoutedRequest
    renderer: EngineRenderer
    detokenizer: IncrementalDetokenizer
    logprobs_processor: LogprobsProcessor
    release: Release | None = None
    lead = trail = NOTHING
    is_begun = is_stopped = False
    unsent: tuple[int, ...] = ()  # The lead's tokens, until a streamed output has carried them.

    @classmethod
    def adopt(cls, state: RequestState, routed: RoutedRequest, renderer: EngineRenderer) -> "Answer":
        state.__class__ = cls
        assert isinstance(state, cls)
        state.routed, state.renderer = routed, renderer
        return state

    def take(
        self, output: EngineCoreOutput, scores: Sequence[Sequence[float]], logprobs: LogprobsLists | None, index: int
    ) -> None:
        """Edits the engine's output. `scores[i]` are those of the token before its i-th."""
        if not self.is_begun:
            self._begin(output)
        if self.release is None or not output.new_token_ids:
            return
        new, policy = output.new_token_ids, self.routed.call.policy
        taken, ending = self.release.advance(new, scores[: len(new)])
        if isinstance(self.logprobs_processor, DelayedLogprobs) and logprobs is not None:
            self.logprobs_processor.hold(logprobs.slice_request(index), taken)
        if ending is Ending.FAILED:
            output.finish_reason = FinishReason.ERROR
            output.error = RequestError("probe_error", "Cannot monitor this answer: a probe score is not finite.")
        elif ending is Ending.STOPPED:
            output.finish_reason, output.stop_reason, self.is_stopped = FinishReason.STOP, None, True
        elif ending is Ending.LENGTH:
            output.finish_reason, output.stop_reason = FinishReason.LENGTH, None
        elif output.finish_reason is FinishReason.LENGTH and policy.can_stop:
            self.release.held.pop()  # The context is full, so this token will never be scored.
        is_withheld = ending in (Ending.FAILED, Ending.STOPPED)
        output.new_token_ids = [] if is_withheld else self.release.take(everything=output.finish_reason is not None)

    def _begin(self, output: EngineCoreOutput) -> None:
        routed, action, task, self.is_begun = self.routed, self.routed.action, self.routed.task, True
        assert isinstance(task, Route) and routed.rules is not None and routed.decision is not None
        ends = action.effect == Effect.END
        if action.lead:
            opening = self.renderer.bridge([]) if ends else task.opening
            self.unsent = (*opening, *routed.call.policy.tokens[action.lead])
            self.lead, output.new_token_ids = Insert(action.lead, len(self.unsent), tuple(opening), ends), []
            self._insert(self.unsent, is_continued=not ends)
        if ends:
            prompt_logprobs = self.logprobs_processor.prompt_logprobs
            while prompt_logprobs is not None and len(prompt_logprobs) < self.prompt_len:
                prompt_logprobs.append(None)
        elif routed.rules.file.monitors:
            monitor = AnswerMonitor(routed.rules, routed.decision)
            self.release = Release(monitor, task.max_tokens - len(self.unsent), routed.call.policy.holdback)
            if self.logprobs_processor.num_logprobs is not None:
                self.logprobs_processor = DelayedLogprobs(self.logprobs_processor)

    def _end(self) -> list[int]:
        """Adds a monitor's stop or the route's suffix, and returns its tokens."""
        routed = self.routed
        text = self.release.stop_text if self.release and self.is_stopped else routed.action.trail
        if self.is_stopped and routed.action.trail and routed.decision:
            routed.decision.suffix_omitted = True
        if not text:
            return []
        tokens = self.renderer.bridge(self.detokenizer.output_token_ids) + routed.call.policy.tokens[text]
        self.trail = Insert(text, len(tokens), ends_answer=self.is_stopped)
        self._insert(tokens, is_continued=False)
        return tokens

    def _insert(self, tokens: Sequence[int], is_continued: bool) -> None:
        detokenizer, logprobs = self.detokenizer, self.logprobs_processor
        if is_continued and isinstance(detokenizer, BaseIncrementalDetokenizer):
            for token in tokens:  # The next token's text depends on these.
                detokenizer.token_ids.append(token)
                detokenizer.decode_next(token)
        else:
            detokenizer.token_ids.extend(tokens)
        if logprobs.num_logprobs is not None:
            # They were certain, and had no alternatives.
            rows = np.repeat(np.array(tokens, np.int32)[:, None], max(logprobs.num_logprobs, 0) + 1, 1)
            logprobs._update_sample_logprobs(
                LogprobsLists(rows, np.zeros(rows.shape, np.float32), np.ones(len(tokens), np.int32))
            )

    @override
    def make_request_output(
        self,
        new_token_ids: list[int],
        pooling_output: torch.Tensor | None,
        finish_reason: FinishReason | None,
        *args: object,
        **kwargs: object,
    ) -> RequestOutput | PoolingRequestOutput | None:
        if self.unsent:
            new_token_ids, self.unsent = [*self.unsent, *new_token_ids], ()
        if finish_reason is None:
            if not new_token_ids:
                return None
        elif finish_reason not in (FinishReason.ABORT, FinishReason.ERROR):
            new_token_ids = new_token_ids + self._end()
        return super().make_request_output(new_token_ids, pooling_output, finish_reason, *args, **kwargs)  # type: ignore[arg-type]

    @override
    def _new_completion_output(
        self, token_ids: list[int], finish_reason: FinishReason | None, stop_reason: int | str | None
    ) -> CompletionOutput:
        completion = super()._new_completion_output(token_ids, finish_reason, stop_reason)
        if self.lead is not NOTHING or self.trail is not NOTHING:
            completion.text = FramedText(self.lead, completion.text, self.trail)
            if self.output_kind == RequestOutputKind.DELTA:
                self.lead = NOTHING
            if self.is_stopped:
                completion.finish_reason = "content_filter"
        return completion
