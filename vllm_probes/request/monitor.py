"""Follows one answer's token scores, in constant time per token."""

import math
from collections import deque
from collections.abc import Sequence

from ..core.spec import ProbeSpec
from ..routing.decision import Decision
from ..routing.schema import MonitorEntry
from .served import ServedRules


class MovingPeak:
    """A response probe's score before its bias: the highest mean so far over a moving window."""

    def __init__(self, probe: ProbeSpec) -> None:
        self.recent = deque([probe.resting] * probe.window)
        self.total, self.peak = probe.resting * probe.window, -math.inf

    def push(self, token_score: float) -> float:
        self.total += token_score - self.recent.popleft()
        self.recent.append(token_score)
        self.peak = max(self.peak, self.total / len(self.recent)) if math.isfinite(self.total) else math.nan
        return self.peak


class AnswerMonitor:
    """Writes scores and fired monitors into the decision, which the choices of one prompt share."""

    def __init__(self, rules: ServedRules, decision: Decision) -> None:
        self.rules, self.decision = rules, decision
        self.peaks = {index: MovingPeak(rules.probes[rules.names[index]]) for index in rules.watched}
        self.waiting = list(rules.file.monitors)
        used = {name for entry in self.waiting for name in entry.predicate.names()}
        self.scores = {name: decision.values[rules.indices[name]] for name in used}  # This choice's own.
        self.scores = {name: score if math.isfinite(score) else math.nan for name, score in self.scores.items()}
        self.scores |= {rules.names[index]: -math.inf for index in self.peaks}
        self.failed = False

    def push(self, token_scores: Sequence[float]) -> MonitorEntry | None:
        """Takes one token's score in each of the engine's watched columns. Returns the monitor that stops, if any."""
        rules, has_risen = self.rules, False
        for (index, peak), column in zip(self.peaks.items(), rules.watched_columns, strict=True):
            name, score = rules.names[index], peak.push(token_scores[column]) + rules.decider.biases[index]
            if math.isnan(score):
                self.decision.error = "a probe score is not finite"
                self.failed |= any(name in each.predicate.names() for each in self.waiting if rules.file.acts_on(each))
            elif score > self.scores[name]:
                self.scores[name], has_risen = score, True
                self.decision.values[index] = max(score, self.decision.values[index])
        if not has_risen or self.failed:
            return None
        stopper = None
        for entry in [entry for entry in self.waiting if entry.predicate.holds(self.scores)]:
            self.waiting.remove(entry)
            enforced = rules.file.enforces(entry)
            names = self.decision.monitors if enforced else self.decision.shadow_monitors
            if entry.name not in names:
                names.append(entry.name)
            if enforced and entry.stop and stopper is None:
                stopper, self.decision.stopped_by = entry, entry.name
        return stopper
