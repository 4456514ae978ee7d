"""Finds routes that can never match."""

import math
from collections import defaultdict

import numpy as np

from .predicates import Predicate
from .schema import PolicyFile

MAX_CASES = 1 << 16  # Each route is checked against a table of at most this many combinations of scores.
_SILENT = -math.inf


def unreachable_routes(policy: PolicyFile) -> list[str]:
    """Never names a reachable route. It can miss one that only a tangle of many probes hides."""
    routes, found = policy.routes, []
    used = [frozenset(route.predicate.names()) for route in routes]
    cases = _cases(policy)
    # The routes so far, by the probes they use. Under None are those that match when no probe fires.
    earlier: dict[str | None, list[int]] = defaultdict(list)
    for index, route in enumerate(routes):
        # Gather the probes that matter. With all others silent, no unrelated route matches.
        names, known = used[index], 0
        while len(names) > known:
            known = len(names)
            related = {other for name in (None, *names) for other in earlier[name]}
            masks = [other for other in sorted(related) if routes[other].mode == "enforce" or route.mode == "shadow"]
            for other in sorted(masks, key=lambda other: len(used[other] - used[index])):
                if math.prod(len(cases[name]) for name in names | used[other]) <= MAX_CASES:
                    names |= used[other]
        if math.prod(len(cases[name]) for name in names) <= MAX_CASES:
            table = dict(zip(names, np.meshgrid(*(cases[name] for name in names), sparse=True), strict=True))
            matches = _holds(route.predicate, table)
            for other in masks:
                if used[other] <= names:
                    matches = matches & ~_holds(routes[other].predicate, table)
            if not matches.any():
                found.append(route.name)
        for name in used[index]:
            earlier[name].append(index)
        if route.predicate.holds(dict.fromkeys(used[index], _SILENT)):
            earlier[None].append(index)
    return found


def _cases(policy: PolicyFile) -> dict[str, list[float]]:
    """For each probe, a score in every range that its comparisons tell apart."""
    tests = [test for route in policy.routes for test in route.predicate.tests()]
    cases = {test.name: {_SILENT} for test in tests}
    for test in tests:
        sign, bound = test.bound
        cases[test.name].add(bound if sign > 0 else math.nextafter(-bound, math.inf))  # The lowest above its cut.
        if sign < 0:
            cases[test.name].add(math.nan)  # An absent score fails this test, as a high one does.
    return {name: list(own) for name, own in cases.items()}


def _holds(predicate: Predicate, table: dict[str, np.ndarray]) -> np.ndarray:
    return predicate.evaluate(
        {test.key: test.bound[0] * table[test.name] >= test.bound[1] for test in predicate.tests()}
    )
