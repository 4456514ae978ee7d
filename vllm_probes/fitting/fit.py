"""From labelled examples to finished probes: weights, a threshold, and the figures to judge each by."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import numpy as np
from scipy.stats import mannwhitneyu

from ..capture.reader import Reader
from ..capture.scoring import canary_scores, raw_scores
from ..core.calibration import Rule, describe_rule
from ..core.probe import Probe
from ..core.provenance import CANARY_TEXTS, KeptScores, Provenance
from ..core.rates import ErrorRates, Rate, RealTraffic
from ..core.renderer import Rendered
from .augmentations import Kind
from .contexts import in_contexts
from .estimator import Direction, fit_directions
from .examples import Example
from .folds import FOLDS
from .labelled import Labelled, check_counts, for_span
from .recipe import Recipe
from .rows import TrainingRows
from .thresholds import Scored, can_calibrate, floor, fold_thresholds, rule_threshold, thinned

MAX_ERROR, MAX_CHANCE = 0.42, 0.015


class NoBetterThanChance(ValueError):
    """`probes` holds those of the other labels."""

    def __init__(self, errors: dict[str, Rate], probes: dict[str, Probe]) -> None:
        named = ", ".join(f"'{name}' has a balanced error of {error}" for name, error in errors.items())
        super().__init__(
            f"no better than chance: out of fold, {named}. Check the labels, add examples, or try a larger model"
        )
        self.probes = probes


def fit_recipe(
    reader: Reader,
    names: list[str],
    data: Labelled,
    recipe: Recipe,
    calibration: Labelled | None = None,
    traffic: Sequence[Example] = (),
) -> dict[str, Probe]:
    check_counts(names, data, calibration, recipe)
    order = np.lexsort(np.nan_to_num(data.labels, nan=-1))  # By the labels' rows, so that their names change nothing.
    data = Labelled(for_span(data.examples, recipe.span), data.labels[:, order])
    if recipe.span == "tool" and not data.examples[0].render(reader).spans.ranges("tool"):
        raise ValueError("this model's chat template leaves tool results out, so the span `tool` has nothing to read")
    rows = TrainingRows.of(reader, recipe, data, traffic)
    fitted = fit_directions(reader, recipe, data, rows)
    directions = {name: _in_log_odds(fitted[place]) for name, place in zip(names, order.argsort(), strict=True)}

    probes = {name: direction.probe for name, direction in directions.items()}
    held_back = in_contexts(for_span(calibration.examples, recipe.span), recipe.contexts, reader) if calibration else []
    calibration_scores = raw_scores(reader, probes, held_back)
    plain = [row.rendered for row in rows.examples[: len(data.examples)]]
    for index, direction in enumerate(directions.values()):
        own = Scored(calibration_scores[:, index], calibration.labels[:, index]) if calibration else None
        _finish(direction, rows, recipe.rule, own)
        direction.probe.record(Provenance(longest_span=longest_span(recipe.span, plain + held_back)))
    record_model(reader, probes)
    errors = {name: _error_at_chance(direction.scored[: len(plain)]) for name, direction in directions.items()}
    if useless := {name: error for name, error in errors.items() if error}:
        raise NoBetterThanChance(useless, {name: probe for name, probe in probes.items() if name not in useless})
    return probes


def record_model(reader: Reader, probes: dict[str, Probe]) -> None:
    """What a consumer needs to tell that it runs the same model."""
    for probe, scores in zip(probes.values(), canary_scores(reader, probes).T, strict=True):
        probe.record(
            Provenance(
                str(reader.fingerprint),
                reader.lora_fingerprint,
                version("vllm-probes"),
                None if probe.span in ("prompt", "response") else reader.renderer.markers,
                dict(zip(CANARY_TEXTS, scores.tolist(), strict=True)),
            )
        )


def longest_span(span: str, rows: Sequence[Rendered]) -> int:
    return max(sum(end - start for start, end in row.spans.ranges(span)) for row in rows)


def _error_at_chance(scored: Scored) -> Rate | None:
    """The balanced error, if noise could have given scores like these."""
    error = ErrorRates.of(scored.scores >= rule_threshold(scored, "balanced"), scored.labels).balanced_error
    chance = mannwhitneyu(scored.positives, scored.negatives, alternative="greater").pvalue
    return error if error and (error.value > MAX_ERROR or chance > MAX_CHANCE) else None


def _in_log_odds(direction: Direction) -> Direction:
    """Its scores then leave out the bias, as the probe's raw ones do."""
    probe, scored, slope = direction.probe, direction.scored, direction.scored.log_odds()[0]
    weights = {layer: slope * np.asarray(weight) for layer, weight in probe.weights.items()}
    return direction._replace(
        probe=replace(probe, weights=weights, resting=slope * probe.resting),
        scored=replace(scored, scores=slope * (scored.scores - probe.bias)),
    )


def _finish(direction: Direction, rows: TrainingRows, rule: Rule, calibration: Scored | None) -> None:
    """Sets the bias, and records the figures. In those, each row meets a threshold that was set without it."""
    probe, scored = direction.probe, direction.scored
    folds, kinds = np.array([row.fold for row in rows.all]), np.array([row.kind for row in rows.all])
    examples, background, traffic = np.split(np.arange(len(folds)), np.cumsum(list(map(len, rows))[:2]))
    plain = examples[kinds[examples] == Kind.PLAIN]
    if calibration is not None and can_calibrate(calibration.labels, rule):
        source, cut = "calibration_data", rule_threshold(calibration, rule)
        fired = scored.scores >= cut
    else:
        # The default rule weighs all rows as the objective does. The others count, and so need independent rows.
        used = np.arange(len(folds)) if rule == "balanced" else plain
        source, cut = "out_of_fold", max(rule_threshold(scored[used], rule), floor(scored, background, rule))
        floors = [floor(scored.without(folds == fold), background, rule) for fold in range(FOLDS)]
        fired = scored.scores >= np.maximum(fold_thresholds(scored[used], folds[used], rule), floors)[folds]
    probe.bias = -cut

    def errors(kind: Kind) -> ErrorRates:
        own = examples[kinds[examples] == kind]
        return ErrorRates.of(fired[own], scored.labels[own])

    in_conversations, in_wrappers = errors(Kind.CONVERSATION).balanced_error, errors(Kind.WRAPPER).balanced_error
    real_traffic = RealTraffic(Rate.of(fired[background]), in_conversations, in_wrappers, Rate.of(fired[traffic]))
    positives, negatives = scored[plain].positives, scored[plain].negatives
    probe.meta |= {
        "method": "logistic",
        "shrinkage": direction.shrinkage,
        "n_pos": len(positives),
        "n_neg": len(negatives),
        "calibration": describe_rule(rule, source),
        "held_out": errors(Kind.PLAIN).to_json(),
        "real_traffic": real_traffic.to_json(),
    }
    kept = KeptScores(*map(thinned, (positives, negatives, scored.scores[background])))
    probe.record(Provenance(score_std=float(np.std(scored.scores[plain])), kept_scores=kept))
