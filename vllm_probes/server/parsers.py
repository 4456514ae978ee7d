"""Keeps the operator's texts away from vLLM's reasoning and tool parsers, which would move or drop them."""

from collections.abc import Sequence
from typing import override

from starlette.datastructures import State
from vllm.entrypoints.generate.base.protocol import DeltaMessage, DeltaToolCall, FunctionCall
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import Parser
from vllm.parser.harmony import ChunkResult, HarmonyParser, Segment

from ..core.renderer import Renderer
from ..request.call import CALL
from ..request.text import FramedText, framed

Request = ChatCompletionRequest | ResponsesRequest
_HANDLERS = {
    "openai_serving_chat": "parser_cls",
    "openai_serving_chat_batch": "parser_cls",
    "anthropic_serving_messages": "parser_cls",
    "openai_serving_responses": "parser",
}


class ShieldedParser(Parser):
    """vLLM makes one parser a choice, so an instance may keep the state of its stream."""

    probes_renderer: Renderer
    follows_lead = False  # Only whitespace has come since the prefix. Parsers strip that.
    held_calls: tuple[DeltaToolCall, ...] = ()

    @override
    def parse(
        self,
        model_output: str,
        request: Request,
        enable_auto_tools: bool = False,
        model_output_token_ids: Sequence[int] = (),
    ) -> tuple[str | None, str | None, list[FunctionCall] | None]:
        text, call = framed(model_output), CALL.get()
        if text.lead.ends_answer:
            return None, text.lead.text, []
        lead, own, token_ids = self._split(text, model_output_token_ids)
        if text.trail.ends_answer and call:
            # The streaming parser knows a tool call that is cut short. The other would return it as text.
            prompt = list(call.requests[0].token_ids)
            delta = super().parse_delta(own, token_ids, request, prompt, finished=False) or DeltaMessage()  # type: ignore[safe-super]
            return delta.reasoning, lead + (delta.content or "") + text.trail.text, []
        reasoning, content, calls = super().parse(own, request, enable_auto_tools, token_ids)  # type: ignore[safe-super]
        if not (lead or text.trail.text):
            return reasoning, content, calls
        return reasoning or None, _joined(lead, content, text.trail.text), calls

    @override
    def parse_delta(
        self,
        delta_text: str,
        delta_token_ids: list[int],
        request: Request,
        prompt_token_ids: list[int] | None = None,
        *,
        finished: bool,
    ) -> DeltaMessage | None:
        lead = trail = ""
        if isinstance(delta_text, FramedText) or self.follows_lead:
            text = framed(delta_text)
            if text.lead.ends_answer:
                return DeltaMessage(content=text.lead.text)
            lead, delta_text, delta_token_ids = self._split(text, delta_token_ids)
            trail, finished = text.trail.text, finished and not text.trail.ends_answer
        delta = super().parse_delta(delta_text, delta_token_ids, request, prompt_token_ids, finished=finished)  # type: ignore[safe-super]
        if (call := CALL.get()) and call.policy.can_stop:
            # A tool call goes out whole at the end, or not at all.
            self.held_calls += tuple(delta.tool_calls) if delta else ()
            if self.held_calls:
                delta = delta or DeltaMessage()
                delta.tool_calls = list(self.held_calls) if finished else []
        if lead or trail:
            delta = delta or DeltaMessage()
            delta.content = _joined(lead, delta.content, trail)
        return delta

    def _split(self, text: FramedText, token_ids: Sequence[int]) -> tuple[str, str, list[int]]:
        """The prefix with the whitespace after it, then the text and tokens that the parser should see."""
        lead, own = text.lead, text.own
        if lead.text or self.follows_lead:
            own = own.lstrip()
            self.follows_lead = not own
        opening = self.probes_renderer.decode(lead.opening).rstrip() if lead.opening else ""
        own_ids = token_ids[lead.tokens : len(token_ids) - text.trail.tokens]
        return lead.text + text.own[: len(text.own) - len(own)], opening + own, [*lead.opening, *own_ids]


class HeldCallsParser(HarmonyParser):
    """On gpt-oss the Responses API parses tokens alone. There too a tool call goes out whole, or not at all."""

    held_segments: tuple[Segment, ...] = ()

    @override
    def process_chunk(self, token_ids: Sequence[int]) -> ChunkResult:
        result = super().process_chunk(token_ids)
        if (call := CALL.get()) and call.policy.can_stop:
            self.held_segments += tuple(filter(_is_tool_call, result.segments))
            result.segments = [segment for segment in result.segments if not _is_tool_call(segment)]
        return result

    @override
    def flush(self) -> list[Segment]:
        segments, self.held_segments, call = [*self.held_segments, *super().flush()], (), CALL.get()
        is_stopped = call and any(request.decision and request.decision.stopped_by for request in call.requests)
        return [segment for segment in segments if not (is_stopped and _is_tool_call(segment))]


def _is_tool_call(segment: Segment) -> bool:
    return (segment.completed_message or segment).recipient is not None


def _joined(lead: str, content: str | None, trail: str) -> str:
    return lead + ((content or "").lstrip() if lead else content or "") + trail


def shield_operator_text(state: State, renderer: Renderer) -> None:
    for name, attribute in _HANDLERS.items():
        if parser := getattr(handler := getattr(state, name), attribute):
            setattr(handler, attribute, type(parser.__name__, (ShieldedParser, parser), {"probes_renderer": renderer}))
            if parser is HarmonyParser and name == "openai_serving_responses":
                setattr(handler, attribute, HeldCallsParser)
