"""The default recipe: a direction for each label, a threshold set out of fold, and the figures to judge it by."""

from collections.abc import Mapping, Sequence
from importlib.metadata import version

import numpy as np
from scipy.stats import mannwhitneyu

from ..capture.reader import Reader
from ..capture.scoring import canary_scores, raw_scores
from ..core.calibration import describe_rule, log_odds, require_negatives
from ..core.probe import Probe
from ..core.provenance import CANARY_TEXTS, KeptScores, Provenance
from ..core.rates import ErrorRates, Rate, RealTraffic
from ..core.renderer import Rendered
from ..core.spec import ProbeSpec
from .contexts import in_contexts
from .examples import Example
from .folds import text_groups
from .plan import Direction, Labelled, Recipe, Scored
from .pooled import PooledFitter
from .thresholds import balanced_threshold, can_calibrate, choose_threshold, rule_threshold, thinned
from .variants import Kind
from .windows import WindowFitter

MIN_EXAMPLES = 5
MAX_TRAFFIC_ROWS = 5000
MAX_ERROR, MAX_CHANCE = 0.42, 0.015
_NEEDS = {
    "response": "a response probe needs `messages` that end with an assistant message",
    "tool": "the span `tool` needs `messages` with a tool result, or `text` to stand for one",
}


class NoBetterThanChance(ValueError):
    """`probes` holds those of the other labels."""

    def __init__(self, errors: dict[str, Rate], probes: dict[str, Probe]) -> None:
        named = ", ".join(f"'{name}' has a balanced error of {error}" for name, error in errors.items())
        super().__init__(
            f"no better than chance: out of fold, {named}. Check the labels, add examples, or try a larger model"
        )
        self.probes = probes


def for_span(examples: Sequence[Example], span: str) -> list[Example]:
    return [example.as_tool_result() for example in examples] if span == "tool" else list(examples)


def for_probes(examples: Sequence[Example], probes: Mapping[str, ProbeSpec]) -> list[Example]:
    """Rows of text alone are tool results, as at fit time, if no probe would read them as the user's."""
    return for_span(examples, "tool" if {probe.span for probe in probes.values()} == {"tool"} else "")


def check_counts(names: list[str], data: Labelled, calibration: Labelled | None, recipe: Recipe) -> None:
    """Needs no model, so mistakes show before one loads."""
    groups = text_groups(data.examples)
    for index, name in enumerate(names):
        for kind, value in (("with", 1), ("without", 0)):
            if (count := len(set(groups[data.labels[:, index] == value]))) < MIN_EXAMPLES:
                raise ValueError(
                    f"too few examples {kind} the label '{name}': "
                    f"{count} distinct, and a probe needs at least {MIN_EXAMPLES}"
                )
        own = (calibration if calibration and (calibration.labels[:, index] == 0).any() else data).labels[:, index]
        if isinstance(recipe.rule, tuple) and recipe.rule[0] == "max_fpr":
            try:
                require_negatives(int((own == 0).sum()), recipe.rule[1])
            except ValueError as error:
                raise ValueError(f"'{name}': {error}. Add more, perhaps with --calibration") from None
    for example in for_span(data.examples + (calibration.examples if calibration else []), recipe.span):
        if not example.has_span(recipe.span):
            raise ValueError(f"{example.place}: {_NEEDS[recipe.span]}")


