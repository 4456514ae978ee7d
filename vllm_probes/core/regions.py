"""Which stretches of a prompt a pooling reads, and how their pooled rows become one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .spans import Spans

NO_FOCUS = -1
# With focus pooling, a message that holds less than this share of its span's weight leans on the span's mean.
# So a pasted document or a "thanks" in a message of its own neither fires a probe nor hides the question.
MINOR_SHARE = 0.05
SHORT_MESSAGE = 32  # Tokens that a length penalty leaves alone.

Region = tuple[int, int, int, int]  # Start, end, window and focus column, as the pooling kernel takes them.
Regions = list[list[Region]]  # One list per pooling.


def token_regions(start: int, end: int) -> list[Region]:
    return [(position, position + 1, 1, NO_FOCUS) for position in range(start, end)]


def flatten(regions: Regions) -> list[Region]:
    return [region for group in regions for region in group]


def log_length(lengths: np.ndarray) -> np.ndarray:
    """What a length penalty multiplies. The highest of many windows grows with the logarithm of their number."""
    return np.log(np.maximum(lengths / SHORT_MESSAGE, 1))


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

    def combine(
        self, groups: Sequence[list[Region]], pooled: np.ndarray, columns: np.ndarray, penalties: np.ndarray
    ) -> np.ndarray:
        """From a row for each region of these groups, none of which is empty, to [groups, columns]."""
        values = pooled.take(columns, 1)
        lengths = np.array([[end - start] for group in groups for start, end, _, _ in group])
        if self.kind == "window":
            values = values - log_length(lengths) * penalties
        if len(values) == len(groups):
            return values
        sizes = list(map(len, groups))
        firsts = np.cumsum(sizes) - sizes

        def with_share_of_group(rows: np.ndarray) -> np.ndarray:
            return rows + MINOR_SHARE * np.add.reduceat(rows, firsts).repeat(sizes, 0)

        if self.kind == "focus" and self.span == "last_user":
            masses = pooled[:, self.focus, None] + 1e-12
            values = with_share_of_group(values * masses) / with_share_of_group(masses)
        if self.scores_apart:
            return np.maximum.reduceat(values, firsts)
        return np.add.reduceat(values * lengths, firsts) / np.add.reduceat(lengths, firsts)

    def accumulate(self, groups: Sequence[list[Region]], values: np.ndarray) -> np.ndarray:
        """From each turn's own regions and values, [turns, columns], to those of the conversation up to that turn."""
        if self.span in ("untrusted", "tool") and self.kind != "handover" and self.scores_apart:
            return np.maximum.accumulate(values)
        if self.span == "untrusted" and self.kind == "mean":
            tokens = np.array([[sum(end - start for start, end, _, _ in group)] for group in groups])
            return (values * tokens).cumsum(0) / tokens.cumsum(0)
        return values[np.maximum.accumulate([turn * bool(group) for turn, group in enumerate(groups)])]  # The latest.
