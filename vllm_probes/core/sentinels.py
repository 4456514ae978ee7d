"""Finds each message among a prompt's tokens exactly, in one more rendering, whatever its text quotes.

The conversation is rendered again with a random number, a sentinel, before and after each message's own text.
Without its sentinels that rendering spells the same text as the prompt, so their places carry over.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from .messages import Message, free_text_fields, is_media, plain_text
from .skeleton import shared_length
from .spans import Range

Render = Callable[[list[Message]], Sequence[int]]
SERIAL_DIGITS = 7
# Templates look at how a message begins and ends, as Qwen's does for <tool_response>. So sentinels go inside these.
_OPENING = re.compile(r"\s*(<[\w/|]+>|[\[{])", re.ASCII)
_CLOSING = re.compile(r"(<[\w/|]+>|[\]}])\s*\Z", re.ASCII)
_BLANKS = re.compile(r"[\s\u2581]+")  # The second is SentencePiece's space.


class Spelling(NamedTuple):
    """Tokens as text without blanks. Templates trim blanks, and tokenizers differ in how they decode them."""

    text: str
    starts: list[int]  # By token, in `text`. Tokens that only together make whole characters share their range.
    ends: list[int]

    def tokens(self, start: int, end: int) -> Range:
        """Those that hold these characters."""
        return bisect_right(self.ends, start), bisect_left(self.starts, end)


class Speller:
    def __init__(self, decode: Callable[[Sequence[int]], str]) -> None:
        self._decode = decode
        self._piece = cache(lambda token: self._text([token]))

    def __call__(self, token_ids: Sequence[int], hidden: Collection[int] = ()) -> Spelling:
        pieces: list[str] = []
        starts: list[int] = []
        ends = [0]
        for is_partial, run in groupby(token_ids, lambda token: "\ufffd" in self._piece(token)):
            for group in [list(run)] if is_partial else ([token] for token in run):
                piece = self._text(group) if is_partial else self._piece(group[0])
                piece = "" if group[0] in hidden else piece
                pieces.append(piece)
                starts += [ends[-1]] * len(group)
                ends += [ends[-1] + len(piece)] * len(group)
        return Spelling("".join(pieces), starts, ends[1:])

    def _text(self, token_ids: Sequence[int]) -> str:
        return _BLANKS.sub("", self._decode(token_ids))


class _Pair(NamedTuple):
    """Two sentinels around one text."""

    message: int
    before: int  # Characters of the text that lie before the first sentinel,
    after: int  # and after the second.


class Sentinels:
    """Those of one rendering. Each is `key` and a serial number, which is even before a text and odd after it."""

    def __init__(self) -> None:
        # Digits survive any filter. The only 9 comes first, so that no two occurrences overlap.
        self.key = "9" + "".join(secrets.choice("012345678") for _ in range(11))
        self.pairs: list[_Pair] = []

    def around(self, index: int, message: Message) -> Message:
        fields = {name: self._around_text(index, str(message[name])) for name in free_text_fields(message)}
        content = message.get("content")
        if isinstance(content, list):
            return {**message, **fields, "content": self._around_parts(index, content)}
        return {**message, **fields, "content": self._around_text(index, str(content or ""))}

    def _around_text(self, index: int, text: str) -> str:
        opened, before = self._opened(text)
        closed, after = self._closed(opened)
        self.pairs.append(_Pair(index, before, after))
        return closed

    def _around_parts(self, index: int, parts: list[object]) -> list[object]:
        own: list[object] = [""] * (not parts or plain_text(parts[0]) is None) + parts  # Both ends must be text.
        own += [""] * (plain_text(own[-1]) is None)
        opened, before = self._opened(plain_text(own[0]) or "")
        own[0] = {"type": "text", "text": opened}
        closed, after = self._closed(plain_text(own[-1]) or "")
        own[-1] = {"type": "text", "text": closed}
        self.pairs.append(_Pair(index, before, after))
        return own

    def _opened(self, text: str) -> tuple[str, int]:
        place, kept = (tag.end(), len(tag[1])) if (tag := _OPENING.match(text)) else (0, 0)
        return text[:place] + self._next(0) + text[place:], kept

    def _closed(self, text: str) -> tuple[str, int]:
        place, kept = (tag.start(), len(tag[1])) if (tag := _CLOSING.search(text)) else (len(text), 0)
        return text[:place] + self._next(1) + text[place:], kept

    def _next(self, side: int) -> str:
        return f"{self.key}{2 * len(self.pairs) + side:0{SERIAL_DIGITS}}"

    def remove(self, text: str) -> tuple[str, list[tuple[int, Range]]]:
        """The text without sentinels, and each message's characters in it. A template may drop or repeat a message."""
        pieces = re.split(rf"{self.key}(\d{{{SERIAL_DIGITS}}})", text)
        found, starts, place = [], {}, 0
        for piece, serial in zip(pieces[::2], pieces[1::2], strict=False):
            place += len(piece)
            number, is_end = divmod(int(serial), 2)
            if not is_end:
                starts[number] = place
            elif number in starts:
                pair = self.pairs[number]
                found.append((pair.message, (starts.pop(number) - pair.before, place + pair.after)))
        if 2 * len(found) != len(pieces) // 2:
            raise ValueError("the chat template shows only a part of a message")
        return "".join(pieces[::2]), found


def find_messages(
    messages: Sequence[Message],
    wanted: Iterable[int],
    token_ids: Sequence[int],
    render: Render,
    spell: Speller,
    special_ids: frozenset[int],
) -> list[tuple[int, Range]]:
    """The tokens of the messages `wanted`, each with its index. Raises ValueError if they cannot be told."""
    sentinels, texts = Sentinels(), list(map(_without_media, messages))  # Rendering media would fetch them again.
    has_media = any(text is not message for text, message in zip(texts, messages, strict=True))
    for index in wanted:
        texts[index] = sentinels.around(index, texts[index])
    rendered = render(texts)
    expected, found = sentinels.remove(spell(rendered).text)
    prompt = spell(token_ids, hidden=special_ids.difference(rendered) if has_media else ())
    if prompt.text != expected:
        found = list(_carry_over(found, expected, prompt.text))
    return [(index, prompt.tokens(*characters)) for index, characters in found]


def _carry_over(found: list[tuple[int, Range]], expected: str, actual: str) -> Iterator[tuple[int, Range]]:
    """For texts that differ in one stretch: a clock that ticked, a truncation, a message that the template rewrote."""
    head = shared_length(expected, actual)
    tail = shared_length(expected[head:][::-1], actual[head:][::-1])
    old_end, new_end = len(expected) - tail, len(actual) - tail
    touched = [index for index, (start, end) in found if start <= old_end and end >= head]
    if len(touched) > 1 and new_end > head:
        raise ValueError("the chat template rewrites several messages, depending on their text")
    for index, (start, end) in found:
        new_start = min(start, head) if start <= old_end else start - old_end + new_end
        new_stop = end if end < head else max(end, old_end) - old_end + new_end
        if new_start < new_stop or start == end:  # Otherwise it was cut off.
            yield index, (new_start, new_stop)


def _without_media(message: Message) -> Message:
    content = message.get("content")
    if isinstance(content, list) and any(map(is_media, content)):
        return {**message, "content": [part for part in content if not is_media(part)] or ""}
    return message
