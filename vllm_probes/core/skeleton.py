"""Finds each message's content among a prompt's tokens, whatever the template adds.

The conversation is rendered again with a stand-in for each message. What surrounds the stand-ins is the
template's own: the skeleton. The prompt is that skeleton with the real contents in the gaps.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from .spans import Range, as_text

# A tokenizer may merge this many tokens at a skeleton's edge with the content beside them.
SOFT_TOKENS = 2


def stand_in(index: int) -> str:
    """Its first and last token may merge with the template. The rest is the same wherever it stands."""
    return f"A qz {index} zq Z"


@dataclass(frozen=True)
class Bone:
    """Tokens of the template between two contents, one character a token. The core is sure to be in the prompt."""

    head: str
    core: str
    tail: str

    @classmethod
    def of(cls, tokens: str, special: frozenset[str], has_head: bool, has_tail: bool) -> "Bone":
        start, end = 0, len(tokens)
        while has_head and start < min(SOFT_TOKENS, end) and tokens[start] not in special:
            start += 1
        while has_tail and end > max(len(tokens) - SOFT_TOKENS, start) and tokens[end - 1] not in special:
            end -= 1
        return cls(tokens[:start], tokens[start:end], tokens[end:])

    def __str__(self) -> str:
        return self.head + self.core + self.tail


class Skeleton:
    def __init__(
        self, token_ids: Sequence[int], replaced: Sequence[int], core_of: Callable[[int], str], special: frozenset[str]
    ) -> None:
        """`token_ids` were rendered with stand-ins for the messages `replaced`; `core_of` gives one's inner tokens."""
        text = as_text(token_ids)
        # A template may leave a message out, repeat it, or move it.
        holes = list(_holes(text, {core_of(index): index for index in replaced}))
        self.messages = [index for _, _, index in holes]
        starts, ends = [0, *(end for _, end, _ in holes)], [*(start for start, _, _ in holes), len(text)]
        self.bones = [
            Bone.of(text[start:end], special, has_head=number > 0, has_tail=number < len(holes))
            for number, (start, end) in enumerate(zip(starts, ends, strict=True))
        ]
        markers = "".join(special.intersection(text))
        self.marker = re.compile(f"[{re.escape(markers)}]") if markers and len(replaced) > 1 else None

    def align(self, prompt: str) -> list[Range] | None:
        """The range of each of `messages`, or None unless the skeleton fits the prompt in exactly one way."""
        if not self.messages:
            return [] if prompt == str(self.bones[0]) else None
        first, *inner, last = self.bones
        low, high = len(first.core), len(prompt) - len(last.core)
        if low > high or not prompt.startswith(first.core) or not prompt.endswith(last.core):
            return None
        places, cursor = [0], low
        for bone in inner:
            if not bone.core or (place := prompt.find(bone.core, cursor, high)) < 0:
                return None
            places.append(place)
            cursor = place + len(bone.core)
        places.append(high)
        ranges = []
        for index, (before, after) in enumerate(zip(self.bones, self.bones[1:], strict=False)):
            start, end = places[index] + len(before.core), places[index + 1]
            # Text that quotes the template could stand in for a bone, and so move words out of their message.
            if self.marker and self.marker.search(prompt, start, end):
                return None
            if index and prompt.find(before.core, places[index] + 1, end) >= 0:
                return None
            ranges.append(_narrow(prompt, start, end, before.tail, after.head))
        return ranges


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the common prefix, by halving, which leaves the comparing to C."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def _narrow(prompt: str, start: int, end: int, before: str, after: str) -> Range:
    """Takes off each end of a range as much of the template's tokens as it still holds."""
    if prompt.startswith(before, start, end):
        start += len(before)
    else:
        start += shared_length(prompt[start:end], before)
    if prompt.endswith(after, start, end):
        return start, end - len(after)
    return start, end - shared_length(prompt[start:end][::-1], after[::-1])


def _holes(text: str, cores: dict[str, int]) -> Iterator[tuple[int, int, int]]:
    """Each stand-in's start, end and message, in one pass however many there are."""
    if not cores:
        return
    lengths, firsts = sorted(set(map(len, cores))), "".join({core[0] for core in cores})
    for found in re.finditer(f"[{re.escape(firsts)}]", text):
        for core in {text[found.start() : found.start() + length] for length in lengths} & cores.keys():
            yield found.start() - 1, found.start() + len(core) + 1, cores[core]
