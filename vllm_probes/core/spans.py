"""Where a prompt's messages lie among its tokens, and which of them each span reads."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

Range = tuple[int, int]
TokenIds = Sequence[int] | np.ndarray


def as_text(token_ids: TokenIds) -> str:
    """One character per token, so that string search finds runs of tokens at C speed."""
    return np.asarray(token_ids, "<u4").tobytes().decode("utf-32-le", "surrogatepass")


class Content(NamedTuple):
    """The tokens of one message's own content. Only messages from the user and from tools have one."""

    start: int
    end: int
    is_tool: bool = False
    turn: int = 0  # Equal for messages that no assistant message separates.


class Spans(NamedTuple):
    length: int  # Of the prompt.
    contents: list[Content]  # In order; none is empty.
    handover: int = 0  # Tokens from the end of a user message to the end of the assistant's header.

    def ranges(self, span: str) -> list[Range]:
        """Without a user message the prompt counts as one. Only `tool` and `response` can have no range."""
        whole = [(0, self.length)]
        if span == "last_user":
            users = [content for content in self.contents if not content.is_tool]
            return [content[:2] for content in users if content.turn == users[-1].turn] or whole
        if span == "untrusted":
            return [content[:2] for content in self.contents] or whole
        if span == "tool":
            return [content[:2] for content in self.contents if content.is_tool]
        return whole if span == "prompt" else []

    def handover_token(self, span: str) -> int:
        """The token that `mean_last` adds. It precedes any reasoning switch, so request options do not move it."""
        return min(self.ranges(span)[-1][1] + self.handover, self.length) - 1

    def earlier_turns(self) -> Iterator["Spans"]:
        """The prompt as it stood before each of the assistant's earlier messages, latest first."""
        for index in range(len(self.contents) - 1, 0, -1):
            previous = self.contents[index - 1]
            if previous.turn != self.contents[index].turn:
                yield Spans(min(previous.end + self.handover, self.length), self.contents[:index], self.handover)


def content_at(start: int, end: int, length: int, is_tool: bool, turn: int) -> Content:
    """An empty message is read from the token after it."""
    return Content(min(start, length - 1), min(max(end, start + 1), length), is_tool, turn)
