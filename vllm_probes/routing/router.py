"""An ordered list of routes: the first whose predicate holds decides what happens."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from .actions import Action, generate
from .predicates import Predicate

NO_ROUTE = "default"  # How data files, reports and metrics name the absence of a route.


@dataclass(frozen=True)
class Route:
    name: str
    when: Predicate
    action: Action | Sequence[object] = generate()  # A list of phases is for `RoutedDecoding`.

    def __post_init__(self) -> None:
        if not isinstance(self.when, Predicate):
            raise TypeError(f"a route's `when` must be a predicate such as P('name'); got {self.when!r}")
        if not isinstance(self.name, str) or not self.name.strip():
            raise ValueError("a route needs a non-empty name")
        if self.name == NO_ROUTE:
            raise ValueError(f"the route name '{NO_ROUTE}' is reserved for requests that match no route")


class Router:
    def __init__(self, routes: Iterable[Route], default_action: Action | Sequence[object] | None = None) -> None:
        self.routes, self.default_action = tuple(routes), default_action
        if not all(isinstance(route, Route) for route in self.routes):
            raise TypeError("a router takes Route objects")
        require_unique([route.name for route in self.routes], "route")

    def first(self, decisions: Mapping[str, bool]) -> Route | None:
        return next((route for route in self.routes if route.when.evaluate(decisions)), None)

    def route(self, decisions: Mapping[str, ArrayLike]) -> list[Route | None]:
        """Each row's route, from `{probe: [rows] of booleans}`, or plain booleans for one row."""
        columns = {
            name: np.atleast_1d(value.tolist() if hasattr(value, "tolist") else value)
            for name, value in decisions.items()
        }
        if len({column.shape for column in columns.values()}) != 1:
            raise ValueError("decisions must be a non-empty mapping of values with one length")
        if any(column.ndim != 1 or (column.size and column.dtype != bool) for column in columns.values()):
            raise ValueError("decisions must be 1-D booleans, not scores")
        if unknown := self._names() - columns.keys():
            raise KeyError(f"no decisions for probes {sorted(unknown)}; got {sorted(columns)}")
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [self.first(dict(zip(columns, row, strict=True))) for row in rows]

    def validate_names(self, available: Iterable[str]) -> None:
        if unknown := self._names() - (known := set(available)):
            raise ValueError(f"the routes name unknown probes {sorted(unknown)}; known: {sorted(known)}")

    def describe(self) -> str:
        lines = [
            f"{index}. {route.name}: if {route.when}, {route.action}" for index, route in enumerate(self.routes, 1)
        ]
        return "\n".join([*lines, f"{NO_ROUTE}: {self.default_action or generate()}"])

    def _names(self) -> set[str]:
        return {name for route in self.routes for name in route.when.names()}


def require_unique(names: list[str], kind: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"duplicate {kind} name '{repeated[0]}'")
