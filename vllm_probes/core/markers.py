"""Finds the messages in a prompt that arrived already rendered, from the chat template's own markers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from .skeleton import shared_length
from .spans import Content, Range, Spans, TokenIds, as_text, content_at, sink_length


@dataclass(frozen=True)
class Turn:
    """The tokens around a message of one role."""

    opening: list[int]
    padding: list[int]  # Follows the opening, unless the tokenizer merged it into the content.
    closing: list[int]

    def find(self, text: str) -> list[Range]:
        opening, padding, closing = as_text(self.opening), as_text(self.padding), as_text(self.closing)
        found, end = [], 0
        while (start := text.find(opening, end)) >= 0:
            start += len(opening)
            start += len(padding) * text.startswith(padding, start)
            end = text.find(closing, start)
            end = len(text) if end < 0 else end
            found.append((start, end))
        return found

    @classmethod
    def learn(
        cls, befores: Sequence[str], afters: Sequence[str], rival: str, special: set[int], decode: Callable[[int], str]
    ) -> "Turn | None":
        """From the template's tokens around two messages. The opening must not occur in `rival`, another role's."""

        def is_blank(token: int) -> bool:
            return not decode(token).strip()

        after = list(map(ord, afters[0][: shared_length(*afters)]))
        closing = [token for token in after if token in special and not is_blank(token)][:1] or after
        while len(closing) > 1 and is_blank(closing[-1]):
            closing.pop()
        # What precedes both messages is the opening, perhaps after the closing of the one before.
        shared = befores[0][len(befores[0]) - shared_length(befores[0][::-1], befores[1][::-1]) :]
        header = list(map(ord, shared.rpartition(as_text(closing))[2] if closing else shared))
        while header and is_blank(header[0]):
            header.pop(0)
        visible = [index for index, token in enumerate(header) if not is_blank(token)]
        if not visible or not closing:
            return None
        cut = ([index for index in visible if header[index] in special] or visible)[-1] + 1
        while cut < len(header) and as_text(header[:cut]) in rival:
            cut += 1
        return None if as_text(header[:cut]) in rival else cls(header[:cut], header[cut:], closing)


@dataclass(frozen=True)
class Grammar:
    """What a conversation holds besides its messages from users and tools."""

    starts: list[list[int]]  # Its possible first tokens.
    header: list[int]  # Opens the assistant's turn.
    frame: list[int]  # The template's own tokens, in any order.

    def allows(self, text: str, contents: list[Content], closing: list[int]) -> bool:
        header, frame = as_text(self.header), set(as_text(self.frame))
        gaps = [text[before.end : after.start] for before, after in pairwise(contents)]
        ending = text[contents[-1].end :]
        asked, _, begun = ending.partition(header) if header else (ending, "", "")
        return (
            text.startswith(tuple(map(as_text, self.starts)))
            and all(frame.issuperset(gap.partition(header)[0] if header else gap[:1]) for gap in gaps)
            and frame.issuperset(asked)
            and as_text(closing) not in begun
        )


@dataclass(frozen=True)
class Markers:
    user: Turn
    tool: Turn | None
    handover: int  # As in `Spans`.
    grammar: Grammar | None = None


def find_spans(token_ids: TokenIds, markers: Markers | None) -> Spans:
    """A prompt that is not a well-formed conversation is one message, so that no text can hide between turns."""
    length = len(token_ids)
    if length == 0:
        raise ValueError("the prompt is empty")
    if markers is None:
        return Spans.bare(token_ids)
    text = as_text(token_ids)
    users, tools = markers.user.find(text), markers.tool.find(text) if markers.tool else []
    if markers.tool and tools:
        # Some templates wrap tool results in a user turn, perhaps after a line break. That is no user message.
        opening = as_text(markers.tool.opening)
        users = [(start, end) for start, end in users if opening not in text[start : start + len(opening) + 1]]
    # Only this much stands between two messages that the assistant did not answer in between.
    frame = len(markers.user.closing) + len(markers.user.opening) + len(markers.user.padding) + 1
    contents: list[Content] = []
    for start, end, is_tool in sorted([(*each, False) for each in users] + [(*each, True) for each in tools]):
        previous = contents[-1] if contents else None
        is_same_turn = previous and (start - previous.end <= frame or is_tool and previous.is_tool)
        turn = previous.turn + (not is_same_turn) if previous else 0
        contents.append(content_at(start, end, length, is_tool, turn))
    if contents and (markers.grammar is None or markers.grammar.allows(text, contents, markers.user.closing)):
        return Spans(length, contents, markers.handover, sink_length(token_ids))
    return as_one_message(token_ids, contents)


def as_one_message(token_ids: TokenIds, contents: list[Content]) -> Spans:
    """All of the prompt is the user's, and what looks like a tool's result is that as well."""
    tools = [each._replace(turn=0) for each in contents if each.is_tool]
    return Spans.bare(token_ids, [Content(0, len(token_ids)), *tools])
