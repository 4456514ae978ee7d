"""What the front end, the scheduler and the model runner tell each other.

front end --Task--> scheduler --StepOrders--> runner --StepScores--> scheduler --Reply--> front end
"""

from dataclasses import dataclass

import msgspec
import numpy as np

from ..core.regions import Region, Regions
from ..routing.decider import Decider, Verdict


class Plan(msgspec.Struct):
    """One version of one policy, as the scheduler needs it. It travels with requests until one is answered."""

    decider: Decider
    leads: dict[int, list[int]]  # By route: the tokens of its prefix.
    slots: list[int]  # By steer entry: its place among the workers' transforms.


class _Task(msgspec.Struct, tag=True, omit_defaults=True, gc=False):
    pass


class Decide(_Task):
    """Score the prompt, say what would happen, and end it."""

    plan: tuple[str, int]  # Whose plan, and its version.
    views: list[Regions]


class Route(Decide):
    """Score the prompt, and act on it."""

    max_tokens: int = 0  # The client's own limit. A monitored request runs one token past it.
    may_insert: bool = True  # Not when the client demands a format, or has begun the answer.
    opening: list[int] = []  # Ends the model's reasoning, ahead of a prefix.
    family: str = ""  # The choices of one prompt share this, and so one verdict.
    choices: int = 1
    verdict: Verdict | None = None  # Already reached, so nothing is scored.
    stays: bool = False  # Generate, even if the route would end the request.


class Pool(_Task):
    """Return the pooled scores of these regions, and end the request."""

    regions: list[Region]


class Capture(_Task):
    """Return the activations from this position on, and end the request."""

    start: int


class Pass(_Task):
    """Leave the request alone."""


Task = Decide | Route | Pool | Capture | Pass


class Order(msgspec.Struct, frozen=True):
    """Goes with a request each time it is sent to the runner, so it survives preemption."""

    regions: list[Region] | None = None
    capture_start: int | None = None
    strengths: dict[int, float] | None = None  # By slot.


class StepOrders(msgspec.Struct, frozen=True):
    orders: dict[str, Order]  # By request.
    copies: dict[int, int]  # Blocks of the score table, by target. All are read before any is written.


class StepScores(msgspec.Struct, frozen=True):
    finished: list[str]  # The requests whose prompts ended in this step,
    counts: list[int]  # how many rows each has,
    rows: np.ndarray | None  # and the rows: pooled regions, or captured tokens.
    tokens: np.ndarray | None  # [rows, watched columns], for the tokens that requests fed in to be sampled from.
    token_starts: np.ndarray | None  # By request of the batch. None if each has one row.
    spare_blocks: range  # Of the score table, beyond the KV cache's.


class Reply(msgspec.Struct, array_like=True, gc=False):
    """One a step for each front end, ahead of the outputs that it is about."""

    verdicts: dict[str, Verdict]  # By request, with its first output.
    rows: dict[str, bytes]  # Float32, for Pool and Capture.
    watched: list[str]  # The step's requests, and `StepScores.tokens` and `token_starts`.
    tokens: bytes = b""
    token_starts: list[int] | None = None


@dataclass(eq=False)
class Errand:
    """A prompt of our own, for fitting or a canary. It has no policy and no answer."""

    task: Pool | Capture
    rows: bytes = b""
