"""Turns conversations into tokens and spans."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateError

from .json_text import to_json
from .locator import Locator
from .markers import Grammar, Markers, Turn, find_spans
from .messages import Message, Tool, assistant, fragmented_texts, system, text_of, tool_exchange, user
from .skeleton import shared_length
from .spans import Content, Spans, as_text, sink_length

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


CANARY_DATE = datetime(2026, 1, 15, 12)
_TOOL = {
    "type": "function",
    "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
}


class Rendered(NamedTuple):
    token_ids: list[int]  # The prompt, then the response if there is one.
    spans: Spans  # Of the prompt.


class Renderer(ABC):
    source: str  # The chat template. Empty if the model has none, and every prompt is then one message.
    is_timeless = False  # Whether it is always CANARY_DATE.

    @abstractmethod
    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> list[int]:
        """The prompt that asks for the assistant's next message. Raises ValueError if the template objects."""

    @abstractmethod
    def tokenize(self, text: str, special: bool = False) -> list[int]: ...

    @abstractmethod
    def decode(self, token_ids: Sequence[int]) -> str: ...

    @abstractmethod
    def vocabulary(self) -> dict[str, int]: ...

    @abstractmethod
    def special_ids(self) -> Iterable[int]:
        """The tokens that never merge with their neighbours."""

    def render(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> Rendered:
        token_ids = self.encode(messages, tools)
        if not self.source or not token_ids:
            return Rendered(token_ids, Spans(len(token_ids), []))
        contents = self.locator.locate(messages, token_ids, lambda changed: self.encode(changed, tools), to_json(tools))
        return Rendered(token_ids, self.spans(token_ids, contents))

    def spans(self, token_ids: Sequence[int], contents: list[Content]) -> Spans:
        """Of a prompt that the template rendered."""
        return Spans(len(token_ids), contents, self.handover, sink_length(token_ids))

    def parse(self, token_ids: list[int], prompt_length: int | None = None) -> Rendered:
        """For a prompt that arrived as tokens."""
        prompt = token_ids[:prompt_length]
        return Rendered(token_ids, find_spans(prompt, self.markers) if self.source else Spans(len(prompt), []))

    def is_fragmented(self, messages: Sequence[Message], token_ids: Sequence[int]) -> bool:
        """Whether a message's fragments stay apart in the prompt. A model can read such text, and no probe can."""
        for text in fragmented_texts(messages):
            if as_text(self.tokenize(text.strip())[1:-1]) not in as_text(token_ids):
                return True
        return False

    def canary(self, text: str) -> Rendered:
        """Some templates hold today's date. A canary's tokens must be the same on any day."""
        return self._timeless.render([user(text)])

    @cached_property
    def _timeless(self) -> "Renderer":
        twin = copy(self)
        twin.is_timeless = True
        vars(twin).pop("locator", None)  # What it has learned holds today's date.
        return twin

    def stopped_template(self) -> str | None:
        """The template with its clock stopped, if it must be. A macro, since Transformers passes it no function."""
        if not (self.is_timeless and "strftime_now" in self.source):
            return None
        codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]
        filters = "".join(f" | replace('{code}', '{CANARY_DATE.strftime(code)}')" for code in codes)
        return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}" + self.source

    def accepts(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> bool:
        try:
            self.encode(messages, tools)
        except ValueError:
            return False
        return True

    @cached_property
    def locator(self) -> Locator:
        return Locator(self.tokenize, self.decode, sorted(self.special_ids()))

    @cached_property
    def handover(self) -> int:
        return shared_length(self._chat_bones[1], self._chat_bones[3]) if self._chat_bones else 0

    @cached_property
    def markers(self) -> Markers | None:
        """None if the template has no markers that tell its roles apart."""
        if not self._chat_bones:
            return None
        before, handover, between, after = self._chat_bones
        user_turn = self._turn([before, between], [handover, after], rival=handover)
        call, result = tool_exchange("f", "")
        bones = self._bones([user("?"), call, result, result], [2, 3])
        tool_turn = self._turn(bones[:2], bones[1:], rival=before + handover) if bones else None
        grammar = self._grammar(user_turn, [between, after, *bones[1:]]) if user_turn else None
        markers = Markers(user_turn, tool_turn, self.handover, grammar) if user_turn else None
        token_ids = self.encode([user("Apples"), assistant("Bridges"), user("Candles")])
        found = [self.decode(token_ids[start:end]) for start, end in find_spans(token_ids, markers).ranges("untrusted")]
        return markers if list(map(str.strip, found)) == ["Apples", "Candles"] else None

    def _grammar(self, user_turn: Turn, frames: list[str]) -> Grammar:
        with_system = self._bones([system(""), user("")], [0, 1])
        with_tools = [as_text(self.encode([user("?")], [_TOOL]))] if self.accepts([user("?")], [_TOOL]) else []
        starts = {bone[:2] for bone in [self._chat_bones[0], *with_system[:1], *with_tools]}
        starts |= {start[1:] for start in starts if start[1:] and ord(start[1]) in self.special_ids()}  # Without BOS.
        starts |= {as_text(self.tokenize("", special=True)[:1]) + start for start in starts}  # vLLM may add one.
        header = self._chat_bones[3][: self.handover].rpartition(as_text(user_turn.closing))[2]
        header = header.lstrip(as_text(self.tokenize("\n")))
        frame = {*map(ord, "".join(frames)), *self.tokenize("\n"), *self.tokenize("\n\n")}
        return Grammar([list(map(ord, start)) for start in sorted(starts)], list(map(ord, header)), sorted(frame))

    @cached_property
    def _chat_bones(self) -> list[str]:
        return self._bones([user(""), assistant(""), user("")], [0, 1, 2]) if self.source else []

    def _bones(self, chat: list[Message], replaced: list[int]) -> list[str]:
        """The template's own tokens around these messages. Empty if it rejects or drops one."""
        try:
            skeleton = self.locator.skeleton(chat, replaced, self.encode)
        except ValueError:
            return []
        return list(map(str, skeleton.bones)) if skeleton.messages == replaced else []

    def _turn(self, befores: list[str], afters: list[str], rival: str) -> Turn | None:
        return Turn.learn(befores, afters, rival, set(self.special_ids()), lambda token: self.decode([token]))


class ChatTemplate(Renderer):
    """A Transformers tokenizer and its Jinja template."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", override: str | None = None) -> None:
        self.tokenizer, self.override = tokenizer, override
        self.source = tokenizer.get_chat_template(override) if override or tokenizer.chat_template else ""

    def encode(self, messages: Sequence[Message], tools: Sequence[Tool] | None = None) -> list[int]:
        if not self.source:
            return self.tokenize("\n".join(map(text_of, messages)), special=True)
        try:
            text = self.tokenizer.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=self.stopped_template() or self.override,
                add_generation_prompt=True,
                tokenize=False,
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template rejects it: {error}") from None
        return self.tokenize(text)  # A template writes its own special tokens.

    def tokenize(self, text: str, special: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=special, verbose=False)

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.tokenizer.decode(list(token_ids))

    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.get_vocab()

    def special_ids(self) -> Iterable[int]:
        return [token for token, added in self.tokenizer.added_tokens_decoder.items() if added.content.strip()]
