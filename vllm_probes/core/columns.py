"""The score table's columns: each distinct weight vector once, however many probes use it."""

from collections.abc import Iterable

import numpy as np

from .files import digest
from .spec import ProbeSpec


class Columns:
    def __init__(self, probes: Iterable[ProbeSpec]) -> None:
        probes = list(probes)
        if len(widths := {probe.width for probe in probes}) > 1:
            raise ValueError(f"the probes were fitted on models of different widths: {sorted(widths)}")
        vectors = {
            _key(probe, vector): (probe.taps, vector) for probe in probes for vector in _vectors(probe)
        }  # Each is [layers, H].
        self.taps = sorted({tap for probe in probes for tap in probe.taps})
        self.weights = np.zeros((len(self.taps), widths.pop(), len(vectors)), np.float32)  # [taps, H, columns]
        for column, (taps, vector) in enumerate(vectors.values()):
            self.weights[[self.taps.index(tap) for tap in taps], :, column] = vector
        self._indices = {key: column for column, key in enumerate(vectors)}
        self.digest = digest(*vectors)

    def __contains__(self, probe: ProbeSpec) -> bool:
        return all(_key(probe, vector) in self._indices for vector in _vectors(probe))

    def of(self, probe: ProbeSpec) -> list[int]:
        return [self._indices[_key(probe, vector)] for vector in probe.stacked(probe.weights)]

    def focus_of(self, probe: ProbeSpec, default: int) -> int:
        return self._indices[_key(probe, probe.stacked(probe.focus)[0])] if probe.focus else default


def _vectors(probe: ProbeSpec) -> list[np.ndarray]:
    return [*probe.stacked(probe.weights), *(probe.stacked(probe.focus) if probe.focus else ())]


def _key(probe: ProbeSpec, vector: np.ndarray) -> str:
    return digest(repr(probe.taps), vector.tobytes(), length=32)
