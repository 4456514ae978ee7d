"""Turns held-out scores into a threshold. Fitting a direction is a separate step."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import bdtr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve

Rule = str | tuple[str, float]
CONFIDENCE = 0.95
_PENALTY = 1e-3  # Keeps a logistic slope finite when the classes do not overlap.
_MIN_SLOPE = 1e-2


def check_rule(rule: object) -> None:
    if isinstance(rule, tuple) and len(rule) == 2 and rule[0] in ("target_fpr", "max_fpr"):
        if not (isinstance(rule[1], int | float) and 0 < rule[1] < 1):
            raise ValueError(f"{rule[0]} must lie strictly between 0 and 1; got {rule[1]!r}")
    elif rule not in ("max_f1", "midpoint", "balanced"):
        raise ValueError(
            f"calibration must be 'max_f1', 'midpoint', 'balanced', ('target_fpr', x) or ('max_fpr', x); got {rule!r}"
        )


def rule_for(max_fpr: float | None) -> Rule:
    check_rule(rule := "balanced" if max_fpr is None else ("max_fpr", max_fpr))
    return rule


def describe_rule(rule: Rule, source: str) -> dict[str, object]:
    return {"kind": rule if isinstance(rule, str) else list(rule), "on": source}


def calibrate_bias(pos_scores: ArrayLike, neg_scores: ArrayLike, calibration: Rule = "max_f1") -> float:
    """The bias that moves the chosen threshold to zero."""
    check_rule(calibration)
    positives, negatives = _scores(pos_scores), _scores(neg_scores)
    if not len(positives) or not len(negatives):
        raise ValueError("calibration needs at least one positive and one negative score; one set is empty")
    if positives.mean() < negatives.mean():
        raise ValueError("the scores are inverted: positives average below negatives")
    if calibration == "midpoint":
        return -float(positives.mean() + negatives.mean()) / 2
    if calibration == "max_f1":
        return -_max_f1(positives, negatives)
    if calibration == "balanced":
        slope, intercept = log_odds(positives, negatives)
        return intercept / slope
    if calibration[0] == "target_fpr":
        return -float(np.quantile(negatives, 1 - float(calibration[1])))
    return -bounded_threshold(negatives, float(calibration[1]))


def _scores(values: ArrayLike) -> np.ndarray:
    scores = np.array(values.tolist() if hasattr(values, "tolist") else values, np.float64).reshape(-1)
    if not np.isfinite(scores).all():
        raise ValueError("calibration scores must be finite")
    return scores


def _labelled(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scores = np.concatenate([positives, negatives]).astype(np.float64)
    return np.arange(len(scores)) < len(positives), scores


def _max_f1(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Halfway between two scores. Of equally good cuts, the one with the widest margin."""
    precision, recall, distinct = precision_recall_curve(*_labelled(positives, negatives))
    if len(distinct) == 1:
        return float(distinct[0])
    cuts, f1 = (distinct[1:] + distinct[:-1]) / 2, (2 * precision * recall / (precision + recall + 1e-300))[1:-1]
    margin = np.minimum(positives.min() - cuts, cuts - negatives.max())
    return float(cuts[np.lexsort((cuts, -margin, -f1.round(12)))[0]])


def log_odds(positives: np.ndarray, negatives: np.ndarray, shares: np.ndarray | None = None) -> tuple[float, float]:
    """Slope and intercept of a logistic fit that weighs both classes equally, whatever their sizes.

    Within a class, scores count by their `shares`, the positives' first.
    """
    labels, scores = _labelled(positives, negatives)
    shares = np.ones(len(scores)) if shares is None else shares
    shares = shares / (2 * np.where(labels, shares[labels].sum(), shares[~labels].sum()))
    centre, spread = scores.mean(), scores.std() or 1.0
    model = LogisticRegression(alpha=_PENALTY, solver="newton-cholesky", tol=1e-8)
    model.fit(((scores - centre) / spread)[:, None], labels, shares)
    slope, intercept = model.coef_.item(), model.intercept_.item()
    if slope < _MIN_SLOPE:  # No signal: cut in the middle, and never turn the probe round.
        slope, intercept = _MIN_SLOPE, 0.0
    return float(slope / spread), float(intercept - slope / spread * centre)


def require_negatives(count: int, max_fpr: float) -> None:
    needed = math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-max_fpr))
    if count < needed:
        raise ValueError(
            f"bounding false alarms at {max_fpr:g} with {CONFIDENCE:.0%} "
            f"confidence needs {needed} negatives; got {count}"
        )


def bounded_threshold(negatives: np.ndarray, max_fpr: float) -> float:
    """The lowest threshold whose true false-alarm rate is at most `max_fpr`, with 95% confidence."""
    count = len(negatives)
    require_negatives(count, max_fpr)
    allowed = int((bdtr(np.arange(count), count, max_fpr) <= 1 - CONFIDENCE).sum()) - 1
    cut = float(np.sort(negatives)[count - 1 - allowed])
    # Firing includes the threshold, so it goes above that score by more than float32 rounding.
    return cut + 1e-4 * (float(np.std(negatives)) + abs(cut)) + 1e-9
