"""Where a prompt's messages lie among its tokens, and which of them each span reads."""

import codecs
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

Range = tuple[int, int]
TokenIds = Sequence[int] | np.ndarray
SINK_RUNS = 2  # Of equal tokens.


def as_text(token_ids: TokenIds) -> str:
    """One character per token, so that string search finds runs of tokens at C speed."""
    return codecs.utf_32_le_decode(array("I", token_ids), "surrogatepass")[0]


def sink_length(token_ids: TokenIds) -> int:
    """How many of a prompt's first tokens may be attention sinks, whose activations are 100 times the others'.

    The first token always is, and in SmolLM2 and Granite the second is in about one prompt of 200 ("i am").
    A token that repeats its predecessor there has the same state.
    """
    runs = 1
    for place in range(1, len(token_ids)):
        if token_ids[place] != token_ids[place - 1] and (runs := runs + 1) > SINK_RUNS:
            return place
    return len(token_ids)


class Content(NamedTuple):
    """The tokens of one message's own content. Only messages from the user and from tools have one."""

    start: int
    end: int
    is_tool: bool = False
    turn: int = 0  # Equal for messages that no assistant message separates.
    media: int = 0  # Tokens of images or audio that follow `end` within the message,
    follows_media: bool = False  # and whether any come before `start`.


class Spans(NamedTuple):
    length: int  # Of the prompt.
    contents: list[Content]  # In order; none is empty.
    handover: int = 0  # Tokens from the end of a user message to the end of the assistant's header.
    sink: int = 0  # Its `sink_length`. Zero for a model without a template, whose probes were fitted with the sink.
    is_bare: bool = False  # It lacks the template's opening, so a message may begin within the sink.

    @classmethod
    def bare(cls, token_ids: TokenIds, contents: Sequence[Content] = ()) -> "Spans":
        return cls(len(token_ids), list(contents), 0, sink_length(token_ids), is_bare=True)

    def ranges(self, span: str) -> list[Range]:
        """Without a user message the prompt counts as one. A span has no range if all of it lies in the sink."""
        if span == "last_user":
            users = [content for content in self.contents if not content.is_tool]
            own = [content[:2] for content in users if content.turn == users[-1].turn]
        elif span in ("untrusted", "tool"):
            own = [content[:2] for content in self.contents if content.is_tool or span == "untrusted"]
        else:
            return [(0, self.length)] if span == "prompt" else []
        if own and not self.is_bare:
            return own
        whole = [] if span == "tool" else [(0, self.length)]
        return [(max(start, self.sink), end) for start, end in own or whole if end > self.sink]

    def joined(self, ranges: Sequence[Range]) -> list[Range]:
        """Joins the ranges of messages that follow each other with no image, audio or tool result between them."""
        joints = {
            (before.end, after.start)
            for before, after in pairwise(self.contents)
            if not (before.media or after.follows_media)
        }
        joined = [ranges[0]]
        for start, end in ranges[1:]:
            if (joined[-1][1], start) in joints:
                start = joined.pop()[0]
            joined.append((start, end))
        return joined

    def headers(self, ranges: Sequence[Range]) -> list[Range]:
        """For each range, the tokens from the end of its turn to the end of the assistant's header. Bare text has none.

        They precede any reasoning switch, and in a tool loop they stay those that followed the user's words.
        """
        turn_ends = list({content.turn: content.end + content.media for content in self.contents}.values())
        if not (turn_ends and self.handover):
            return [(0, 0)] * len(ranges)
        starts = [turn_ends[bisect_left(turn_ends, end, hi=len(turn_ends) - 1)] for _, end in ranges]
        return [(min(start, self.length), min(start + self.handover, self.length)) for start in starts]

    def handover_token(self, span: str) -> int:
        """The token that `mean_last` adds. It precedes any reasoning switch, so request options do not move it."""
        return min(self.ranges(span)[-1][1] + self.handover, self.length) - 1

    def earlier_turns(self) -> Iterator["Spans"]:
        """Each turn but the last, with only its own messages, in a prompt that ends where the assistant took over."""
        turns = [list(own) for _, own in groupby(self.contents, attrgetter("turn"))]
        for own in turns[:-1]:
            yield self._replace(length=min(own[-1].end + own[-1].media + self.handover, self.length), contents=own)

    def within(self, start: int, token_ids: TokenIds) -> "Spans":
        """Of the prompt that is left when all is cut off but these tokens, which were at `start`."""
        end = start + len(token_ids)
        kept = [
            each._replace(start=max(each.start, start) - start, end=min(each.end, end) - start)
            for each in self.contents
        ]
        contents = [each for each in kept if each.start < each.end]
        return Spans(len(token_ids), contents, self.handover, sink_length(token_ids), is_bare=start > 0)

    def without(self, holes: Sequence[Range]) -> "Spans":
        """Cuts the places of images and audio, which are in order, out of the messages."""
        contents = []
        for content in self.contents or [Content(0, self.length)]:
            inside = [hole for hole in holes if hole[0] < content.end and hole[1] > content.start]
            starts, ends = [content.start, *(end for _, end in inside)], [*(start for start, _ in inside), content.end]
            ranges = [(start, end) for start, end in zip(starts, ends, strict=True) if start < end]
            resumes = [*(start for start, _ in ranges[1:]), content.end]
            pieces = [
                content._replace(start=start, end=end, media=resume - end, follows_media=start > content.start)
                for (start, end), resume in zip(ranges, resumes, strict=False)
            ]
            empty = content_at(content.end, content.end, self.length, content.is_tool, content.turn)
            contents += pieces or [empty._replace(follows_media=True)]
        return self._replace(contents=contents)


def content_at(start: int, end: int, length: int, is_tool: bool, turn: int) -> Content:
    """An empty message is read from the token after it."""
    return Content(min(start, length - 1), min(max(end, start + 1), length), is_tool, turn)
