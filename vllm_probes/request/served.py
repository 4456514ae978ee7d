"""Policies as they are served: with all that a request needs worked out in advance."""

import itertools
from dataclasses import dataclass

import msgspec

from ..core.renderer import Renderer
from ..core.spans import Spans
from ..routing.actions import Effect, Handoff
from ..routing.deployment import Deployment
from ..routing.policy import Policy
from ..routing.rules import Rules
from ..routing.weights import Weights
from .tasks import Plan

_versions = itertools.count()


class ServedRules(Rules):
    """One version of a policy, over one of its probe sets."""

    def __init__(self, served: "ServedPolicy", probe_set: str, weights: Weights) -> None:
        policy = served.policy
        super().__init__(policy.file, policy.digest, policy.probe_sets[probe_set], weights.columns)
        self.probe_set, self.key = probe_set, (f"{policy.path}:{probe_set}", next(_versions))
        leads = {
            index: served.tokens[action.lead]
            for index, action in enumerate(self.actions)
            if action.effect == Effect.INSERT and self.decider.enforced[index]
        }
        self.plan = msgspec.json.encode(Plan(self.decider, leads, weights.steering_slots(policy) or [])).decode()
        self.has_prefix = bool(leads)
        self.adapter_fingerprint: str | None = None  # That of the LoRA adapter which last passed the check.
        self.informed: set[int] = set()  # The data-parallel ranks whose schedulers have that plan.
        self.watched_columns = [weights.watched.index(self.decider.readout.column_of(index)) for index in self.watched]
        # The recipe fits the span `prompt` on the template's tokens too, so its scores mean nothing without them.
        acting = {name for entry in self.file.entries if self.file.acts_on(entry) for name in entry.predicate.names()}
        self.need_template = [
            name
            for name, probe in self.probes.items()
            if name in acting and probe.span == "prompt" and probe.meta.get("method") in ("ridge", "logistic")
        ]
        by_key = {
            f"{span}_probes": [name for name, probe in self.probes.items() if probe.span == span]
            for span in ("response", "tool")
        }
        self.probes_of_other_text = {key: names for key, names in by_key.items() if names}  # For the audit log.
        self.longest_spans: dict[str, int] = {}  # The least that any probe of the span was calibrated on.
        for probe in self.probes.values():
            if (length := probe.provenance.longest_span) and probe.span != "response":
                self.longest_spans[probe.span] = min(length, self.longest_spans.get(probe.span, length))

    def is_uncalibrated(self, spans: Spans) -> bool:
        for span, longest in self.longest_spans.items():
            if spans.length > longest and sum(end - start for start, end in spans.ranges(span)) > longest:
                return True
        return False


class ServedPolicy:
    def __init__(self, policy: Policy, weights: Weights, renderer: Renderer) -> None:
        self.policy, self.file = policy, (file := policy.file)
        texts = {text for route in file.routes for text in (route.action.lead, route.action.trail)}
        texts |= {entry.stop for entry in file.monitors if entry.stop}
        self.tokens = {text: renderer.tokenize(text) for text in texts if text}
        self.kinds = {route.name: route.action.kind for route in file.routes}
        holdbacks = [entry.holdback for entry in file.monitors if entry.stop and file.enforces(entry)]
        self.can_stop, self.holdback = bool(holdbacks), max(holdbacks, default=0)
        self.handoffs = [
            route.action for route in file.routes if isinstance(route.action, Handoff) and file.enforces(route)
        ]
        self.spans = {probe.span for probe in policy.all_probes}
        self.rules = {name: ServedRules(self, name, weights) for name in policy.probe_sets}


@dataclass(eq=False)
class ServedDeployment:
    deployment: Deployment
    policies: dict[Policy, ServedPolicy]

    def __post_init__(self) -> None:
        tenants = self.deployment.root.file.tenants
        self.header = tenants.header.lower() if tenants and tenants.header else None
        self.names = tenants.policies.keys() if tenants else None  # With those that have no policy yet.
        self.root = self.policies[self.deployment.root]
        self.tenants = {name: self.policies[policy] for name, policy in self.deployment.tenants.items()}

    @property
    def spans(self) -> set[str]:
        return {span for policy in self.policies.values() for span in policy.spans}
