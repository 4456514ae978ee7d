"""A mixin over vLLM's output processor: applies each step's verdicts and token scores, and ends each request."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, override

import msgspec
import numpy as np
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest
from vllm.v1.engine.output_processor import OutputProcessor, OutputProcessorOutput, RequestOutputCollector, RequestState
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.metrics.stats import IterationStats
from vllm.v1.outputs import LogprobsLists

from ...request.request import RoutedRequest
from ...request.tasks import Errand, Reply, Route
from ...routing.rules import GENERATE
from ..wire import REPLY, SEALED_VERDICT
from .admission import Headers
from .answer import Answer

if TYPE_CHECKING:
    from .front_end import FrontEnd

_decode = msgspec.msgpack.Decoder(Reply).decode


class RoutingOutputProcessor(OutputProcessor):
    def start(self, front_end: "FrontEnd") -> None:
        self.front_end = front_end
        # These are keyed by vLLM's own id of a choice.
        self.routed: dict[str, RoutedRequest] = {}
        self.errands: dict[str, Errand] = {}
        self.answers: dict[str, Answer] = {}  # Those that still edit the engine's outputs.
        self.finished: dict[str, EngineCoreOutput] = {}  # In this step.
        self.token_scores: list[list[float]] = []
        self.token_rows: dict[str, int] = {}
        # By the caller's id. Without queues, outputs are returned, and get `.probes`.
        self.by_outer_id: dict[str, RoutedRequest] = {}

    @override
    def add_request(
        self,
        request: EngineCoreRequest,
        prompt: str | None,
        parent_req: ParentRequest | None = None,
        request_index: int = 0,
        queue: RequestOutputCollector | None = None,
    ) -> None:
        super().add_request(request, prompt, parent_req, request_index, queue)
        if isinstance(headers := request.trace_headers, Headers):
            request.trace_headers = dict(headers)
            if isinstance(headers.subject, RoutedRequest):
                self.routed[request.request_id], headers.subject.is_queued = headers.subject, True
                if queue is None:
                    self.by_outer_id[headers.subject.id] = headers.subject
            elif isinstance(headers.subject, Errand):
                self.errands[request.request_id] = headers.subject

    @override
    def process_outputs(
        self,
        engine_core_outputs: list[EngineCoreOutput],
        engine_core_timestamp: float | None = None,
        iteration_stats: IterationStats | None = None,
        weight_version: str | None = None,
        packed_logprobs: LogprobsLists | None = None,
        first_output_idx: int = 0,
    ) -> OutputProcessorOutput:
        outputs, stopped = engine_core_outputs, []
        if outputs and (carrier := outputs[0].kv_transfer_params) is not None and REPLY in carrier:
            self._apply(_decode(carrier.pop(REPLY)))
            outputs[0].kv_transfer_params = carrier or None
        for index, output in enumerate(outputs, first_output_idx) if self.answers else ():
            if (answer := self.answers.get(output.request_id)) is not None:
                was_running = output.finish_reason is None
                answer.take(
                    output, self._scores_before(output) if answer.routed.is_monitored else (), packed_logprobs, index
                )
                if answer.release is None:
                    del self.answers[output.request_id]
                elif was_running and output.finish_reason is not None:
                    stopped.append(output.request_id)
        self.finished = {output.request_id: output for output in outputs if output.finish_reason is not None}
        if self.front_end.seals:
            self._seal_verdicts()
        processed = super().process_outputs(
            outputs, engine_core_timestamp, iteration_stats, weight_version, packed_logprobs, first_output_idx
        )
        processed.reqs_to_abort += stopped
        for result in processed.request_outputs:
            find = self.by_outer_id.pop if result.finished else self.by_outer_id.get
            if routed := find(result.request_id, None):
                vars(result)["probes"] = routed.decision
        return processed

    def _apply(self, reply: Reply) -> None:
        for request_id, verdict in reply.verdicts.items():
            if (routed := self.routed.get(request_id)) is not None:
                routed.decide(verdict)
                if (
                    isinstance(routed.task, Route)
                    and not verdict.fails
                    and (routed.action is not GENERATE or routed.is_monitored)
                ):
                    self.answers[request_id] = Answer.adopt(
                        self.request_states[request_id], routed, self.front_end.renderer
                    )
        for request_id, rows in reply.rows.items():
            if errand := self.errands.get(request_id):
                errand.rows = rows
        if self.answers:
            self.token_rows = dict(zip(reply.watched, reply.token_starts or range(len(reply.watched)), strict=False))
            self.token_scores = (
                np.frombuffer(reply.tokens, np.float32).reshape(-1, self.front_end.watched_columns or 1).tolist()
            )

    def _scores_before(self, output: EngineCoreOutput) -> Sequence[Sequence[float]]:
        count, row = len(output.new_token_ids), self.token_rows.pop(output.request_id, None)
        return (
            [[np.nan] * self.front_end.watched_columns] * count if row is None else self.token_scores[row : row + count]
        )

    def _seal_verdicts(self) -> None:
        for request_id, output in self.finished.items():
            if (routed := self.routed.get(request_id)) and routed.seal and routed.verdict:
                output.kv_transfer_params = {
                    **(output.kv_transfer_params or {}),
                    SEALED_VERDICT: routed.seal(routed.verdict),
                }

    @override
    def _finish_request(self, req_state: RequestState) -> None:
        super()._finish_request(req_state)
        output = self.finished.get(req_state.request_id)  # Without a reason from the engine, it was a stop string.
        is_stopped = isinstance(req_state, Answer) and req_state.is_stopped
        self._end(
            req_state.request_id, "content_filter" if is_stopped else str(output.finish_reason) if output else "stop"
        )

    @override
    def abort_requests(self, request_ids: Iterable[str], internal: bool) -> list[str]:
        aborted = super().abort_requests(request_ids, internal)
        for request_id in aborted:
            if routed := self._end(request_id, "abort"):
                self.by_outer_id.pop(routed.id, None)
        return aborted

    @override
    def propagate_error(self, e: Exception) -> None:
        """The engine has died, or the server is shutting down."""
        self.end_all()
        super().propagate_error(e)

    def end_all(self) -> None:
        for request_id in list(self.routed):
            self._end(request_id, "abort")

    def _end(self, request_id: str, finish_reason: str) -> RoutedRequest | None:
        self.answers.pop(request_id, None)
        if (routed := self.routed.pop(request_id, None)) is not None:
            routed.end(finish_reason)
        else:
            self.errands.pop(request_id, None)
        return routed
