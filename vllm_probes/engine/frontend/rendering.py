"""vLLM's own renderer behind our `Renderer`, so that fitting, canaries and serving see the same tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast, override

from transformers import AutoTokenizer
from vllm.config import VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionToolsParam
from vllm.exceptions import VLLMValidationError
from vllm.inputs import MultiModalInput, TokensInput, TokensPrompt
from vllm.reasoning import ReasoningParserManager
from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams
from vllm.renderers.chat_utils.types import ChatCompletionMessageParam
from vllm.renderers.hf import HfRenderer, resolve_chat_template
from vllm.v1.engine import EngineCoreRequest

from ...core.json_text import to_json
from ...core.messages import Message, Tool, has_media, text_of, with_arguments_as_text
from ...core.renderer import ChatTemplate, Rendered, Renderer
from ...core.spans import Range, Spans, TokenIds, as_text


class MediaPrompt(list[int]):
    """Token ids that stand in part for images or audio. Those are loaded again when the engine needs them."""

    def __init__(self, token_ids: Iterable[int], messages: Sequence[Message], tools: Sequence[Tool] | None) -> None:
        super().__init__(token_ids)
        self.messages, self.tools = messages, tools

    def __add__(self, answer: list[int]) -> "MediaPrompt":  # type: ignore[override]
        return MediaPrompt([*self, *answer], self.messages, self.tools)

    def __getitem__(self, index: slice) -> list[int]:  # type: ignore[override]
        """Its beginning still holds the media."""
        part = super().__getitem__(index)
        return MediaPrompt(part, self.messages, self.tools) if isinstance(index, slice) and not index.start else part


class EngineRenderer(Renderer):
    def __init__(self, engine: BaseRenderer, config: VllmConfig) -> None:
        self.engine, self.config, self.tokenizer = engine, config, engine.get_tokenizer()
        self.source = f"vllm:{type(engine).__name__}"
        if isinstance(engine, HfRenderer):
            given = engine.chat_template_config.chat_template
            self.source = (
                self._transformers.source
                or resolve_chat_template(engine.get_tokenizer(), given, None, model_config=config.model_config)
                or ""
            )

    @override
    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> list[int]:
        if not self.source:
            return self.tokenize("\n".join(map(text_of, messages)), special=True)
        return self.tokens_of(messages, self._chat_params(tools), add_special_tokens=False)

    @override
    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Rendered:
        if not any(map(has_media, messages)):
            return super().render(messages, tools)
        token_ids = MediaPrompt([], messages, tools)
        prompt = self.engine_input(token_ids)
        token_ids.extend(prompt["prompt_token_ids"])
        found = self.locator.locate(messages, token_ids, lambda each: self.encode(each, tools), to_json(tools))
        places = prompt["mm_placeholders"].values() if prompt["type"] == "multimodal" else []
        holes = [(place.offset, place.offset + place.length) for own in places for place in own]
        return Rendered(token_ids, self.without_media(self.spans(token_ids, found), token_ids, holes))

    def engine_input(self, token_ids: Sequence[int]) -> TokensInput | MultiModalInput:
        """A prompt with media is never cut short, so the result may be longer."""
        if not isinstance(token_ids, MediaPrompt):
            return {"type": "token", "prompt_token_ids": list(token_ids)}
        messages, tools = token_ids.messages, token_ids.tools
        try:
            # The stock method, since this is no client's request. The engine gets each item whole.
            _, (prompt,) = BaseRenderer.render_chat(
                self.engine, [_as_vllms(messages)], self._chat_params(tools), skip_mm_cache=True
            )
        except (VLLMValidationError, OSError, RuntimeError) as error:
            raise ValueError(f"cannot load its media: {error}") from None
        assert prompt["type"] == "multimodal" or prompt["type"] == "token"
        prompt["prompt_token_ids"] = [
            *prompt["prompt_token_ids"],
            *token_ids[len(prompt["prompt_token_ids"]) : len(token_ids)],
        ]
        return prompt

    def tokens_of(self, messages: Sequence[Message], params: ChatParams, add_special_tokens: bool) -> list[int]:
        """With no limit on the length."""
        try:
            _, prompt = self.engine.render_messages(_as_vllms(messages), params)
        except Exception as error:  # Each renderer has errors of its own.
            raise ValueError(f"the chat template rejects it: {error}") from None
        unlimited = TokenizeParams(max_total_tokens=None, add_special_tokens=add_special_tokens)
        return cast(TokensPrompt, self.engine.tokenize_prompt(prompt, unlimited))["prompt_token_ids"]

    def without_media(self, spans: Spans, token_ids: TokenIds, holes: Iterable[Range]) -> Spans:
        """The markers and blanks around an image go with it, or they would be scored as a message of their own."""
        text, widened = as_text(token_ids), []
        for start, end in sorted(holes):
            while start and self._is_filler(text[start - 1]):
                start -= 1
            while end < len(text) and self._is_filler(text[end]):
                end += 1
            widened.append((start, end))
        return spans.without(widened)

    def answer_opening(self, request: EngineCoreRequest) -> list[int]:
        """The tokens that must precede the operator's text, if the model would otherwise be thinking."""
        reasoning, ended, prompt = self.config.reasoning_config, request.reasoning_ended, request.prompt_token_ids or []
        if reasoning is None or not reasoning.enabled:
            return []
        if ended is None and request.reasoning_parser_kwargs is not None:
            parser = ReasoningParserManager.get_reasoning_parser(reasoning.reasoning_parser)
            ended = parser(self.tokenizer, **request.reasoning_parser_kwargs).is_reasoning_end(prompt)
        if ended is not False:
            return []
        start, end = reasoning.reasoning_start_token_ids or [], reasoning.natural_reasoning_end_token_ids or []
        is_started = as_text(start) in as_text(prompt[-len(start) - 2 :])
        return [*([] if is_started else start), *end, *self.tokenize("\n\n")]

    def bridge(self, answer: Sequence[int]) -> list[int]:
        """The tokens between an answer so far and a text of the operator's that the model will not continue."""
        return []

    @override
    def tokenize(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special)

    @override
    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids), skip_special_tokens=False)

    @override
    def vocabulary(self) -> dict[str, int]:
        return self._transformers.vocabulary() if isinstance(self.engine, HfRenderer) else self.tokenizer.get_vocab()

    @override
    def special_ids(self) -> frozenset[int]:
        return self._special_ids

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        if isinstance(self.engine, HfRenderer):
            return frozenset(self._transformers.special_ids())
        added = [token for text, token in self.tokenizer.get_added_vocab().items() if text.strip()]
        return frozenset([*self.tokenizer.all_special_ids, *added])

    @cached_property
    def _transformers(self) -> ChatTemplate:
        """What fingerprints are taken of. vLLM's tokenizer may be of another kind than the one that fitting saw."""
        model = self.config.model_config
        tokenizer = AutoTokenizer.from_pretrained(
            model.tokenizer, revision=model.tokenizer_revision, trust_remote_code=model.trust_remote_code
        )
        return ChatTemplate(tokenizer, self.engine.chat_template_config.chat_template)

    def _chat_params(self, tools: Sequence[Tool] | None) -> ChatParams:
        """As for a request that sets no option."""
        options = {
            "add_generation_prompt": True,
            "tools": _as_served(tools),
            "tokenize": self.engine.is_mistral_tokenizer,
        }
        params = self.engine.resolve_chat_params(ChatParams(), template_kwargs=options)
        return replace(params, chat_template=self.stopped_template() or params.chat_template)

    def _is_filler(self, token: str) -> bool:
        return not self.tokenizer.decode([ord(token)], skip_special_tokens=True).strip()


def _as_served(tools: Sequence[Tool] | None) -> list[Tool] | None:
    """The server passes each through its schema, which orders the keys and adds defaults."""
    return [ChatCompletionToolsParam.model_validate(tool).model_dump() for tool in tools] if tools else None


def _as_vllms(messages: Sequence[Message]) -> list[ChatCompletionMessageParam]:
    """On the wire, which is what vLLM reads, a call's arguments are text."""
    return cast(list[ChatCompletionMessageParam], [with_arguments_as_text(message) for message in messages])
