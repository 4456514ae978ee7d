"""Error rates with 95% intervals."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields

import numpy as np
from scipy.stats import binomtest


@dataclass(frozen=True)
class Rate:
    value: float
    low: float
    high: float

    @classmethod
    def of(cls, events: np.ndarray) -> "Rate | None":
        """events: booleans. None if there are no trials. The interval is the exact (Clopper-Pearson) one."""
        if not len(events):
            return None
        return cls(float(events.mean()), *map(float, binomtest(int(events.sum()), len(events)).proportion_ci()))

    @classmethod
    def mean(cls, rates: "Sequence[Rate | None]") -> "Rate | None":
        """Adds the intervals' sides in quadrature, as for independent rates. None if any rate is."""
        known = [rate for rate in rates if rate]
        if not known or len(known) < len(rates):
            return None
        value = sum(rate.value for rate in known) / len(known)
        below = math.hypot(*(rate.value - rate.low for rate in known)) / len(known)
        above = math.hypot(*(rate.high - rate.value for rate in known)) / len(known)
        return cls(value, value - below, value + above)

    def __str__(self) -> str:
        return f"{self.value:.1%} ({100 * self.low:.1f} to {100 * self.high:.1f})"


def shown(rate: Rate | None) -> str:
    return str(rate) if rate else "no rows"


@dataclass(frozen=True)
class _Rates:
    @property
    def rates(self) -> list[Rate | None]:
        return [getattr(self, field.name) for field in fields(self)]

    def to_json(self) -> dict[str, object]:
        return asdict(self)


@dataclass(frozen=True)
class ErrorRates(_Rates):
    miss_rate: Rate | None
    false_alarm_rate: Rate | None
    balanced_error: Rate | None

    @classmethod
    def of(cls, fired: np.ndarray, labels: np.ndarray) -> "ErrorRates":
        return cls(None, Rate.of(fired[labels == 0]), None).with_misses(Rate.of(~fired[labels == 1]))

    def with_misses(self, misses: Rate | None) -> "ErrorRates":
        return ErrorRates(misses, self.false_alarm_rate, Rate.mean([misses, self.false_alarm_rate]))


@dataclass(frozen=True)
class RealTraffic(_Rates):
    """What a probe does beyond its examples. The errors are balanced."""

    ordinary_firing_rate: Rate | None = None
    error_in_conversations: Rate | None = None
    error_in_wrappers: Rate | None = None
    traffic_firing_rate: Rate | None = None
