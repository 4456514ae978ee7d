"""gpt-oss, whose conversations vLLM renders with Harmony, and whose answers count only in the final channel."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import override

from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.entrypoints.openai.parser import harmony_utils
from vllm.renderers import BaseRenderer
from vllm.v1.engine import EngineCoreRequest

from ...core.markers import Markers, as_one_message
from ...core.messages import Message, Tool, with_arguments_as_text
from ...core.renderer import CANARY_DATE, Rendered
from ...core.spans import as_text, content_at
from .rendering import EngineRenderer


class HarmonyRenderer(EngineRenderer):
    """Harmony encodes a marker inside a message as plain text, so the markers among the tokens can be trusted."""

    def __init__(self, engine: BaseRenderer, config: VllmConfig) -> None:
        super().__init__(engine, config)
        self.source, self.encoding = "vllm:harmony", harmony_utils.get_encoding()
        start, message, *ends = (
            as_text(self._markup(f"<|{name}|>")) for name in ("start", "message", "end", "call", "return")
        )
        self.start, self.message, self.ends = start, message, "".join(ends)
        self.turn = re.compile(f"{start}([^{start}{message}]*)(?:{message}([^{start}{self.ends}]*)([{self.ends}])?)?")
        self.final = self._markup("<|channel|>final<|message|>")

    @override
    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> list[int]:
        try:
            instructions, rest = harmony_utils.extract_instructions_from_messages(
                list(map(with_arguments_as_text, messages))
            )
            preamble = harmony_utils.build_harmony_preamble(
                instructions=instructions,
                tools=[ChatCompletionToolsParam.model_validate(tool) for tool in tools] if tools else None,
                reasoning_effort=self.engine.chat_template_config.resolve_reasoning_effort(None),
                with_custom_tools=bool(tools),
            )
            if self.is_timeless:
                preamble[0].content[0].with_conversation_start_date(CANARY_DATE.strftime("%Y-%m-%d"))
            return harmony_utils.render_for_completion(
                preamble + harmony_utils.parse_chat_inputs_to_harmony_messages(rest)
            )
        except Exception as error:  # Harmony's, pydantic's and vLLM's.
            raise ValueError(f"Harmony rejects it: {error}") from None

    @override
    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Rendered:
        return self.parse(self.encode(messages, tools))

    @override
    def parse(self, token_ids: list[int], prompt_length: int | None = None) -> Rendered:
        prompt = token_ids[:prompt_length]
        text, contents, turn, framed = as_text(prompt), [], 0, 0
        for match in self.turn.finditer(text):
            framed += len(match[0])
            author = self.encoding.decode(list(map(ord, match[1][:1])))
            turn += author == "assistant"
            if author == "user" and len(match[1]) > 1:  # A name, which may be any text.
                contents.append(content_at(*match.span(1), len(text), False, turn))
            if match[2] is not None and author not in ("system", "developer", "assistant"):
                contents.append(content_at(*match.span(2), len(text), author != "user", turn))
        if framed < len(text):  # Text outside any message.
            return Rendered(token_ids, as_one_message(prompt, contents))
        return Rendered(token_ids, self.spans(prompt, contents))

    @cached_property
    @override
    def handover(self) -> int:
        return len(self._markup("<|end|><|start|>assistant"))

    @cached_property
    @override
    def markers(self) -> Markers | None:
        return None  # A tool's header holds its name.

    @override
    def answer_opening(self, request: EngineCoreRequest) -> list[int]:
        is_asked = (request.prompt_token_ids or [])[-2:] == self._markup("<|start|>assistant")
        return self.final if is_asked else []

    @override
    def bridge(self, answer: Sequence[int]) -> list[int]:
        last = (self.start + as_text(answer)).rpartition(self.start)[2]
        if not answer:
            return self.final
        if as_text(self.final) in last and last[-1] not in self.ends:
            return []
        closing = "" if last and last[-1] in self.ends else "<|end|>" if self.message in last else "<|message|><|end|>"
        return [*self._markup(f"{closing}<|start|>assistant"), *self.final]

    def _markup(self, text: str) -> list[int]:
        return self.encoding.encode(text, allowed_special="all")


def renderer_for(engine: BaseRenderer, config: VllmConfig) -> EngineRenderer:
    is_harmony = config.model_config.hf_config.model_type == "gpt_oss"
    return (HarmonyRenderer if is_harmony else EngineRenderer)(engine, config)
