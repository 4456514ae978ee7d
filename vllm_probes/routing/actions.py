"""What a route does. An action states its effect on the engine, and what it adds to the answer."""

from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar


class Effect(IntEnum):
    """All that the scheduler knows of an action."""

    GENERATE = 0
    END = 1  # The request ends with its prefill.
    INSERT = 2  # The action's `lead` is prefilled, and generation goes on from there.


@dataclass(frozen=True)
class Action:
    kind: ClassVar[str]
    effect: ClassVar[Effect] = Effect.GENERATE

    @property
    def lead(self) -> str:
        """The operator's text at the start of the answer,"""
        return ""

    @property
    def trail(self) -> str:
        """and at its end."""
        return ""

    def without_lead(self) -> "Action":
        """What is left when the client has begun the answer itself."""
        return self

    def without_texts(self) -> "Action":
        """What is left when the client demands a schema or a tool call."""
        return self

    def __str__(self) -> str:
        return " ".join([self.kind, *(repr(text) for text in (self.lead, self.trail) if text)])


@dataclass(frozen=True)
class Generate(Action):
    kind = "generate"


@dataclass(frozen=True)
class TextAction(Action):
    text: str

    def __post_init__(self) -> None:
        if not (isinstance(self.text, str) and self.text.strip()):
            raise ValueError(f"{self.kind} needs a non-empty text")


@dataclass(frozen=True)
class Respond(TextAction):
    kind, effect = "respond", Effect.END

    @property
    def lead(self) -> str:
        return self.text


@dataclass(frozen=True)
class Suffix(TextAction):
    kind = "suffix"

    @property
    def trail(self) -> str:
        return self.text

    def without_texts(self) -> Action:
        return Generate()


@dataclass(frozen=True)
class Prefix(TextAction):
    suffix: str = ""
    kind, effect = "prefix", Effect.INSERT

    @property
    def lead(self) -> str:
        return self.text

    @property
    def trail(self) -> str:
        return self.suffix

    def without_lead(self) -> Action:
        return Suffix(self.suffix) if self.suffix else Generate()

    def without_texts(self) -> Action:
        return Generate()


@dataclass(frozen=True)
class Handoff(Action):
    """Another server answers."""

    url: str
    model: str | None
    api_key_env: str | None
    timeout: float
    falls_back: bool  # Whether this server answers when that one fails.
    shares_tokenizer: bool  # Whether token ids mean the same there.
    kind, effect = "handoff", Effect.END

    def __str__(self) -> str:
        return f"{self.kind} to {self.url}"


def respond(text: str) -> Action:
    """Answer with this text and generate nothing."""
    return Respond(text)


def prefix(text: str) -> Action:
    """Start the answer with this text, then generate."""
    return Prefix(text)


def generate() -> Action:
    return Generate()
