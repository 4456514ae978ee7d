"""Sets a probe's threshold from scores that its weights never saw."""

from dataclasses import dataclass

import numpy as np

from ..core.calibration import Rule, bounded_threshold, calibrate_bias, log_odds
from ..core.rates import ErrorRates
from .folds import FOLDS, deal_folds

KEPT_SCORES = 200
BACKGROUND_RATE, MAX_ODDS = 0.01, 2


@dataclass
class Scored:
    scores: np.ndarray
    labels: np.ndarray  # 1, 0, or NaN for unused.
    shares: np.ndarray | None = None  # How much each row counts, if not all alike.

    def __getitem__(self, rows: np.ndarray | slice) -> "Scored":
        return Scored(self.scores[rows], self.labels[rows], None if self.shares is None else self.shares[rows])

    def without(self, is_left_out: np.ndarray) -> "Scored":
        return Scored(self.scores, np.where(is_left_out, np.nan, self.labels), self.shares)

    @property
    def positives(self) -> np.ndarray:
        return self.scores[self.labels == 1]

    @property
    def negatives(self) -> np.ndarray:
        return self.scores[self.labels == 0]

    def log_odds(self) -> tuple[float, float]:
        """The slope and the intercept that turn these scores into log-odds for equal classes."""
        shares = (
            None if self.shares is None else np.append(self.shares[self.labels == 1], self.shares[self.labels == 0])
        )
        return log_odds(self.positives, self.negatives, shares)


def can_calibrate(labels: np.ndarray, rule: Rule) -> bool:
    return bool((labels == 0).any() and (rule[0] == "max_fpr" or (labels == 1).any()))


def rule_threshold(scored: Scored, rule: Rule) -> float:
    if isinstance(rule, tuple) and rule[0] == "max_fpr":
        return bounded_threshold(scored.negatives, rule[1])
    if rule == "balanced":  # Not calibrate_bias, which raises on a probe that learned nothing before we can name it.
        slope, intercept = scored.log_odds()
        return -intercept / slope
    return -calibrate_bias(scored.positives, scored.negatives, rule)


def floor(scored: Scored, background: np.ndarray | slice, rule: Rule) -> float:
    """The lowest threshold that a rule may set from the examples, which say little about the rest of the traffic.

    Most traffic is about something else, so the default leaves the background nearly alone. It stops at MAX_ODDS,
    because a background that needs more holds prompts like the positives, which would be lost with them.
    A bound that easy negatives meet must hold for their copies and the background too.
    """
    if isinstance(rule, tuple) and rule[0] == "max_fpr":
        return float(np.quantile(scored.negatives, 1 - rule[1]))
    ordinary = scored[background].negatives
    if rule != "balanced" or not len(ordinary) or not len(scored.positives):
        return -np.inf
    slope, intercept = scored.log_odds()
    return float(min(np.quantile(ordinary, 1 - BACKGROUND_RATE), (np.log(MAX_ODDS) - intercept) / slope))


def fold_thresholds(scored: Scored, folds: np.ndarray, rule: Rule) -> np.ndarray:
    """For each fold, the threshold that the rule sets without it."""
    cuts = np.full(FOLDS, rule_threshold(scored, rule))
    for fold in range(FOLDS):
        rest = scored[folds != fold]
        if rule[0] == "max_fpr" and len(rest.negatives):  # Fewer rows may not bear the bound; keep its quantile.
            cuts[fold] = np.nextafter(np.quantile(rest.negatives, np.mean(scored.negatives < cuts[fold])), np.inf)
        elif can_calibrate(rest.labels, rule):
            cuts[fold] = rule_threshold(rest, rule)
    return cuts


def cross_fitted(scored: Scored, rule: Rule) -> ErrorRates:
    """The error rates when each row meets a threshold that was set without it."""
    folds = deal_folds(np.arange(len(scored.scores)), scored.labels[:, None])
    return ErrorRates.of(scored.scores >= fold_thresholds(scored, folds, rule)[folds], scored.labels)


def thinned(scores: np.ndarray) -> list[float]:
    """Evenly spaced in rank, so that any rate can be read from them."""
    count = min(len(scores), KEPT_SCORES)
    return np.sort(scores)[((np.arange(count) + 0.5) * len(scores) / max(count, 1)).astype(int)].round(4).tolist()
