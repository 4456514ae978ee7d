"""One prompt's way through the server. The choices of an `n > 1` request share it."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

import msgspec

from ..core.messages import Message, Tool
from ..core.spans import Spans, TokenIds
from ..routing.actions import Action, Handoff
from ..routing.decider import Verdict
from ..routing.decision import Decision
from ..routing.rules import GENERATE
from .call import Call
from .served import ServedRules
from .tasks import Decide, Pass, Route


class Status(Enum):
    ADMITTED = auto()
    DECIDED = auto()  # By its scores, or because it cannot have any.
    ENDED = auto()  # Every choice has, and the audit log and the metrics have been told.


class Origin(msgspec.Struct, frozen=True):
    """What rendering knows of a prompt."""

    number: int  # Among its call's prompts.
    spans: Spans | None = None  # None if it arrived already rendered.
    messages: Sequence[Message] | None = None
    tools: Sequence[Tool] | None = None
    is_continued: bool = False  # The client has begun the answer, or has not asked for a new turn.
    obstacle: str | None = None


class RoutedRequest(msgspec.Struct, eq=False):
    id: str
    call: Call
    origin: Origin
    token_ids: TokenIds
    on_end: "Callable[[RoutedRequest], None]"
    lora: str | None = None
    choices: int = 1
    status: Status = Status.ADMITTED
    rules: ServedRules | None = None  # None if it is not scored.
    task: Decide | Route | Pass = msgspec.field(default_factory=Pass)
    spans: Spans | None = None
    demands_format: bool = False
    has_media: bool = False
    is_uncalibrated_length: bool = False
    rank: int | None = None  # The data-parallel rank that it takes its plan to.
    seal: Callable[[Verdict], str] | None = None  # On a prefill node: packs the verdict for the decode node.
    verdict: Verdict | None = None
    decision: Decision | None = None
    action: Action = GENERATE  # What is done, which may be less than the route asks for.
    is_queued: bool = False  # vLLM has taken it, and so will end it.
    upstream_id: str | None = None  # Of the answer, on the server that it was handed off to.
    finish_reasons: list[str] = []

    @property
    def is_monitored(self) -> bool:
        return self.rules is not None and bool(self.rules.file.monitors)

    def decide(self, verdict: Verdict) -> None:
        """The first choice's verdict is every choice's."""
        if self.status is Status.ADMITTED and self.rules is not None:
            route = self.task if isinstance(self.task, Route) else None
            self.decision, action = self.rules.interpret(
                verdict, self.demands_format, self.origin.is_continued, bool(route and route.stays)
            )
            self.decision.media_unscored, self.verdict, self.status = self.has_media, verdict, Status.DECIDED
            self.action = action if route else GENERATE
            if self.rank is not None:
                self.rules.informed.add(self.rank)

    @property
    def awaits_handoff(self) -> bool:
        return self.call.hands_off and isinstance(self.action, Handoff)

    def leave_unscored(self, reason: str, action: str = "generate") -> None:
        self.decision = Decision(action=action, policy=self.call.policy.policy.digest, error=reason)
        self.rules, self.task, self.status = None, Pass(), Status.DECIDED

    def reject(self, reason: str) -> str:
        """Returns the message for the client."""
        self.end_unanswered("refused", reason)
        self.call.rejection = f"vllm-probes cannot route this request: {reason}"
        return self.call.rejection

    def end_unanswered(self, finish_reason: str, error: str | None) -> None:
        """Before it reached the engine."""
        if error:
            self.leave_unscored(error, "error")
        self.choices = 1
        self.end(finish_reason)

    def end(self, finish_reason: str) -> None:
        """Of one choice."""
        self.finish_reasons.append(finish_reason)
        self.call.has_ended_choice = True
        if len(self.finish_reasons) == self.choices and not self.awaits_handoff:
            self._close()

    def end_handoff(self, outcome: str) -> None:
        if self.status is not Status.ENDED:
            self.finish_reasons = [outcome]
            self._close()

    def _close(self) -> None:
        self.status = Status.ENDED
        self.on_end(self)
