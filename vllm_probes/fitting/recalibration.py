"""Moves a threshold without fitting again, and says what that costs."""

from dataclasses import dataclass

import numpy as np

from ..core.calibration import Rule, describe_rule
from ..core.rates import Rate, RealTraffic
from ..core.spec import ProbeSpec
from .thresholds import Scored, cross_fitted, rule_threshold


@dataclass
class Recalibration:
    probe: ProbeSpec
    scored: Scored  # Before the bias.
    rule: Rule
    offset: float = 0.0  # The policy's, which adds to the old threshold and the new alike.

    def __post_init__(self) -> None:
        self.bias = -rule_threshold(self.scored, self.rule)
        self.kept = self.probe.provenance.kept_scores

    def recalls(self) -> tuple[float, float] | None:
        """Now and afterwards: on the fit's out-of-fold scores, else on these rows' positives, else unknown."""
        positives = np.array(self.kept.positives) if self.kept else self.scored.positives
        if not len(positives):
            return None
        before, after = (float(np.mean(positives + bias + self.offset >= 0)) for bias in (self.probe.bias, self.bias))
        return before, after

    def loss(self) -> float:
        """Of recall. An unknown one counts as everything."""
        recalls = self.recalls()
        return recalls[0] - recalls[1] if recalls else float(self.bias < self.probe.bias)

    def apply(self) -> None:
        rates = cross_fitted(self.scored, self.rule)
        if self.kept and rates.miss_rate is None:
            rates = rates.with_misses(Rate.of(np.array(self.kept.positives) + self.bias < 0))
        ordinary = Rate.of(np.array(self.kept.ordinary if self.kept else []) + self.bias >= 0)
        self.probe.bias = self.bias
        self.probe.meta |= {
            "calibration": describe_rule(self.rule, "calibration_data"),
            "held_out": rates.to_json(),
            "real_traffic": RealTraffic(ordinary).to_json(),
        }
