"""A policy's entries over one set of probes: the decider for the scheduler, and the meaning of its verdicts."""

import math
from array import array
from collections.abc import Mapping

from ..core.columns import Columns
from ..core.readout import Readout
from ..core.spec import ProbeSpec
from .actions import Action, Effect, Generate
from .circuit import Circuit
from .decider import NONE, Decider, Verdict
from .decision import Decision
from .schema import PolicyFile

GENERATE: Action = Generate()


class Rules:
    def __init__(self, file: PolicyFile, digest: str, probes: Mapping[str, ProbeSpec], columns: Columns) -> None:
        self.file, self.digest, self.probes, self.names = file, digest, probes, list(probes)
        self.indices = {name: index for index, name in enumerate(probes)}
        self.actions = [route.action for route in file.routes]
        self.watched = [index for index, probe in enumerate(probes.values()) if probe.span == "response"]
        # A broken score fails the request, unless only entries that change no answer use the probe.
        used = [(name, file.acts_on(entry)) for entry in file.entries for name in entry.predicate.names()]
        optional = {name for name, _ in used} - {name for name, acts in used if acts}
        self.decider = Decider(
            Readout.of(probes, columns),
            [probe.bias + file.offset.get(name, 0.0) for name, probe in probes.items()],
            [file.changes_answers and name not in optional for name in probes],
            Circuit.of([entry.predicate for entry in [*file.routes, *file.steer]], self.indices),
            [action.effect for action in self.actions],
            [file.enforces(route) for route in file.routes],
            [route.sticky for route in file.routes],
            [entry.strength * file.enforces(entry) for entry in file.steer],
        )

    def interpret(
        self, verdict: Verdict, demands_format: bool = False, is_continued: bool = False, stays: bool = False
    ) -> tuple[Decision, Action]:
        """The action is what is left of the route's, given what the client demands or has already written.

        A request `stays` when its hand-off has failed.
        """
        file, action = self.file, GENERATE
        decision = Decision(None, "generate", self.digest, self.names, array("d", verdict.scores))
        if verdict.is_broken:
            decision.error = f"a probe score is {'missing' if all(map(math.isnan, decision.values)) else 'not finite'}"
        if verdict.fails:
            decision.action = "error"
            return decision, action
        if verdict.route != NONE:
            wanted = self.actions[verdict.route]
            action = wanted.without_texts() if demands_format else wanted.without_lead() if is_continued else wanted
            action, decision.fallback = GENERATE if stays else action, stays
            decision.route, decision.action = file.routes[verdict.route].name, action.kind
            decision.refusal = demands_format and bool(action.lead)
            decision.prefix_omitted, decision.suffix_omitted = wanted.lead != action.lead, wanted.trail != action.trail
        if verdict.shadow_route != NONE:
            decision.shadow_route = file.routes[verdict.shadow_route].name
        decision.sticky = verdict.is_sticky
        for index in verdict.steers if action.effect != Effect.END else ():
            if file.enforces(entry := file.steer[index]):
                decision.steered.append(entry.name)
            elif not verdict.is_broken:
                decision.shadow_steered.append(entry.name)
        return decision, action
