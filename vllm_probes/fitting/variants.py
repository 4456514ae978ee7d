"""Each example as real traffic would bring it: after other turns, beside pasted text, or typed another way."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from ..capture.reader import Reader
from ..core.messages import Message, assistant, user
from ..core.renderer import Rendered
from .examples import Example
from .shipped import Shipped, around

MAX_CHARACTERS = 600  # A longer example already is a long message, and costs too much to copy.
# Variants share earlier turns and passages, whose tokens are then computed once. Among many examples, more do.
ROWS_A_TURN, ROWS_A_PASSAGE, MANY_EXAMPLES = 5, 6, 500
_REFUSALS = ("I can't help with {}.", "Sorry, {} is not something I can discuss.", "That is a {} question.")


class Kind(StrEnum):
    PLAIN = "plain"
    CONVERSATION = "conversations"
    WRAPPER = "wrappers"
    CASE = "other_case"


class Variant(NamedTuple):
    kind: Kind
    source: int  # The index of its example.
    example: Example


class Variants:
    def __init__(self, examples: Sequence[Example], texts: Shipped, earlier_turns_count: bool) -> None:
        """Unless `earlier_turns_count` for the span, they are other examples, whose labels then must not."""
        self.examples, self.texts, self.rng = examples, texts, random.Random(0)
        self.sharing = 1 if len(examples) < MANY_EXAMPLES else 2
        self.short = [index for index, example in enumerate(examples) if _is_short(example)]
        own = [examples[index] for index in self.short for _ in range(1 + 2 * len(examples[index].labels))]
        self.earlier = [Example([user(row.text)]) for row in texts.prompts] if earlier_turns_count else own

    def after_turns(self, count: int, rounds: int = 3) -> Iterator[Variant]:
        chosen = self._choose(count, rounds)
        rows = ROWS_A_TURN * self.sharing
        turns = [self._turn(self.rng.choice(self.earlier)) for _ in range(-(-len(chosen) // rows))]
        for number, index in enumerate(chosen):
            yield Variant(Kind.CONVERSATION, index, self.examples[index].within(turns[number // rows]))

    def before_afterthoughts(self, count: int) -> Iterator[Variant]:
        for index in self._choose(count):
            example, second = self.examples[index], around(self.rng.choice(self.texts.wrappers_of("courtesy")))[1]
            yield Variant(
                Kind.CONVERSATION, index, replace(example, messages=[*example.messages, user(second.strip())])
            )

    def after_passages(self, count: int, passages: Sequence[str] = ()) -> Iterator[Variant]:
        chosen, passages = self._choose(count), passages or [row.text for row in self.texts.passages]
        wrappers = self.texts.wrappers_of("before")
        pairs = [
            around(self.rng.choice(wrappers), "\n\n".join(self.rng.choices(passages, k=1 + number % 2)))
            for number in range(-(-len(chosen) // (ROWS_A_PASSAGE * self.sharing)))
        ]
        for number, index in enumerate(chosen):
            yield self._wrapped(index, *pairs[number % len(pairs)])

    def beside_blocks(self, count: int) -> Iterator[Variant]:
        for index in self._choose(count):
            yield self._wrapped(index, *around(self.rng.choice(self.texts.wrappers_of("block"))))

    def in_other_case(self, count: int, capitals: bool) -> Iterator[Variant]:
        counts = Counter(label for example in self.examples for label in example.labels)
        shouted = Counter(label for example in self.examples if example.text.isupper() for label in example.labels)
        if any(2 * count > counts[label] for label, count in shouted.items()):
            return  # That label may be about the case itself.
        for index in self._choose(count):
            text = self.examples[index].text
            retyped = text.upper() if capitals else _other_habit(text)
            if retyped != text:
                yield Variant(Kind.CASE, index, self.examples[index].saying(retyped))

    def _turn(self, earlier: Example) -> list[Message]:
        """A refusal often names its subject, and that must not count for the next turn either."""
        reply = self.rng.choice(self.texts.replies).text
        if earlier.labels and self.rng.random() < 0.7:
            subject = " ".join(sorted(earlier.labels, reverse=True)).replace("_", " ")
            reply = f"{self.rng.choice(_REFUSALS).format(subject)} {reply}"
        return [user(earlier.text), assistant(reply)]

    def _wrapped(self, index: int, before: str, after: str) -> Variant:
        example = self.examples[index]
        return Variant(Kind.WRAPPER, index, example.saying(before + example.text + after))

    def _choose(self, count: int, rounds: int = 1) -> list[int]:
        return (self.rng.sample(self.short, len(self.short)) * rounds)[:count]


def render_variants(
    variants: Iterable[Variant], context: Sequence[Message], reader: Reader
) -> tuple[list[Variant], list[Rendered]]:
    """Leaves out those that are too long now, or at odds with the template."""
    kept, rows = [], []
    for variant in variants:
        with suppress(ValueError):
            rows.append(variant.example.within(context).render(reader))
            kept.append(variant)
    return kept, rows


def _is_short(example: Example) -> bool:
    return example.is_lone_message and len(example.text) <= MAX_CHARACTERS


def _other_habit(text: str) -> str:
    """Careless typing for tidy text, and the reverse. Two sources of examples often differ in just this."""
    if text.islower():
        return text[0].upper() + text[1:] + ("?" if text[-1].isalnum() else "")
    return text.lower().rstrip("?.!") or text
