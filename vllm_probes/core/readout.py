"""Which tokens to pool for a set of probes, and how the pooled pieces become scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .columns import Columns
from .spans import Spans
from .spec import ProbeSpec

NO_FOCUS = -1
# With focus pooling, a message that holds less than this share of its span's weight leans on the span's mean.
# So a pasted document or a "thanks" in a message of its own neither fires a probe nor hides the question.
MINOR_SHARE = 0.05
SHORT_MESSAGE = 32  # Tokens that a length penalty leaves alone.
ABSENT = -np.inf  # The score of a probe whose span the prompt lacks. A broken score is NaN.

Region = tuple[int, int, int, int]  # Start, end, window and focus column, as the pooling kernel takes them.
Regions = list[list[Region]]  # One list per pooling.


def token_regions(start: int, end: int) -> list[Region]:
    return [(position, position + 1, 1, NO_FOCUS) for position in range(start, end)]


def flatten(regions: Regions) -> list[Region]:
    return [region for group in regions for region in group]


class Pooling(NamedTuple):
    span: str
    kind: str  # focus, last, mean, window, or handover: the extra token of mean_last
    window: int = 0
    focus: int = NO_FOCUS

    @staticmethod
    def of(span: str, pooling: str, window: int, focus: int = NO_FOCUS) -> "list[Pooling]":
        if pooling == "mean_last":
            return [Pooling(span, "mean"), Pooling(span, "handover")]
        return [Pooling(span, pooling, window if pooling == "window" else 0, focus)]

    def regions(self, spans: Spans) -> list[Region]:
        ranges = spans.ranges(self.span)
        if ranges and self.kind == "handover":
            token = spans.handover_token(self.span)
            return token_regions(token, token + 1)
        if self.kind == "last":
            return [(end - 1, end, 1, NO_FOCUS) for _, end in (ranges if self.scores_apart else ranges[-1:])]
        return [(start, end, self.window or end - start, self.focus) for start, end in ranges]

    @property
    def scores_apart(self) -> bool:
        """Whether each message gets its own score, and the highest counts. Otherwise all their tokens are pooled."""
        return self.span != "untrusted" or self.kind in ("window", "focus")

    def combine(self, regions: list[Region], pooled: np.ndarray) -> np.ndarray:
        """From [regions, columns] to [columns]."""
        if self.kind == "focus" and self.span == "last_user":
            masses = pooled[:, self.focus, None] + 1e-12
            weighted = pooled * masses
            return ((weighted + MINOR_SHARE * weighted.sum(0)) / (masses + MINOR_SHARE * masses.sum())).max(0)
        if self.scores_apart:
            return pooled.max(0)
        return np.average(pooled, 0, [end - start for start, end, _, _ in regions])


@dataclass
class Readout:
    """Maps the columns of the score table to probes. It holds no weights, so it can travel.

    A term is one column under one pooling. A probe is the sum of its terms: two with mean_last, else one.
    """

    poolings: list[Pooling]
    term_poolings: list[int]
    term_columns: list[int]
    first_terms: list[int]  # By probe.
    length_penalties: list[float]  # By term.

    @classmethod
    def of(cls, probes: Mapping[str, ProbeSpec], columns: Columns) -> "Readout":
        readout = cls([], [], [], [], [])
        for probe in probes.values():
            readout.first_terms.append(len(readout.term_columns))
            readout.term_columns += columns.of(probe)
            for pooling in Pooling.of(probe.span, probe.pooling, probe.window, columns.focus_of(probe, NO_FOCUS)):
                if pooling not in readout.poolings:
                    readout.poolings.append(pooling)
                readout.term_poolings.append(readout.poolings.index(pooling))
                readout.length_penalties.append(probe.length_penalty)
        return readout

    def column_of(self, probe: int) -> int:
        return self.term_columns[self.first_terms[probe]]

    def regions(self, spans: Spans) -> Regions:
        return [pooling.regions(spans) for pooling in self.poolings]

    def canary_regions(self, spans: Spans) -> Regions:
        """A canary has no answer and no tool result, so their probes read the second half of its prompt."""
        half = (spans.length // 2, spans.length, spans.length)
        return [pooling.regions(spans) or [(*half, pooling.focus)] for pooling in self.poolings]

    def raw_scores(self, prompts: Sequence[Regions], pooled: np.ndarray) -> np.ndarray:
        """pooled: [all the prompts' regions, table columns]. Returns [prompts, probes], before the biases."""
        poolings, columns, _ = self._arrays
        if not all_finite(pooled):
            pooled = np.where(np.isfinite(pooled), pooled, np.nan)  # Minus infinity must not pass as ABSENT.
        groups = [group for regions in prompts for group in regions]
        if self._has_penalties or len(groups) != len(pooled) or not all(groups):
            terms = self._combined_terms(groups, pooled)
        else:  # The usual case: each pooling has one region.
            cells = columns if len(self.poolings) == 1 else poolings * pooled.shape[1] + columns
            terms = pooled.reshape(len(prompts), len(self.poolings) * pooled.shape[1]).take(cells, 1)
        is_one_each = len(self.term_columns) == len(self.first_terms)
        return terms if is_one_each else np.add.reduceat(terms, self.first_terms, 1)

    def _combined_terms(self, groups: list[list[Region]], pooled: np.ndarray) -> np.ndarray:
        poolings, columns, penalties = self._arrays
        terms, first = np.full((len(groups) // len(self.poolings), len(columns)), ABSENT, np.float32), 0
        for index, regions in enumerate(groups):
            prompt, number = divmod(index, len(self.poolings))
            if regions:
                pooling, own, values = self.poolings[number], poolings == number, pooled[first : first + len(regions)]
                if pooling.kind == "window":
                    lengths = np.array([end - start for start, end, _, _ in regions])
                    terms[prompt, own] = (values[:, columns[own]] - log_length(lengths)[:, None] * penalties[own]).max(
                        0
                    )
                else:
                    terms[prompt, own] = pooling.combine(regions, values)[columns[own]]
            first += len(regions)
        return terms

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return np.array(self.term_poolings), np.array(self.term_columns), np.array(self.length_penalties, np.float32)

    @cached_property
    def _has_penalties(self) -> bool:
        return any(self.length_penalties)


def all_finite(values: np.ndarray) -> bool:
    """This runs in every step that ends a prompt, where searching bytes is cheaper than a NumPy reduction."""
    return False not in np.isfinite(values).tobytes()


def log_length(lengths: np.ndarray) -> np.ndarray:
    """What a length penalty multiplies. The highest of many windows grows with the logarithm of their number."""
    return np.log(np.maximum(lengths / SHORT_MESSAGE, 1))
