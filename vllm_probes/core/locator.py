"""Finds a conversation's messages among its tokens: by a cached skeleton if one fits, and else by sentinels."""

import threading
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache
from itertools import accumulate

from .json_text import to_json
from .messages import Message, free_text_fields, has_media, has_user_text, is_scored, is_tool, scored_indices
from .sentinels import Render, Speller, find_messages
from .skeleton import Skeleton, stand_in
from .spans import Content, Range, TokenIds, as_text, content_at

CACHED_BYTES = 1 << 25
Roles = dict[int, tuple[bool, int]]  # By scored message: a `Content`'s `is_tool` and `turn`.


class Locator:
    def __init__(
        self, tokenize: Callable[[str], list[int]], decode: Callable[[Sequence[int]], str], special_ids: Sequence[int]
    ) -> None:
        self._core_of = cache(lambda index: as_text(tokenize(stand_in(index))[1:-1]))
        self._spell, self._special_ids = Speller(decode), frozenset(special_ids)
        self._special = frozenset(as_text(special_ids))
        self._shapes: dict[Hashable, tuple[Skeleton, Roles]] = {}  # Read without the lock.
        self._cached_bytes, self._lock = 0, threading.Lock()

    def skeleton(self, messages: Sequence[Message], replaced: Sequence[int], render: Render) -> Skeleton:
        return Skeleton(render(_with_stand_ins(messages, replaced)), replaced, self._core_of, self._special)

    def known(self, messages: Sequence[Message], token_ids: TokenIds, options: bytes) -> list[Content] | None:
        """`locate`, if that needs no rendering: most conversations have the shape of an earlier one."""
        shape = self._shapes.get(_key(messages, _with_text(messages), options))
        return None if shape is None else _fitted(*shape, token_ids)

    def locate(
        self, messages: Sequence[Message], token_ids: Sequence[int], render: Render, options: bytes
    ) -> list[Content]:
        """`render` must be what made `token_ids`, and `options` must cover all else that it depends on.

        It renders at most three times, and raises ValueError if the messages cannot be told apart.
        """
        roles = _roles(messages)
        for replaced in _replacements(messages, roles):
            key = _key(messages, replaced, options)
            if (shape := self._shapes.get(key)) is None:
                try:
                    shape = self.skeleton(messages, replaced, render), roles
                except ValueError:  # The template rejects the stand-ins.
                    continue
                self._keep(key, shape, 1024 + 4 * len(key[0]) + 4 * len(options))
            if (contents := _fitted(*shape, token_ids)) is not None:
                return contents
        try:
            found = find_messages(messages, roles, token_ids, render, self._spell, self._special_ids)
        except ValueError as error:
            raise ValueError(f"its messages cannot be found among its tokens: {error}") from None
        return _contents(roles, found, len(token_ids))

    def _keep(self, key: Hashable, shape: tuple[Skeleton, Roles], size: int) -> None:
        """A full cache starts again: most of it has expired by then."""
        if size <= CACHED_BYTES:
            with self._lock:
                if self._cached_bytes + size > CACHED_BYTES:
                    self._shapes, self._cached_bytes = {}, 0
                self._shapes[key] = shape
                self._cached_bytes += size


def _replacements(messages: Sequence[Message], roles: Roles) -> list[list[int]]:
    """Which messages get stand-ins: all, or failing that only those that must.

    Gemma's template puts the system prompt beside the user's text, and others rewrite what the assistant said.
    """
    if any(free_text_fields(messages[index]) for index in roles):  # A skeleton would take them for the template's.
        return []
    every = _with_text(messages)
    fewest = [index for index in every if index in roles or has_media(messages[index])]
    return [every] if fewest == every else [every, fewest]


def _with_text(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if is_scored(message) or message.get("content")]


def _with_stand_ins(messages: Sequence[Message], replaced: Sequence[int]) -> list[Message]:
    changed = list(messages)
    for index in replaced:
        changed[index] = {**messages[index], "content": stand_in(index)}
    return changed


def _key(messages: Sequence[Message], replaced: Sequence[int], options: bytes) -> tuple[bytes, bytes, bool, int]:
    """Some templates hold the date or the time, so a skeleton lasts a minute."""
    return to_json(_with_stand_ins(messages, replaced)), options, has_user_text(messages), int(time.time()) // 60


def _roles(messages: Sequence[Message]) -> Roles:
    turns = list(accumulate(message["role"] == "assistant" for message in messages))
    return {index: (is_tool(messages[index]), turns[index]) for index in scored_indices(messages)}


def _fitted(skeleton: Skeleton, roles: Roles, token_ids: TokenIds) -> list[Content] | None:
    if (ranges := skeleton.align(as_text(token_ids))) is None:
        return None
    return _contents(roles, zip(skeleton.messages, ranges, strict=True), len(token_ids))


def _contents(roles: Roles, found: Iterable[tuple[int, Range]], length: int) -> list[Content]:
    return sorted({content_at(start, end, length, *roles[index]) for index, (start, end) in found if index in roles})
