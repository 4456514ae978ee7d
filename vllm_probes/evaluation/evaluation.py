"""Measures a policy on labelled examples."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..core.rates import ErrorRates, Rate
from ..fitting.examples import Example, logged_scores
from ..routing.decision import Decision
from ..routing.policy import Policy
from ..routing.predicates import Test
from ..routing.router import NO_ROUTE
from .summary import Band, Change, Flip, Mistake, Outcome, ProbeSummary, RouteSummary, Slice, Summary

WORST_MISTAKES = 5
MAX_SLICES = 200


@dataclass
class Evaluation:
    """Routes are judged as if all were enforced, since a shadow route is measured in order to enforce it."""

    policy: Policy
    probe_set: str
    examples: list[Example]
    decisions: list[Decision]

    def __post_init__(self) -> None:
        self.names = list(self.policy.probe_sets[self.probe_set])
        self.scores = np.array([decision.values for decision in self.decisions])
        self.scores[~np.isfinite(self.scores)] = np.nan
        # NaN where a row says nothing about a probe: it has no label field, or no response for it to read.
        self.labels = np.array(
            [[name in row.labels if row.is_labelled else np.nan for name in self.names] for row in self.examples], float
        )
        self.labels[np.isnan(self.scores)] = np.nan
        self.routes = np.array([decision.shadow_route or decision.route or NO_ROUTE for decision in self.decisions])
        self.route_names = [*(entry.name for entry in self.policy.file.routes), NO_ROUTE]
        self.expected = np.array(list(self._expected_routes()))  # Empty where a row expects none in particular.
        self.route_names += sorted({*self.expected.tolist()} - {*self.route_names, ""})

    def summary(self) -> Summary:
        probes = {name: self._probe(index) for index, name in enumerate(self.names)}
        wanted, got = self.expected[self.expected != ""], self.routes[self.expected != ""]
        confusion: dict[str, dict[str, int]] = {}
        for (expected, taken), count in sorted(Counter(zip(wanted.tolist(), got.tolist(), strict=True)).items()):
            confusion.setdefault(expected, {})[taken] = count
        routes = {
            name: RouteSummary(
                int((wanted == name).sum()),
                int((got == name).sum()),
                float((self.routes == name).mean()),
                Rate.of(got[wanted == name] == name),
                Rate.of(wanted[got == name] == name),
            )
            for name in self.route_names
        }
        whole = self._slice(np.arange(len(self.examples)))
        return Summary(
            self.policy.digest,
            whole.rows,
            whole.balanced_error,
            whole.route_accuracy,
            probes,
            routes,
            confusion,
            self.outcomes(),
        )

    def slices(self, column: str) -> dict[str, Slice]:
        return {value: self._slice(np.array(rows)) for value, rows in rows_by_value(self.examples, column).items()}

    def outcomes(self) -> list[Outcome]:
        return [
            Outcome(example.digest, route, [name for name, score in decision.scores.items() if score >= 0])
            for example, route, decision in zip(self.examples, self.routes.tolist(), self.decisions, strict=True)
        ]

    def flips(self, baseline: list[Outcome]) -> list[Flip]:
        """Rows are matched by their text, so the two runs may differ in order and extent."""
        before, outcomes = {outcome.row: outcome for outcome in baseline}, self.outcomes()
        if not any(outcome.row in before for outcome in outcomes):
            raise ValueError("the baseline has none of these rows")
        return self._flips([before.get(now.row, now) for now in outcomes], outcomes)

    def flips_since_logged(self) -> list[Flip]:
        """For the lines of an audit log, against the decisions that it recorded."""
        outcomes, logged = self.outcomes(), []
        for example, decision, now in zip(self.examples, self.decisions, outcomes, strict=True):
            line, scores = example.fields, logged_scores(example)
            route = str(line.get("shadow_route") or line.get("route") or NO_ROUTE)
            fired = [name for name in decision.scores if scores.get(name, -1) >= 0]
            logged.append(Outcome(now.row, route, fired) if scores else now)
        return self._flips(logged, outcomes)

    def _flips(self, olds: list[Outcome], nows: list[Outcome]) -> list[Flip]:
        flips = []
        for example, expected, old, now in zip(self.examples, self.expected.tolist(), olds, nows, strict=True):
            changed = sorted(set(old.fired) ^ set(now.fired))
            if old.route == now.route and not changed:
                continue
            change = _change(example, expected, old, now, [name for name in changed if name in self.names])
            flips.append(Flip(example.place, example.text, old.route, now.route, changed, change))
        return flips

    def _expected_routes(self) -> Iterator[str]:
        spelling = {name.casefold(): name for name in self.route_names} | {name: name for name in self.route_names}
        # What perfect probes would give. A score on the right side of zero stands, so that it keeps its band.
        is_wrong = np.where(self.scores >= 0, self.labels == 0, self.labels == 1)
        perfect = np.where(is_wrong, np.where(self.labels == 1, np.inf, -np.inf), self.scores)
        for example, decision, own in zip(self.examples, self.decisions, perfect.tolist(), strict=True):
            if example.route is not None:  # One that the policy lacks is kept, and so counts as a mistake.
                yield spelling.get(example.route) or spelling.get(example.route.casefold(), example.route)
            elif example.is_labelled and not decision.sticky:  # Labels describe the last turn alone.
                scores = dict(zip(self.names, own, strict=True))
                yield next((route.name for route in self.policy.file.routes if route.predicate.holds(scores)), NO_ROUTE)
            else:
                yield ""

    def _slice(self, rows: np.ndarray) -> Slice:
        fired, labels, judged = self.scores[rows] >= 0, self.labels[rows], rows[self.expected[rows] != ""]
        errors = [ErrorRates.of(*columns).balanced_error for columns in zip(fired.T, labels.T, strict=True)]
        accuracy = Rate.of(self.expected[judged] == self.routes[judged]) if self.policy.file.routes else None
        together = ErrorRates.of(fired, labels)
        return Slice(
            len(rows),
            Rate.mean([each for each in errors if each]),
            accuracy,
            together.miss_rate,
            together.false_alarm_rate,
        )

    def _probe(self, index: int) -> ProbeSummary:
        scores, labels = self.scores[:, index], self.labels[:, index]
        is_wrong, rates = np.where(scores >= 0, labels == 0, labels == 1), ErrorRates.of(scores >= 0, labels)
        wrong = np.flatnonzero(is_wrong)
        worst = [
            Mistake(
                self.examples[row].place,
                "miss" if labels[row] else "false alarm",
                float(scores[row]),
                self.examples[row].text,
            )
            for row in wrong[np.argsort(-np.abs(scores[wrong]))[:WORST_MISTAKES]]
        ]
        bands = [
            Band(
                name,
                int(rows.sum()),
                float(rows.mean()),
                int((labels[rows] == 1).sum()),
                int((labels[rows] == 0).sum()),
                int(is_wrong[rows].sum()),
                Rate.of(is_wrong[rows & ~np.isnan(labels)]),
            )
            for name, rows in _bands(
                [
                    test
                    for entry in self.policy.file.entries
                    for test in entry.predicate.tests()
                    if test.name == self.names[index]
                ],
                scores,
            )
        ]
        return ProbeSummary(
            int((labels == 1).sum()),
            int((labels == 0).sum()),
            rates.miss_rate,
            rates.false_alarm_rate,
            rates.balanced_error,
            worst,
            bands,
        )


def _change(example: Example, expected: str, old: Outcome, now: Outcome, probes: list[str]) -> Change:
    """The route counts first. The probes that flipped count only if it was right all along."""
    if expected == now.route != old.route:
        return "fixed"
    if expected == old.route != now.route:
        return "broken"
    if old.route != now.route or expected not in ("", now.route) or not example.is_labelled:
        return "changed"
    are_right = {(name in now.fired) == (name in example.labels) for name in probes}
    return "fixed" if are_right == {True} else "broken" if are_right == {False} else "changed"


def rows_by_value(examples: list[Example], column: str) -> dict[str, list[int]]:
    key, found = column.strip().lower(), defaultdict(list)
    if not any(key in example.fields for example in examples):
        raise ValueError(
            f"no row has the column '{column}'; the first has {', '.join(examples[0].fields) or 'no others'}"
        )
    for index, example in enumerate(examples):
        found["" if (value := example.fields.get(key)) is None else str(value)].append(index)
    if len(found) > MAX_SLICES:
        raise ValueError(f"the column '{column}' has {len(found)} values, past the limit of {MAX_SLICES}")
    return dict(sorted(found.items()))


def _bands(tests: list[Test], scores: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """From the highest down. There are none unless the probe is compared with a number."""
    if all(test.is_bare for test in tests):
        return
    # Each edge is the least score above it, with the number as written and whether that itself lies above.
    edges = {(test.threshold, test.comparison in (">=", "<")) for test in tests}
    upper, upper_text = math.inf, ""
    for number, is_above in sorted(edges, key=lambda edge: (-edge[0], edge[1])):
        lower = number if is_above else math.nextafter(number, math.inf)
        yield (
            f"{'>=' if is_above else '>'} {number:g}{upper_text and ' and '}{upper_text}",
            (scores >= lower) & (scores < upper),
        )
        upper, upper_text = lower, f"{'<' if is_above else '<='} {number:g}"
    yield upper_text, scores < upper
