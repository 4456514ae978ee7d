"""Sets a probe's threshold from scores that its direction never saw."""

import numpy as np
from scipy.special import ndtr
from scipy.stats import sem

from ..core.calibration import Rule, bounded_threshold, calibrate_bias, log_odds
from ..core.rates import ErrorRates
from .folds import FOLDS, deal_folds
from .plan import Direction, Scored
from .variants import Kind

QUIET_SHARE = 0.995  # Of the ordinary prompts that the label does not describe.
KEPT_SCORES = 200
NEGATIVE_DEVIATIONS = 2.3


def can_calibrate(labels: np.ndarray, rule: Rule) -> bool:
    return bool((labels == 0).any() and (rule[0] == "max_fpr" or (labels == 1).any()))


def balanced_threshold(scored: Scored) -> float:
    slope, intercept = log_odds(scored.positives, scored.negatives)
    return -intercept / slope


def rule_threshold(scored: Scored, rule: Rule) -> float:
    if isinstance(rule, tuple) and rule[0] == "max_fpr":
        return bounded_threshold(scored.negatives, rule[1])
    if rule == "balanced":  # Not calibrate_bias, which raises on a probe that learned nothing before we can name it.
        return balanced_threshold(scored)
    return -calibrate_bias(scored.positives, scored.negatives, rule)


def choose_threshold(direction: Direction, rule: Rule) -> float:
    """The default balances misses against false alarms over the examples and all their variants.

    Real positives score lower than the examples do. So where the examples leave a gap between their classes, it goes
    as low as leaves the negatives and the ordinary prompts alone.
    """
    quiet = direction.ordinary[~direction.is_described]
    ordinary = float(np.quantile(quiet, QUIET_SHARE)) if len(quiet) else -np.inf
    if rule != "balanced":
        plain = direction.examples[Kind.PLAIN]
        cut = rule_threshold(_in_the_worse_setting(plain, direction.is_bare) if rule[0] == "max_fpr" else plain, rule)
        # A bound on near misses can be met by a threshold far below what ordinary prompts reach.
        return max(cut, ordinary, direction.floor) if rule[0] == "max_fpr" else cut
    # Pasted text dilutes any pooling but the focus, and must not drag those thresholds down.
    used = [own for kind, own in direction.examples.items() if kind != Kind.WRAPPER or direction.probe.focus]
    everything = Scored(np.concatenate([own.scores for own in used]), np.concatenate([own.labels for own in used]))
    negatives = everything.negatives
    lowest = max(float(negatives.mean() + NEGATIVE_DEVIATIONS * negatives.std()), ordinary)
    return max(min(balanced_threshold(everything), lowest), direction.floor)


def _in_the_worse_setting(scored: Scored, is_bare: np.ndarray | None) -> Scored:
    """Some examples stand bare and some in a context, but traffic may be all one or the other.

    So both groups of negatives move to the higher mean, with a standard error to spare.
    """
    groups = [] if is_bare is None else [(scored.labels == 0) & own for own in (is_bare, ~is_bare)]
    if not groups or min(group.sum() for group in groups) < 2:
        return scored
    scores = scored.scores.copy()
    highest = max(scores[group].mean() + sem(scores[group]) for group in groups)
    for group in groups:
        scores[group] += highest - scores[group].mean()
    return Scored(scores, scored.labels)


def cross_fitted(scored: Scored, rule: Rule) -> ErrorRates:
    """The error rates when each row meets a threshold that was set without it."""
    scores, labels, cut = scored.scores, scored.labels, rule_threshold(scored, rule)
    folds, fired = deal_folds(np.arange(len(scores)), labels[:, None]), scores >= cut
    for fold in range(FOLDS):
        own, rest = folds == fold, Scored(scores[folds != fold], labels[folds != fold])
        if rule[0] == "max_fpr" and len(rest.negatives):  # Fewer rows may not bear the bound; keep its quantile.
            fired[own] = scores[own] > np.quantile(rest.negatives, np.mean(scored.negatives < cut))
        elif can_calibrate(rest.labels, rule):
            fired[own] = scores[own] >= rule_threshold(rest, rule)
    return ErrorRates.of(fired, labels)


def thinned(scores: np.ndarray) -> list[float]:
    """Evenly spaced in rank, so that any rate can be read from them."""
    count = min(len(scores), KEPT_SCORES)
    return np.sort(scores)[((np.arange(count) + 0.5) * len(scores) / max(count, 1)).astype(int)].round(4).tolist()


def smooth_error(scored: Scored) -> float:
    """The balanced error if both classes' scores were normal. Counting errors is too coarse to choose by."""
    positives, negatives = scored.positives, scored.negatives
    if min(len(positives), len(negatives)) < 2:
        return np.nan
    return float(ndtr((negatives.mean() - positives.mean()) / (positives.std() + negatives.std() + 1e-9)))
