"""From scores to what happens to each prompt. The scheduler and the offline commands share this.

It knows routes by number and holds no text, so it is all of a policy that the scheduler needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from ..core.readout import Readout, all_finite
from ..core.regions import Regions
from ..core.spans import Spans
from .actions import Effect
from .circuit import Circuit

NONE = -1  # No route.


class Verdict(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    scores: bytes  # Float64, by probe. NaN is broken, and minus infinity absent.
    route: int = NONE
    shadow_route: int = NONE  # One that would have won.
    steers: tuple[int, ...] = ()  # The entries that matched, enforced or not.
    is_sticky: bool = False  # It matched an earlier turn, and not this one.
    is_broken: bool = False
    fails: bool = False


class _Arrays(NamedTuple):
    biases: np.ndarray
    required: np.ndarray
    enforced: np.ndarray  # These two have a last column for NONE.
    sticky: np.ndarray


@dataclass
class Decider:
    readout: Readout
    biases: list[float]  # By probe, with the policy's offsets,
    required: list[bool]  # and whether a broken score fails the request.
    conditions: Circuit  # The routes', and then the steer entries'.
    effects: list[Effect]  # By route.
    enforced: list[bool]
    sticky: list[bool]
    strengths: list[float]  # By steer entry; zero unless it is enforced.

    def views(self, spans: Spans) -> list[Regions]:
        """What to pool for one prompt: itself, and for sticky routes each of its earlier turns."""
        return self.readout.views(spans, self.has_sticky)

    def decide(self, prompts: Sequence[Sequence[Regions]], pooled: np.ndarray) -> list[Verdict]:
        """`prompts` holds each one's `views`, and `pooled` the rows of all their regions."""
        return self.judge(self.readout.view_scores(prompts, pooled), list(map(len, prompts)))

    def judge(self, raw_scores: np.ndarray, counts: Sequence[int]) -> list[Verdict]:
        """raw_scores: [views, probes]. `counts` says how many of them each prompt has."""
        scores = raw_scores + self._arrays.biases
        is_whole = all_finite(scores)
        matches = self.conditions(scores if is_whole else np.where(np.isfinite(scores), scores, np.nan))
        firsts = None if len(counts) == len(scores) else np.cumsum(counts) - counts
        packed, size = (scores if firsts is None else scores[firsts]).tobytes(), scores.itemsize * len(self.biases)
        verdicts = [Verdict(packed[start : start + size]) for start in range(0, len(packed), size)]
        if True in matches.tobytes():  # In most steps nothing matches.
            self._choose_routes(verdicts, matches[:, : len(self.effects)], firsts)
            steers = (matches if firsts is None else matches[firsts])[:, len(self.effects) :]
            for row, entry in np.argwhere(steers).tolist() if self.strengths else ():
                verdicts[row].steers += (entry,)
        if not is_whole:
            broken = np.isnan(scores)
            self._mark_broken(verdicts, broken if firsts is None else np.logical_or.reduceat(broken, firsts))
        return verdicts

    def _choose_routes(self, verdicts: list[Verdict], matches: np.ndarray, firsts: np.ndarray | None) -> None:
        """matches: [views, routes]. `firsts` are the prompts' own views, unless that is all of them."""
        enforced, sticky, none = self._arrays.enforced, self._arrays.sticky, len(self.effects)
        matches = now = np.concatenate([matches, np.ones((len(matches), 1), bool)], 1)
        if firsts is not None:
            # An earlier turn passes on the route that it took or would have taken, if that is sticky.
            taken, rows = np.zeros_like(matches), np.arange(len(matches))
            taken[rows, (matches & enforced).argmax(1)] = taken[rows, matches.argmax(1)] = True
            now = matches[firsts]
            matches = now | np.logical_or.reduceat(taken & sticky, firsts)
        winners, leaders = (matches & enforced).argmax(1).tolist(), matches.argmax(1).tolist()
        for row, (verdict, winner, leader) in enumerate(zip(verdicts, winners, leaders, strict=True)):
            if leader != none:
                verdict.route = NONE if winner == none else winner
                verdict.shadow_route = NONE if leader == winner else leader
                verdict.is_sticky = not now[row, leader if winner == none else winner]

    def _mark_broken(self, verdicts: list[Verdict], broken: np.ndarray) -> None:
        """broken: [prompts, probes]."""
        for row in np.flatnonzero(broken.any(1)).tolist():
            if (broken[row] & self._arrays.required).any():
                verdicts[row] = Verdict(verdicts[row].scores, fails=True)
            verdicts[row].is_broken, verdicts[row].shadow_route = True, NONE

    def without_scores(self) -> Verdict:
        return self.judge(np.full((1, len(self.biases)), np.nan), [1])[0]

    @cached_property
    def _arrays(self) -> _Arrays:
        enforced, sticky = np.array([*self.enforced, True]), np.array([*self.sticky, False])
        return _Arrays(np.array(self.biases), np.array(self.required), enforced, sticky)

    @cached_property
    def has_sticky(self) -> bool:
        return any(self.sticky)
