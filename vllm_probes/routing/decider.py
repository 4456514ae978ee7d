"""From a prompt's scores to what happens to it. The scheduler and the offline commands share this."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from ..core.readout import Readout
from .router import Route, Router
from .schema import PolicyFile


@dataclass
class Decision:
    """What was done to one prompt. `RoutedLLM` outputs carry one as `.probes`, read like a dict or by attribute."""

    route: str | None = None
    action: str = "generate"
    policy: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    shadow_route: str | None = None
    steered: list[str] = field(default_factory=list)
    shadow_steered: list[str] = field(default_factory=list)
    monitors: list[str] = field(default_factory=list)
    shadow_monitors: list[str] = field(default_factory=list)
    stopped_by: str | None = None
    refusal: bool = False  # The canned reply took the API's refusal form.
    prefix_omitted: bool = False
    error: str | None = None

    def __getitem__(self, key: str) -> Any:
        return vars(self)[key]

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def report(self, scores: bool = True) -> dict[str, Any]:
        """Route, action and policy, and of the rest whatever applies."""
        return {
            key: value
            for key, value in vars(self).items()
            if key in ("route", "action", "policy") or (scores if key == "scores" else value)
        }


@dataclass
class Decider:
    policy: PolicyFile
    readout: Readout
    biases: dict[str, float]  # With the policy's offsets, in the readout's order.
    watched: list[str]  # The probes that read the response, not the prompt.

    @cached_property
    def routers(self) -> tuple[Router, Router]:
        """The enforcing routes, and all of them."""
        routes = [(entry, Route(entry.name, entry.predicate, entry.action)) for entry in self.policy.routes]
        enforced = Router(route for entry, route in routes if self.policy.enforces(entry))
        return enforced, Router(route for _, route in routes)

    @cached_property
    def _optional(self) -> set[str]:
        """The probes whose failure may not fail a request, because only shadow entries use them."""
        if self.policy.is_shadow:
            return set(self.biases)
        used = [
            (name, self.policy.enforces(entry)) for entry in self.policy.entries for name in entry.predicate.names()
        ]
        return {name for name, _ in used} - {name for name, enforced in used if enforced}

    def decide(self, raw_scores: np.ndarray | None, constrained: bool = False) -> Decision:
        """`constrained` says that the client demanded a schema or a tool call. The action `error` fails the request."""
        values = [math.nan] * len(self.biases) if raw_scores is None else raw_scores.tolist()
        scores = {name: value + bias for (name, bias), value in zip(self.biases.items(), values, strict=True)}
        for name in self.watched:
            del scores[name]
        broken = [name for name, score in scores.items() if not score < math.inf]
        decision = Decision(scores={name: score for name, score in scores.items() if math.isfinite(score)})
        if broken:
            decision.error = f"a probe score is {'missing' if raw_scores is None else 'not finite'}"
            if not self._optional.issuperset(broken):
                decision.action = "error"
                return decision

        fired = {name: score >= 0 for name, score in scores.items()}
        enforced, everything = self.routers
        if route := enforced.first(fired):
            decision.route, decision.action = route.name, route.action.kind
            decision.refusal = constrained and decision.action == "respond"
            if constrained and decision.action == "prefix":
                decision.action, decision.prefix_omitted = "generate", True
        has_shadow = len(everything.routes) > len(enforced.routes)
        if has_shadow and not broken and (shadow := everything.first(fired)) and shadow is not route:
            decision.shadow_route = shadow.name
        for entry in self.policy.steer if decision.action != "respond" else ():
            if entry.predicate.evaluate(fired):
                if self.policy.enforces(entry):
                    decision.steered.append(entry.name)
                elif not broken:
                    decision.shadow_steered.append(entry.name)
        return decision
