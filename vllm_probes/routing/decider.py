"""From scores to what happens to each prompt. The scheduler and the offline commands share this.

It knows routes by number and holds no text, so it is all of a policy that the scheduler needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from ..core.readout import Readout, Regions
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
        return list(map(self.readout.regions, self.turns(spans)))

    def turns(self, spans: Spans) -> list[Spans]:
        return [spans, *spans.earlier_turns()] if self._has_sticky else [spans]

    def decide(self, prompts: Sequence[Sequence[Regions]], pooled: np.ndarray) -> list[Verdict]:
        """`prompts` holds each one's `views`, and `pooled` the rows of all their regions."""
        counts = list(map(len, prompts))
        return self.judge(self.readout.raw_scores([view for views in prompts for view in views], pooled), counts)

    def judge(self, raw_scores: np.ndarray, counts: Sequence[int]) -> list[Verdict]:
        """raw_scores: [views, probes]. `counts` says how many of them each prompt has."""
        biases, required, enforced, sticky = self._arrays
        scores, count = raw_scores + biases, len(self.effects)
        is_whole = np.isfinite(scores).all()
        matches = self.conditions(scores if is_whole else np.where(np.isfinite(scores), scores, np.nan))
        steers = matches[:, count:]
        matches = now = np.concatenate([matches[:, :count], self._none[: len(scores)]], 1)
        broken = None if is_whole else np.isnan(scores)
        if len(counts) < len(scores):
            firsts = np.cumsum(counts) - counts
            # An earlier turn passes on the route that it took or would have taken, if that is sticky.
            taken, rows = np.zeros_like(matches), np.arange(len(matches))
            taken[rows, (matches & enforced).argmax(1)] = taken[rows, matches.argmax(1)] = True
            scores, steers, now = scores[firsts], steers[firsts], matches[firsts]
            matches = now | np.logical_or.reduceat(taken & sticky, firsts)
            broken = None if broken is None else np.logical_or.reduceat(broken, firsts)

        winners, leaders = (matches & enforced).argmax(1).tolist(), matches.argmax(1).tolist()
        verdicts = [
            Verdict(row.tobytes(), NONE if winner == count else winner, NONE if leader == winner else leader)
            for row, winner, leader in zip(scores, winners, leaders, strict=True)
        ]
        for verdict, own, leader in zip(verdicts, now, leaders, strict=True) if matches is not now else ():
            verdict.is_sticky = not own[leader if verdict.route == NONE else verdict.route]
        for row, entry in np.argwhere(steers).tolist() if self.strengths else ():
            verdicts[row].steers += (entry,)
        for row in np.flatnonzero(broken.any(1)).tolist() if broken is not None else ():
            verdict = verdicts[row]
            verdict.is_broken, verdict.shadow_route = True, NONE
            if broken is not None and (broken[row] & required).any():
                verdicts[row] = Verdict(verdict.scores, is_broken=True, fails=True)
        return verdicts

    def without_scores(self) -> Verdict:
        return self.judge(np.full((1, len(self.biases)), np.nan), [1])[0]

    @cached_property
    def _arrays(self) -> _Arrays:
        enforced, sticky = np.array([*self.enforced, True]), np.array([*self.sticky, False])
        return _Arrays(np.array(self.biases), np.array(self.required), enforced, sticky)

    @cached_property
    def _has_sticky(self) -> bool:
        return any(self.sticky)

    @cached_property
    def _none(self) -> np.ndarray:
        return np.broadcast_to(True, (1 << 40, 1))
