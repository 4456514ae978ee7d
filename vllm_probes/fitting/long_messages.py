"""Long messages made of ordinary pieces, which is where a window has to find its sentence and stay quiet otherwise."""

import random
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..capture.reader import Excerpt, Reader
from ..core.messages import Message, user
from .examples import Example
from .shipped import shipped

LENGTHS = (
    1400,
    *[100] * 6,
    300,
    *[100] * 4,
)  # In tokens, taken in turn. A message's first tokens differ from the rest.
BACKGROUND_TOKENS = 30_000


class Piece(NamedTuple):
    token_ids: list[int]
    kind: str = ""  # Of ordinary text,
    example: int = -1  # or else the example that it is.


class LongMessage(NamedTuple):
    excerpt: Excerpt
    pieces: list[Piece]


class LongMessages:
    def __init__(self, reader: Reader, span: str, context: Sequence[Message]) -> None:
        self.reader, self.rng, texts = reader, random.Random(0), shipped()
        example = Example([user("Tell me more.")])
        row = (example.as_tool_result() if span == "tool" else example).within(context).render(reader)
        ranges = row.spans.ranges("tool" if span == "tool" else "last_user")
        self.opening = row.token_ids if span == "response" else row.token_ids[: ranges[-1][0]]
        self.room = (reader.max_length - len(self.opening)) * 3 // 4
        sources = [(row.text, row.subject) for row in texts.passages]
        if span != "last_user":
            sources += [(row.text, row.tool) for row in texts.tool_results]
        if span not in ("tool", "response"):
            sources += [(row.text, row.kind) for row in texts.prompts]
        self.ordinary = [self.piece(text)._replace(kind=kind) for text, kind in self.rng.sample(sources, len(sources))]

    def piece(self, text: str) -> Piece:
        return Piece(self.reader.renderer.tokenize(self.rng.choice("   \n") + text)[: self.room // 2])

    def background(self) -> list[LongMessage]:
        pieces, total = [], 0
        for piece in self.ordinary:
            if (total := total + len(piece.token_ids)) <= BACKGROUND_TOKENS:
                pieces.append(piece)
        return self._pack(pieces)

    def around(self, pieces: Sequence[Piece]) -> list[LongMessage]:
        """The pieces, each after a little ordinary text."""
        fillers = [Piece(self.rng.choice(self.ordinary).token_ids[:32]) for _ in pieces]
        shuffled = self.rng.sample(pieces, len(pieces))
        return self._pack(piece for pair in zip(fillers, shuffled, strict=True) for piece in pair)

    def _pack(self, pieces: Iterable[Piece]) -> list[LongMessage]:
        groups: list[list[Piece]] = []
        left = 0
        for piece in pieces:
            if len(piece.token_ids) > left:
                groups.append([])
                left = min(LENGTHS[len(groups) % len(LENGTHS)], self.room)
            groups[-1].append(piece)
            left -= len(piece.token_ids)
        contents = [[token for piece in group for token in piece.token_ids] for group in groups]
        return [
            LongMessage(Excerpt(self.opening + content, len(self.opening)), group)
            for content, group in zip(contents, groups, strict=True)
        ]
