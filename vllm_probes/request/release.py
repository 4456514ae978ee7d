"""Holds a monitored answer's tokens back until they are cleared."""

from collections.abc import Sequence
from enum import Enum, auto

from .monitor import AnswerMonitor


class Ending(Enum):
    STOPPED = auto()  # By a monitor.
    FAILED = auto()  # A score that a monitor needs is broken.
    LENGTH = auto()  # At the client's `max_tokens`.


class Release:
    """A token is scored when it is fed back in, so the answer runs one token behind the model."""

    def __init__(self, monitor: AnswerMonitor, room: int, holdback: int) -> None:
        self.monitor, self.room, self.holdback = monitor, room, holdback
        self.held: list[int] = []  # Its last token is not scored yet.
        self.stop_text = ""

    def advance(self, new: Sequence[int], scores: Sequence[Sequence[float]]) -> tuple[int, Ending | None]:
        """`scores[i]` are those of the token before `new[i]`. Returns how many of `new` it took, and any ending."""
        for taken, (token, previous) in enumerate(zip(new, scores, strict=True)):
            stopper = self.monitor.push(previous) if self.held else None
            if self.monitor.failed or stopper:
                self.stop_text = stopper.stop or "" if stopper else ""
                return taken, Ending.STOPPED if stopper else Ending.FAILED
            if self.room <= 0:  # This was the extra step.
                return taken, Ending.LENGTH
            self.held.append(token)
            self.room -= 1
        return len(new), None

    def take(self, everything: bool) -> list[int]:
        """The tokens that may be sent."""
        count = len(self.held) if everything else max(len(self.held) - 1 - self.holdback, 0)
        cleared, self.held = self.held[:count], self.held[count:]
        return cleared
