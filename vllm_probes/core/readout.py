"""From the pooled rows of many prompts to their probes' scores, in a few NumPy calls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np

from .columns import Columns
from .regions import NO_FOCUS, Pooling, Regions
from .spans import Spans
from .spec import ProbeSpec

ABSENT = -np.inf  # The score of a probe whose span the prompt lacks. A broken score is NaN.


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
            for pooling in Pooling.of(probe, columns.focus_of(probe, NO_FOCUS)):
                if pooling not in readout.poolings:
                    readout.poolings.append(pooling)
                readout.term_poolings.append(readout.poolings.index(pooling))
                readout.length_penalties.append(probe.length_penalty)
        return readout

    def column_of(self, probe: int) -> int:
        return self.term_columns[self.first_terms[probe]]

    def regions(self, spans: Spans) -> Regions:
        return [pooling.regions(spans) for pooling in self.poolings]

    def views(self, spans: Spans, with_history: bool) -> list[Regions]:
        """The prompt's regions, and then those that each earlier turn adds, so their number grows only linearly."""
        views, has_had_user = [self.regions(spans)], False
        for turn in spans.earlier_turns() if with_history else ():
            has_user = not all(content.is_tool for content in turn.contents)
            keeps_user = has_had_user and not has_user
            views.append(
                [[] if keeps_user and each.span == "last_user" else each.regions(turn) for each in self.poolings]
            )
            has_had_user |= has_user
        return views

    def canary_regions(self, spans: Spans) -> Regions:
        """A canary has no answer and no tool result, so their probes read the second half of its prompt."""
        half = (spans.length // 2, spans.length, spans.length)
        return [
            pooling.regions(spans) or [(*half, pooling.focus, pooling.short_message, 0, 0)] for pooling in self.poolings
        ]

    def raw_scores(self, prompts: Sequence[Regions], pooled: np.ndarray) -> np.ndarray:
        """pooled: [all the prompts' regions, table columns]. Returns [prompts, probes], before the biases."""
        return self.view_scores([[regions] for regions in prompts], pooled)

    def view_scores(self, prompts: Sequence[Sequence[Regions]], pooled: np.ndarray) -> np.ndarray:
        """Likewise, from each prompt's `views` to [views, probes]: what it scores now, and what it did at each turn."""
        if not all_finite(pooled):
            pooled = np.where(np.isfinite(pooled), pooled, np.nan)  # Minus infinity must not pass as ABSENT.
        groups = [group for views in prompts for regions in views for group in regions]
        count = len(groups) // len(self.poolings)
        if self._has_penalties or len(groups) != len(pooled) or not all(groups):
            terms = self._combined_terms(groups, pooled)
        else:  # The usual case: each pooling has one region.
            poolings, columns = self._arrays
            cells = columns if len(self.poolings) == 1 else poolings * pooled.shape[1] + columns
            terms = pooled.reshape(count, len(self.poolings) * pooled.shape[1]).take(cells, 1)
        if count > len(prompts):
            self._accumulate_turns(prompts, terms)
        is_one_each = len(self.term_columns) == len(self.first_terms)
        return terms if is_one_each else np.add.reduceat(terms, self.first_terms, 1)

    def _combined_terms(self, groups: Regions, pooled: np.ndarray) -> np.ndarray:
        step, firsts = len(self.poolings), list(accumulate(map(len, groups), initial=0))
        terms = np.full((len(groups) // step, len(self.term_columns)), ABSENT, np.float32)
        for number, (pooling, own, columns, penalties) in enumerate(self._by_pooling):
            if present := [index for index in range(number, len(groups), step) if groups[index]]:
                rows = pooled.take([row for index in present for row in range(firsts[index], firsts[index + 1])], 0)
                views = [[index // step] for index in present]
                terms[views, own] = pooling.combine([groups[index] for index in present], rows, columns, penalties)
        return terms

    def _accumulate_turns(self, prompts: Sequence[Sequence[Regions]], terms: np.ndarray) -> None:
        for views, end in zip(prompts, accumulate(map(len, prompts)), strict=True):
            turns = terms[end - len(views) + 1 : end]
            for number, (pooling, own, _, _) in enumerate(self._by_pooling) if len(turns) > 1 else ():
                turns[:, own] = pooling.accumulate([regions[number] for regions in views[1:]], turns[:, own])

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.term_poolings), np.array(self.term_columns)

    @cached_property
    def _by_pooling(self) -> list[tuple[Pooling, np.ndarray, np.ndarray, np.ndarray]]:
        """With its terms, and their columns and penalties."""
        (poolings, columns), penalties = self._arrays, np.array(self.length_penalties, np.float32)
        terms = [np.flatnonzero(poolings == number) for number in range(len(self.poolings))]
        return [(pooling, own, columns[own], penalties[own]) for pooling, own in zip(self.poolings, terms, strict=True)]

    @cached_property
    def _has_penalties(self) -> bool:
        return any(self.length_penalties)


def all_finite(values: np.ndarray) -> bool:
    """This runs in every step that ends a prompt, where searching bytes is cheaper than a NumPy reduction."""
    return False not in np.isfinite(values).tobytes()
