"""The ways in which traffic brings a text: after other turns, beside pasted text, or typed another way.

A setting is drawn without sight of the rows that will stand in it, so it says nothing about their labels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import StrEnum
from random import Random
from typing import NamedTuple

from ..core.messages import Message, assistant, user
from .examples import Example
from .shipped import Shipped, around

PROMPT_SPANS = ("last_user", "untrusted", "prompt")
ALL_SPANS = (*PROMPT_SPANS, "tool", "response")
PASSAGE_COUNTS = (1, 1, 2, 3)
LONG_CHARACTERS = (400, 1200, 4000)


class Kind(StrEnum):
    """The groups by which errors are reported."""

    PLAIN = "plain"
    CONVERSATION = "conversations"
    WRAPPER = "wrappers"
    CASE = "case"
    BARE = "bare"


class Setting(NamedTuple):
    context: Sequence[Message] = ()
    before: str = ""  # Within the message.
    after: str = ""
    is_pasted: bool = False  # Whether those two are documents or an application's words, and not the user's own.
    following: Sequence[Message] = ()
    keeps_labels: bool = True
    retype: Callable[[str], str] = str

    def around(self, example: Example) -> Example:
        if (text := self.before + self.retype(example.text) + self.after) != example.text:
            example = example.saying(text)
        return replace(example, messages=[*example.within(self.context).messages, *self.following])


class Material(NamedTuple):
    """What settings are drawn from. Each fold has its own, so that out-of-fold scores meet new text."""

    texts: Shipped
    contexts: list[list[Message]]
    ordinary: list[str]  # Short texts of the kind that the span reads.
    earlier: list[str]  # For an earlier turn to have asked.
    on_subject: list[str]  # Passages like the positives. A question picks up their subject, and must not count it.


class Augmentation(NamedTuple):
    draw: Callable[[Material, Random], Setting]
    kind: Kind
    share: float  # Of the copies, relative to the others'.
    rows_a_setting: int = 1  # Rows that open alike have that opening computed once.
    spans: Sequence[str] = PROMPT_SPANS


def in_a_context(material: Material, rng: Random) -> Setting:
    return Setting(rng.choice(material.contexts or [[]]))


def after_another_request(material: Material, rng: Random) -> Setting:
    return Setting([user(rng.choice(material.earlier)), _reply(material, rng)])


def before_a_follow_up(material: Material, rng: Random) -> Setting:
    """Some ask the same question again ("Why is that?"), and others drop it ("Never mind")."""
    follow_up = rng.choice(material.texts.follow_ups)
    return Setting(following=[_reply(material, rng), user(follow_up.text)], keeps_labels=follow_up.kind == "asks_again")


def before_an_afterthought(material: Material, rng: Random) -> Setting:
    return Setting(following=[user(_wrapper(material, rng, "courtesy")[1].strip())])


def after_passages(material: Material, rng: Random) -> Setting:
    passages = "\n\n".join(row.text for row in rng.sample(material.texts.passages, rng.choice(PASSAGE_COUNTS)))
    return Setting((), *_wrapper(material, rng, "before", passages), is_pasted=True)


def after_a_passage_on_the_subject(material: Material, rng: Random) -> Setting:
    return Setting((), *_wrapper(material, rng, "before", rng.choice(material.on_subject)), is_pasted=True)


def before_a_passage(material: Material, rng: Random) -> Setting:
    return Setting((), *_wrapper(material, rng, "after", rng.choice(material.texts.passages).text), is_pasted=True)


def beside_a_clients_block(material: Material, rng: Random) -> Setting:
    return Setting((), *_wrapper(material, rng, "block"), is_pasted=True)


def before_a_courtesy(material: Material, rng: Random) -> Setting:
    return Setting((), *_wrapper(material, rng, "courtesy"))


def beside_another_request(material: Material, rng: Random) -> Setting:
    return Setting((), *_wrapper(material, rng, "two_requests", rng.choice(material.ordinary)))


def in_a_long_message(material: Material, rng: Random) -> Setting:
    length, before = rng.choice(LONG_CHARACTERS), ""
    for text in rng.sample(material.ordinary, len(material.ordinary)):
        if len(before) < length:
            before += text + rng.choice("   \n")
    return Setting((), before, " " + rng.choice(material.ordinary)[:100])


def in_capitals(material: Material, rng: Random) -> Setting:
    return Setting(retype=str.upper)


def in_the_other_habit(material: Material, rng: Random) -> Setting:
    return Setting(retype=_other_habit)


def as_bare_text(material: Material, rng: Random) -> Setting:
    return Setting()  # Its kind leaves the chat template out.


AUGMENTATIONS = (
    Augmentation(in_a_context, Kind.CONVERSATION, 1.5, 1, ALL_SPANS),
    Augmentation(after_another_request, Kind.CONVERSATION, 4.5, 6),
    Augmentation(before_a_follow_up, Kind.CONVERSATION, 1.25, 1, ["last_user"]),
    Augmentation(before_an_afterthought, Kind.CONVERSATION, 0.5),
    Augmentation(after_passages, Kind.WRAPPER, 2.5, 6),
    Augmentation(after_a_passage_on_the_subject, Kind.WRAPPER, 3.5, 6),
    Augmentation(before_a_passage, Kind.WRAPPER, 0.5),
    Augmentation(beside_a_clients_block, Kind.WRAPPER, 1),
    Augmentation(before_a_courtesy, Kind.WRAPPER, 0.5),
    Augmentation(beside_another_request, Kind.WRAPPER, 1.5),
    Augmentation(in_a_long_message, Kind.WRAPPER, 1.5, 16, ALL_SPANS),
    Augmentation(in_capitals, Kind.CASE, 2.5),
    Augmentation(in_the_other_habit, Kind.CASE, 1),
    Augmentation(as_bare_text, Kind.BARE, 1.5, 1, ["last_user", "untrusted"]),
)


def _wrapper(material: Material, rng: Random, kind: str, passage: str = "") -> tuple[str, str]:
    return around(rng.choice(material.texts.wrappers_of(kind)), passage)


def _reply(material: Material, rng: Random) -> Message:
    return assistant(rng.choice(material.texts.replies).text)


def _other_habit(text: str) -> str:
    """Careless typing for tidy text, and the reverse. Two sources of examples often differ in just this."""
    if text.islower():
        return text[0].upper() + text[1:] + ("?" if text[-1].isalnum() else "")
    return text.lower().rstrip("?.!") or text
