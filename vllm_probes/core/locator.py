"""From a conversation and its tokens to spans, by way of cached skeletons."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import accumulate

import msgspec

from .messages import Message, has_media, is_scored, is_tool, text_of
from .skeleton import Skeleton, stand_in
from .spans import Content, Range, TokenIds, as_text, content_at

Render = Callable[[list[Message]], Sequence[int]]
MAX_RENDERINGS = 48  # For one prompt. Past it, the messages still unresolved are read together, as one range.
CACHED_BYTES = 1 << 25
_encode = msgspec.json.Encoder(enc_hook=repr).encode
Roles = list[tuple[bool, int] | None]  # By message: a `Content`'s `is_tool` and `turn`, if it is scored.


class Locator:
    def __init__(self, tokenize: Callable[[str], list[int]], special_ids: Sequence[int]) -> None:
        self._tokenize = tokenize
        self._core_of = cache(lambda index: as_text(tokenize(stand_in(index))[1:-1]))
        self._special = frozenset(as_text(special_ids))
        self._shapes: dict[Hashable, tuple[Skeleton, Roles]] = {}  # Read without the lock.
        self._cached_bytes, self._lock = 0, threading.Lock()

    def skeleton(self, messages: Sequence[Message], replaced: Sequence[int], render: Render) -> Skeleton:
        return Skeleton(render(_with_stand_ins(messages, replaced)), replaced, self._core_of, self._special)

    def known(self, messages: Sequence[Message], token_ids: TokenIds, options: bytes) -> list[Content] | None:
        """`locate`, if that needs no rendering: most conversations have the shape of an earlier one."""
        if (shape := self._shapes.get(_key(messages, _with_text(messages), options))) is None:
            return None
        skeleton, roles = shape
        if (ranges := skeleton.align(as_text(token_ids))) is None:
            return None
        return _contents(roles, zip(skeleton.messages, ranges, strict=True), len(token_ids))

    def locate(self, messages: Sequence[Message], token_ids: TokenIds, render: Render, options: bytes) -> list[Content]:
        """`render` must be what made `token_ids`, and `options` must cover all else that it depends on."""
        prompt, roles = as_text(token_ids), _roles(messages)
        # Rendering media again would fetch them again, so their messages are always replaced.
        media = [index for index, message in enumerate(messages) if has_media(message)]
        budget = MAX_RENDERINGS

        def skeleton_of(replaced: list[int]) -> Skeleton:
            nonlocal budget
            replaced, budget = sorted({*replaced, *media}), budget - 1
            key = _key(messages, replaced, options)
            if (shape := self._shapes.get(key)) is None:
                shape = self.skeleton(messages, replaced, render), roles
                self._keep(key, shape, 1024 + 4 * len(key[0]) + 4 * len(options))
            return shape[0]

        def find(wanted: list[int]) -> list[tuple[int, Range]]:
            """Halves the messages until a skeleton fits, or one message is left."""
            skeleton = skeleton_of(wanted)
            if (ranges := skeleton.align(prompt)) is not None:
                return [found for found in zip(skeleton.messages, ranges, strict=True) if found[0] in wanted]
            if len(wanted) == 1 or budget <= 0:
                enclosed = skeleton.enclose(prompt)
                if len(wanted) == 1 and not media:
                    enclosed = self._own_tokens(text_of(messages[wanted[0]]), prompt, enclosed)
                return [(index, enclosed) for index in wanted]
            return find(wanted[len(wanted) // 2 :]) + find(wanted[: len(wanted) // 2])  # The latest matter most.

        everything = skeleton_of(_with_text(messages))
        if (ranges := everything.align(prompt)) is not None:
            return _contents(roles, zip(everything.messages, ranges, strict=True), len(prompt))
        scored = [index for index, message in enumerate(messages) if is_scored(message)]
        return _contents(roles, find(scored) if scored else [], len(prompt))

    def _keep(self, key: Hashable, shape: tuple[Skeleton, Roles], size: int) -> None:
        """A full cache starts again: most of it has expired by then."""
        if size <= CACHED_BYTES:
            with self._lock:
                if self._cached_bytes + size > CACHED_BYTES:
                    self._shapes, self._cached_bytes = {}, 0
                self._shapes[key] = shape
                self._cached_bytes += size

    def _own_tokens(self, text: str, prompt: str, enclosed: Range) -> Range:
        """A text can change how the template writes other messages. Then it is found by its tokens, if they show."""
        inner = as_text(self._tokenize(text.strip())[1:-1])
        place = prompt.rfind(inner, *enclosed) if inner else -1
        return enclosed if place < 0 else (max(place - 1, enclosed[0]), min(place + len(inner) + 1, enclosed[1]))


def _with_text(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if is_scored(message) or message.get("content")]


def _with_stand_ins(messages: Sequence[Message], replaced: Sequence[int]) -> list[Message]:
    changed = list(messages)
    for index in replaced:
        changed[index] = {**messages[index], "content": stand_in(index)}
    return changed


def _key(messages: Sequence[Message], replaced: Sequence[int], options: bytes) -> tuple[bytes, bytes, int]:
    """Some templates hold the date or the time, so a skeleton lasts a minute."""
    return _encode(_with_stand_ins(messages, replaced)), options, int(time.time()) // 60


def _roles(messages: Sequence[Message]) -> Roles:
    turns = accumulate(message["role"] == "assistant" for message in messages)
    return [(is_tool(each), turn) if is_scored(each) else None for each, turn in zip(messages, turns, strict=True)]


def _contents(roles: Roles, found: Iterable[tuple[int, Range]], length: int) -> list[Content]:
    return sorted({content_at(start, end, length, *role) for index, (start, end) in found if (role := roles[index])})
