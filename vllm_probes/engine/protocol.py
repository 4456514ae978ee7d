"""What the front end, the scheduler and the model runner tell each other.

front end --Stamp, Plan--> scheduler --Order--> runner --StepScores--> scheduler --Carrier--> front end
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
import numpy as np
from vllm.v1.outputs import ModelRunnerOutput

from ..core.readout import Readout, Regions
from ..routing.decider import Decider
from ..routing.schema import PolicyFile

# Keys of a request's trace_headers. vLLM copies only W3C trace headers there, so clients cannot set these.
STAMP, PLAN = "vllm-probes-stamp", "vllm-probes-plan"
# A key of an output's kv_transfer_params. The front end removes it before vLLM can echo it.
CARRIER = "vllm_probes"


class Stamp(msgspec.Struct, omit_defaults=True):
    """What to do with one request."""

    regions: Regions
    # "pass" leaves a request unscored. "decide", "pool" (scores) and "capture" (activations) end it at the prefill.
    task: str = "route"
    plan: str = ""  # Names the request's Plan, which is parsed once.
    max_tokens: int = 0  # The client's own limit. A monitored request runs one token past it.
    constrained: bool = False
    opening: list[int] = []  # Ends the model's reasoning, ahead of a prefix.
    family: str = ""  # The choices of one prompt share this, and so one decision.
    choices: int = 1


class Plan(msgspec.Struct):
    """One version of the policy. It travels with each request, so a reload needs no coordination."""

    policy: dict[str, Any]
    readout: Readout
    biases: dict[str, float]
    watched: list[str]
    prefixes: dict[str, list[int]]  # By route.

    @classmethod
    def of(cls, decider: Decider, prefixes: dict[str, list[int]]) -> "Plan":
        return cls(
            decider.policy.model_dump(exclude_none=True), decider.readout, decider.biases, decider.watched, prefixes
        )

    def decider(self) -> Decider:
        return Decider(PolicyFile.model_validate(self.policy), self.readout, self.biases, self.watched)


class Order(NamedTuple):
    """Goes with a request each time it is sent to the runner, so it survives preemption."""

    regions: list[tuple[int, int, int, int]]  # Empty once the request is routed.
    capture: bool = False
    strengths: list[float] | None = None  # One per `steer` entry.

    @staticmethod
    def of(new_request: Any) -> "Order":
        return getattr(new_request, "probe_order", None) or Order([])  # vLLM's warm-up requests have none.


class StepScores(NamedTuple):
    prompts: dict[str, np.ndarray]  # By request: [regions, columns], for prompts that finished.
    tokens: np.ndarray | None  # [batch, response columns], for the last token that each request fed in.


@dataclass(slots=True)
class ScoredOutput(ModelRunnerOutput):
    scores: StepScores | None = None
