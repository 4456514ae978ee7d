"""Measures a policy on labelled examples."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ..capture.reader import Reader
from ..capture.scoring import raw_scores
from ..core.rates import ErrorRates, Rate
from ..core.renderer import Rendered
from ..fitting.examples import Example
from ..routing.decider import Decision
from ..routing.policy import Policy
from ..routing.router import NO_ROUTE

WORST_MISTAKES = 5


def decide_all(reader: Reader, policy: Policy, probe_set: str, rows: Sequence[Rendered]) -> list[Decision]:
    """As the server would. Rows with a response also get the response probes' scores."""
    decider, decisions = policy.deciders[probe_set], []
    for raw in raw_scores(reader, policy.probe_sets[probe_set], rows):
        decision = decider.decide(raw)
        for name, score in zip(decider.biases, raw.tolist(), strict=True) if decider.watched else ():
            if name in decider.watched and np.isfinite(score):
                decision.scores[name] = score + decider.biases[name]
        decisions.append(decision)
    return decisions


@dataclass
class Evaluation:
    """Routes are judged as if all were enforced, since a shadow route is measured in order to enforce it."""

    policy: Policy
    probe_set: str
    examples: list[Example]
    decisions: list[Decision]

    def __post_init__(self) -> None:
        decider = self.policy.deciders[self.probe_set]
        self.names = list(decider.biases)
        self.scores = np.array(
            [[decision.scores.get(name, np.nan) for name in self.names] for decision in self.decisions]
        )
        # NaN where a row says nothing about a probe: it has no label field, or no response for it to read.
        self.labels = np.array(
            [[name in row.labels if row.is_labelled else np.nan for name in self.names] for row in self.examples], float
        )
        self.labels[np.isnan(self.scores)] = np.nan
        self.routes = [decision.shadow_route or decision.route or NO_ROUTE for decision in self.decisions]
        self.route_names = [*(entry.name for entry in self.policy.file.routes), NO_ROUTE]
        spelling = {name.casefold(): name for name in self.route_names} | {name: name for name in self.route_names}
        self.expected: list[str | None] = []
        for example in self.examples:
            if example.route is not None:  # One that the policy lacks is kept, and so counts as a mistake.
                self.expected.append(
                    spelling.get(example.route) or spelling.get(example.route.casefold(), example.route)
                )
            elif example.is_labelled:  # The route that perfect probes would give.
                route = decider.routers[1].first({name: name in example.labels for name in self.names})
                self.expected.append(route.name if route else NO_ROUTE)
            else:
                self.expected.append(None)
        self.route_names += sorted({name for name in self.expected if name} - set(self.route_names))

    def summary(self) -> dict[str, Any]:
        rates = [ErrorRates.of(self.scores[:, index] >= 0, self.labels[:, index]) for index in range(len(self.names))]
        pairs = [(wanted, got) for wanted, got in zip(self.expected, self.routes, strict=True) if wanted]
        wanted, got = np.array(pairs, str).reshape(-1, 2).T
        confusion: dict[str, dict[str, int]] = {}
        for (expected, taken), count in sorted(Counter(pairs).items()):
            confusion.setdefault(expected, {})[taken] = count
        return {
            "policy": self.policy.digest,
            "rows": len(self.examples),
            "balanced_error": _json(Rate.mean([own.balanced_error for own in rates if own.balanced_error])),
            "route_accuracy": _json(Rate.of(wanted == got)) if self.policy.file.routes else None,
            "probes": {
                name: {
                    "positives": int((self.labels[:, index] == 1).sum()),
                    "negatives": int((self.labels[:, index] == 0).sum()),
                    **rates[index].to_json(),
                    "worst_mistakes": self._worst_mistakes(index),
                }
                for index, name in enumerate(self.names)
            },
            "routes": {
                name: {
                    "expected": int((wanted == name).sum()),
                    "taken": int((got == name).sum()),
                    "recall": _json(Rate.of(got[wanted == name] == name)),
                    "precision": _json(Rate.of(wanted[got == name] == name)),
                }
                for name in self.route_names
            },
            "confusion": confusion,
            "decisions": self.outcomes(),
        }

    def outcomes(self) -> list[dict[str, Any]]:
        return [
            {
                "row": example.digest,
                "route": route,
                "fired": [name for name, score in decision.scores.items() if score >= 0],
            }
            for example, route, decision in zip(self.examples, self.routes, self.decisions, strict=True)
        ]

    def flips(self, baseline: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Rows are matched by their text, so the two runs may differ in order and extent."""
        before, flips = {outcome["row"]: outcome for outcome in baseline}, []
        outcomes = self.outcomes()
        if not any(outcome["row"] in before for outcome in outcomes):
            raise ValueError("the baseline has none of these rows")
        for example, now in zip(self.examples, outcomes, strict=True):
            old = before.get(now["row"], now)
            if old["route"] != now["route"] or set(old["fired"]) != set(now["fired"]):
                changed = sorted(set(old["fired"]) ^ set(now["fired"]))
                flips.append(
                    {
                        "place": example.place,
                        "text": example.text,
                        "before": old["route"],
                        "after": now["route"],
                        "probes": changed,
                    }
                )
        return flips

    def _worst_mistakes(self, index: int) -> list[dict[str, Any]]:
        scores, labels = self.scores[:, index], self.labels[:, index]
        wrong = np.flatnonzero(np.where(scores >= 0, labels == 0, labels == 1))
        return [
            {
                "place": self.examples[row].place,
                "kind": "miss" if labels[row] else "false alarm",
                "score": float(scores[row]),
                "text": self.examples[row].text,
            }
            for row in wrong[np.argsort(-np.abs(scores[wrong]))[:WORST_MISTAKES]]
        ]


def _json(rate: Rate | None) -> dict[str, float] | None:
    return asdict(rate) if rate else None
