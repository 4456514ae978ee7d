"""Which stretches of a prompt a pooling reads, and how their pooled rows become one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .spans import Range, Spans
from .spec import ProbeSpec

NO_FOCUS = -1
# These two define formats 2 and 3, whose probes depend on them. Fitting makes no probe that does.
# With focus pooling, a message that holds less than this share of its span's weight leans on the span's mean.
MINOR_SHARE = 0.05
UNPENALISED_TOKENS = 32  # Of a message, by a length penalty.

# As the pooling kernel takes them: start, end, window, focus column, short length, and the header's start and end.
Region = tuple[int, int, int, int, int, int, int]
Regions = list[list[Region]]  # One list per pooling.


def plain_region(start: int, end: int, window: int) -> Region:
    return start, end, window, NO_FOCUS, 0, 0, 0


def token_regions(start: int, end: int) -> list[Region]:
    return [plain_region(position, position + 1, 1) for position in range(start, end)]


def extent(regions: Sequence[Region]) -> Range:
    """From the first token that these regions read to the end of the last. A header never comes first."""
    return min(regions)[0], max(max(end, header_end) for _, end, *_, header_end in regions)


def flatten(regions: Regions) -> list[Region]:
    return [region for group in regions for region in group]


def log_length(lengths: np.ndarray) -> np.ndarray:
    """What a length penalty multiplies. The highest of many windows grows with the logarithm of their number."""
    return np.log(np.maximum(lengths / UNPENALISED_TOKENS, 1))


class Pooling(NamedTuple):
    span: str
    kind: str  # A probe's pooling. `mean_last` is two: `mean`, and `handover` for its extra token.
    window: int = 0  # Zero for a whole message.
    focus: int = NO_FOCUS
    short_message: int = 0
    header: bool = False

    @staticmethod
    def of(probe: ProbeSpec, focus: int = NO_FOCUS) -> "list[Pooling]":
        if probe.pooling == "mean_last":
            return [Pooling(probe.span, "mean"), Pooling(probe.span, "handover")]
        window, short_message = probe.window if probe.has_window else 0, probe.short_message if probe.focus else 0
        return [Pooling(probe.span, probe.pooling, window, focus, short_message, probe.header)]

    def regions(self, spans: Spans) -> list[Region]:
        ranges = spans.ranges(self.span)
        if self.header:
            # A turn's messages are read as one, so that the focus can weigh them against each other.
            ranges = spans.joined(ranges) if self.span == "last_user" and len(ranges) > 1 else ranges
            return [
                (max(start, min(spans.sink, end - 1)), end, self.window, self.focus, self.short_message, *header)
                for (start, end), header in zip(ranges, spans.headers(ranges), strict=True)
            ]
        if ranges and self.kind == "handover":
            token = spans.handover_token(self.span)
            return token_regions(token, token + 1)
        if self.kind == "last":
            return [plain_region(end - 1, end, 1) for _, end in (ranges if self.scores_apart else ranges[-1:])]
        return [(start, end, self.window or end - start, self.focus, self.short_message, 0, 0) for start, end in ranges]

    @property
    def scores_apart(self) -> bool:
        """Whether each message gets its own score, and the highest counts. Otherwise all their tokens are pooled."""
        return self.span != "untrusted" or self.kind in ("window", "focus")

    def combine(
        self, groups: Sequence[list[Region]], pooled: np.ndarray, columns: np.ndarray, penalties: np.ndarray
    ) -> np.ndarray:
        """From a row for each region of these groups, none of which is empty, to [groups, columns]."""
        values = pooled.take(columns, 1)
        lengths = np.array([[end - start] for group in groups for start, end, *_ in group])
        if self.kind == "window":
            values = values - log_length(lengths) * penalties
        if len(values) == len(groups):
            return values
        sizes = list(map(len, groups))
        firsts = np.cumsum(sizes) - sizes

        def with_share_of_group(rows: np.ndarray) -> np.ndarray:
            return rows + MINOR_SHARE * np.add.reduceat(rows, firsts).repeat(sizes, 0)

        if self.kind == "focus" and self.span == "last_user" and not self.header:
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
            tokens = np.array([[sum(end - start for start, end, *_ in group)] for group in groups])
            return (values * tokens).cumsum(0) / tokens.cumsum(0)
        return values[np.maximum.accumulate([turn * bool(group) for turn, group in enumerate(groups)])]  # The latest.