def fit_recipe(
    reader: Reader,
    names: list[str],
    data: Labelled,
    recipe: Recipe,
    calibration: Labelled | None = None,
    traffic: Sequence[Example] = (),
) -> dict[str, Probe]:
    check_counts(names, data, calibration, recipe)
    data = Labelled(for_span(data.examples, recipe.span), data.labels)
    if recipe.span == "tool" and not data.examples[0].render(reader).spans.ranges("tool"):
        raise ValueError("this model's chat template leaves tool results out, so the span `tool` has nothing to read")
    fitter = (WindowFitter if recipe.pooling == "window" else PooledFitter)(
        reader, recipe, data, _usable_traffic(traffic, data, recipe)
    )
    directions = dict(zip(names, fitter.fit(), strict=True))
    errors = {name: _error_at_chance(direction.examples[Kind.PLAIN]) for name, direction in directions.items()}
    for direction in directions.values():
        _scale_to_log_odds(direction)

    probes = {name: direction.probe for name, direction in directions.items()}
    held_back = in_contexts(for_span(calibration.examples, recipe.span), recipe.contexts, reader) if calibration else []
    calibration_scores = raw_scores(reader, probes, held_back)
    for index, direction in enumerate(directions.values()):
        own = Scored(calibration_scores[:, index], calibration.labels[:, index]) if calibration else None
        _finish(direction, recipe, own)
        direction.probe.record(Provenance(longest_span=longest_span(recipe.span, fitter.plain_rows + held_back)))
    record_model(reader, probes)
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


def _usable_traffic(traffic: Sequence[Example], data: Labelled, recipe: Recipe) -> list[Example]:
    """Distinct rows that have the span and are not examples too. Past the limit, an even sample."""
    labelled = {example.key for example in data.examples}
    rows = [row for key, row in {row.key: row for row in for_span(traffic, recipe.span)}.items() if key not in labelled]
    rows = [row for row in rows if row.has_span(recipe.span)]
    return [rows[index] for index in np.linspace(0, len(rows) - 1, min(len(rows), MAX_TRAFFIC_ROWS)).astype(int)]


def _error_at_chance(scored: Scored) -> Rate | None:
    """The balanced error, if noise could have given scores like these."""
    error = ErrorRates.of(scored.scores >= balanced_threshold(scored), scored.labels).balanced_error
    chance = mannwhitneyu(scored.positives, scored.negatives, alternative="greater").pvalue
    return error if error and (error.value > MAX_ERROR or chance > MAX_CHANCE) else None


def _scale_to_log_odds(direction: Direction) -> None:
    """Its scores then leave out the bias, as the probe's raw ones do."""
    probe, plain = direction.probe, direction.examples[Kind.PLAIN]
    slope = log_odds(plain.positives, plain.negatives)[0]
    for scored in direction.examples.values():
        scored.scores = (scored.scores - probe.bias) * slope
    direction.ordinary, direction.traffic = (
        (own - probe.bias) * slope for own in (direction.ordinary, direction.traffic)
    )
    direction.floor = (direction.floor - probe.bias) * slope
    vectors = {layer: slope * np.asarray(weight) for layer, weight in probe.weights.items()}
    scaled = {"weights": vectors, "resting": slope * probe.resting, "length_penalty": slope * probe.length_penalty}
    direction.probe = Probe(**{**vars(probe), **scaled})


def _finish(direction: Direction, recipe: Recipe, calibration: Scored | None) -> None:
    probe, plain = direction.probe, direction.examples[Kind.PLAIN]
    if calibration is not None and can_calibrate(calibration.labels, recipe.rule):
        source, cut = "calibration_data", rule_threshold(calibration, recipe.rule)
    else:
        source, cut = "out_of_fold", choose_threshold(direction, recipe.rule)
    probe.bias = -cut
    rates = {kind: ErrorRates.of(scored.scores >= cut, scored.labels) for kind, scored in direction.examples.items()}
    in_conversations, in_wrappers = (
        rates[kind].balanced_error if kind in rates else None for kind in (Kind.CONVERSATION, Kind.WRAPPER)
    )
    probe.meta |= {
        "method": "ridge",
        "n_pos": len(plain.positives),
        "n_neg": len(plain.negatives),
        "calibration": describe_rule(recipe.rule, source),
        "held_out": rates[Kind.PLAIN].to_json(),
        "real_traffic": RealTraffic(
            Rate.of(direction.ordinary >= cut),
            in_conversations,
            in_wrappers,
            Rate.of(direction.traffic >= cut),
        ).to_json(),
    }
    kept = KeptScores(*map(thinned, (plain.positives, plain.negatives, direction.ordinary)))
    probe.record(Provenance(score_std=float(np.std(plain.scores)), kept_scores=kept))
