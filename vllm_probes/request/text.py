"""An answer's text that remembers which of it is the operator's."""

from typing import NamedTuple


class Insert(NamedTuple):
    """The operator's text, and the tokens that stand for it among the answer's."""

    text: str = ""
    tokens: int = 0
    opening: tuple[int, ...] = ()  # Those of its first tokens that only end the model's reasoning.
    ends_answer: bool = False  # A canned reply or a monitor's stop: the model's own answer is absent, or cut off.


NOTHING = Insert()


class FramedText(str):
    """vLLM joins an answer's pieces with `+` and hands the result to its parsers, which can then leave ours alone."""

    lead: Insert
    own: str
    trail: Insert

    def __new__(cls, lead: Insert, own: str, trail: Insert) -> "FramedText":
        text = super().__new__(cls, lead.text + own + trail.text)
        text.lead, text.own, text.trail = lead, own, trail
        return text

    def __add__(self, other: str) -> "FramedText":
        later = framed(other)
        if not (self and later):
            return self or later
        return FramedText(self.lead, self.own + self.trail.text + later.lead.text + later.own, later.trail)

    def __radd__(self, other: str) -> "FramedText":
        return framed(other) + self

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str.__str__(self),)


def framed(text: str) -> FramedText:
    return text if isinstance(text, FramedText) else FramedText(NOTHING, text, NOTHING)
