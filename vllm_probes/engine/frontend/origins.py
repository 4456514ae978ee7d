"""A mixin over vLLM's renderer: marks each prompt with where its messages lie, while they are still known."""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypedDict, Unpack, cast, override

from vllm.inputs import EngineInput
from vllm.renderers import BaseRenderer, ChatParams, TokenizeParams
from vllm.renderers.chat_utils.types import ChatCompletionMessageParam, ConversationMessage
from vllm.renderers.inputs import DictPrompt

from ...core.json_text import to_json
from ...core.messages import Message, has_media
from ...core.spans import Spans
from ...request.call import CALL, Call
from ...request.request import Origin
from ...request.tasks import Errand
from .rendering import EngineRenderer

if TYPE_CHECKING:
    from .front_end import FrontEnd

_KEY = "probes_origin"
Chats = Sequence[list[ChatCompletionMessageParam]]


class _Extras(TypedDict, total=False):
    prompt_extras: dict[str, object] | None
    skip_mm_cache: bool


def mark(prompt: EngineInput, origin: Origin | Errand) -> EngineInput:
    cast(dict[str, object], prompt)[_KEY] = origin
    return prompt


def origin_of(prompt: object) -> Origin | Errand | None:
    """A client cannot forge one, since JSON has no such types."""
    origin = prompt.get(_KEY) if isinstance(prompt, dict) else None
    return origin if isinstance(origin, Origin | Errand) else None


class Chat:
    """One conversation, and how vLLM rendered it."""

    def __init__(
        self,
        index: int,
        messages: Sequence[object],
        params: ChatParams,
        limits: TokenizeParams | None,
        prompt: EngineInput,
    ) -> None:
        self.index, self.messages, self.params, self.limits = index, cast(Sequence[Message], messages), params, limits
        self.token_ids = cast(list[int], prompt.get("prompt_token_ids") or [])
        self.adds_special = bool(limits and limits.add_special_tokens)
        options = params.chat_template, params.chat_template_content_format, params.chat_template_kwargs
        self.options = to_json((options, params.tool_choice, params.response_format, self.adds_special))

    def known(self, renderer: EngineRenderer) -> Origin | None:
        """Without rendering anything."""
        contents = renderer.locator.known(self.messages, self.token_ids, self.options)
        return None if contents is None else self._origin(renderer.spans(self.token_ids, contents))

    def located(self, renderer: EngineRenderer, unwelcome: Sequence[str]) -> Origin:
        """`unwelcome` names template options that must leave the prompt as it is, up to its last message."""

        def render(messages: Sequence[Message], params: ChatParams = self.params) -> list[int]:
            return renderer.tokens_of(messages, params, self.adds_special)

        whole, cut, has_any_media = self.token_ids, 0, any(map(has_media, self.messages))
        may_be_cut = bool(self.limits and self.limits.truncate_prompt_tokens is not None)
        try:
            if may_be_cut and not has_any_media:
                whole = render(self.messages)
                cut = 0 if whole[: len(self.token_ids)] == self.token_ids else len(whole) - len(self.token_ids)
            spans = renderer.spans(whole, renderer.locator.locate(self.messages, whole, render, self.options))
            if unwelcome and not has_any_media:
                end = spans.contents[-1].end if spans.contents else len(whole)
                if render(self.messages, self._without(unwelcome, renderer))[:end] != whole[:end]:
                    return Origin(self.index, obstacle="chat_template_kwargs change a prompt that probes read whole")
        except ValueError as error:
            return Origin(self.index, messages=self.messages, obstacle=str(error))
        if may_be_cut and has_any_media:  # Then the spans were found in what is left.
            return self._origin(spans._replace(is_bare=True))
        return self._origin(spans.within(cut, self.token_ids))

    def _without(self, names: Sequence[str], renderer: EngineRenderer) -> ChatParams:
        kept = {name: value for name, value in self.params.chat_template_kwargs.items() if name not in names}
        defaults = renderer.engine.chat_template_config.default_chat_template_kwargs or {}
        return replace(
            self.params, chat_template_kwargs={"add_generation_prompt": not self._is_continued, **defaults, **kept}
        )

    @property
    def _is_continued(self) -> bool:
        options = self.params.chat_template_kwargs
        return bool(options.get("continue_final_message")) or not options.get("add_generation_prompt", True)

    def _origin(self, spans: Spans) -> Origin:
        return Origin(
            self.index, spans, self.messages, self.params.chat_template_kwargs.get("tools"), self._is_continued
        )


class MarkingRenderer(BaseRenderer):
    front_end: "FrontEnd"

    @override
    def render_chat(
        self,
        conversations: Chats,
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        **extras: Unpack[_Extras],
    ) -> tuple[list[list[ConversationMessage]], list[EngineInput]]:
        _list_parts(conversations)
        rendered, prompts = super().render_chat(conversations, chat_params, tok_params, **extras)
        renderer = self.front_end.renderer
        for messages, prompt in zip(conversations, prompts, strict=True):
            chat = Chat(0, messages, chat_params, tok_params, prompt)
            mark(prompt, chat.known(renderer) or chat.located(renderer, ()))
        return rendered, prompts

    @override
    async def render_chat_async(
        self,
        conversations: Chats,
        chat_params: ChatParams,
        tok_params: TokenizeParams | None = None,
        **extras: Unpack[_Extras],
    ) -> tuple[list[list[ConversationMessage]], list[EngineInput]]:
        call, renderer = CALL.get(), self.front_end.renderer
        first = _reserve(call, len(conversations))
        _list_parts(conversations)
        rendered, prompts = await super().render_chat_async(conversations, chat_params, tok_params, **extras)
        if call is None or call.obstacle:  # Such as /tokenize.
            return rendered, prompts
        unwelcome = list(call.template_options) if "prompt" in call.policy.spans else []
        for index, (messages, prompt) in enumerate(zip(conversations, prompts, strict=True), first):
            chat = Chat(index, messages, chat_params, tok_params, prompt)
            if unwelcome or (origin := chat.known(renderer)) is None:
                origin = await asyncio.get_running_loop().run_in_executor(
                    self._executor, chat.located, renderer, unwelcome
                )
            mark(prompt, origin)
        return rendered, prompts

    @override
    async def render_cmpl_async(
        self, prompts: Sequence[DictPrompt | bytes], tok_params: TokenizeParams | None = None, **extras: Unpack[_Extras]
    ) -> list[EngineInput]:
        first = _reserve(CALL.get(), len(prompts))
        rendered = await super().render_cmpl_async(prompts, tok_params, **extras)
        return [mark(prompt, Origin(index)) for index, prompt in enumerate(rendered, first)]


def _reserve(call: Call | None, count: int) -> int:
    """Before anything is awaited, so that prompts are numbered in the client's order."""
    return call.reserve(count) if call else 0


def _list_parts(conversations: Chats) -> None:
    """Pydantic may give a message's parts as an iterator, which vLLM would use up."""
    for messages in conversations:
        for message in messages:
            if isinstance(message, dict) and hasattr(parts := message.get("content"), "__next__"):
                cast(dict[str, object], message)["content"] = list(cast(Iterator[object], parts))
