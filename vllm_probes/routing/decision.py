"""What was done to one prompt, in the policy's own names."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import compress
from operator import attrgetter


@dataclass(repr=False, eq=False)
class Decision:
    """`RoutedLLM` outputs carry one as `.probes`, read like a dict or by attribute."""

    route: str | None = None
    action: str = "generate"
    policy: str = ""
    names: Sequence[str] = ()  # The probes,
    values: "array[float]" = field(default_factory=lambda: array("d"))  # and their scores, finite where they have one.
    shadow_route: str | None = None
    sticky: bool = False  # An earlier turn took the route.
    steered: list[str] = field(default_factory=list)
    shadow_steered: list[str] = field(default_factory=list)
    monitors: list[str] = field(default_factory=list)
    shadow_monitors: list[str] = field(default_factory=list)
    stopped_by: str | None = None
    refusal: bool = False  # The canned reply took the API's refusal form.
    prefix_omitted: bool = False
    suffix_omitted: bool = False
    media_unscored: bool = False
    fallback: bool = False  # A hand-off failed, and this server answered.
    error: str | None = None

    @property
    def scores(self) -> dict[str, float]:
        """Made when asked for, since most requests never are."""
        values = self.values.tolist()
        if math.isfinite(sum(values)):
            return dict(zip(self.names, values, strict=True))
        return {name: value for name, value in zip(self.names, values, strict=True) if math.isfinite(value)}

    def __getitem__(self, key: str) -> object:
        if key not in KEYS:
            raise KeyError(key)
        return getattr(self, key)

    def get(self, key: str, default: object = None) -> object:
        return self[key] if key in KEYS else default

    def report(self, scores: bool = True) -> dict[str, object]:
        """Route, action and policy, and of the rest whatever applies."""
        report: dict[str, object] = {"route": self.route, "action": self.action, "policy": self.policy}
        if scores:
            report["scores"] = self.scores
        optional = _optional_values(self)
        report.update(compress(zip(_OPTIONAL_KEYS, optional, strict=True), optional))
        return report

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Decision) and self.report() == other.report()

    def __repr__(self) -> str:
        return f"Decision({', '.join(f'{key}={value!r}' for key, value in self.report().items())})"


_OPTIONAL_KEYS = [each.name for each in fields(Decision)][5:]
_optional_values = attrgetter(*_OPTIONAL_KEYS)
KEYS = frozenset(["route", "action", "policy", "scores", *_OPTIONAL_KEYS])
