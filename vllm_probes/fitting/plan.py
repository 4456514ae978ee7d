"""What a fit is asked to do, and what a fitter hands back."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..core.calibration import Rule, check_rule
from ..core.messages import Message
from ..core.probe import Probe
from ..core.spec import DEFAULT_WINDOW, POOLINGS, SPANS, require_choice, require_window
from .examples import Example
from .variants import Kind

# Shares of the model's depth. An early layer keeps the words, and the middle ones hold the meaning.
DEPTHS = (0.07, 0.42, 0.54, 0.72)


@dataclass
class Recipe:
    span: str = "last_user"
    pooling: str | None = None  # None takes the span's default.
    window: int = DEFAULT_WINDOW
    layers: Sequence[int] | None = None
    rule: Rule = "balanced"
    contexts: list[list[Message]] = field(default_factory=list)  # The user's own. Without them, varied ones.

    def __post_init__(self) -> None:
        require_choice("span", self.span, SPANS)
        if self.span == "response":
            require_choice("a response probe's pooling", self.pooling or "window", ("window",))
        if self.span in ("response", "tool"):
            self.pooling = self.pooling or "window"
        require_choice("pooling", self.pooling or "mean", POOLINGS)
        if self.pooling == "focus" and self.span not in ("last_user", "untrusted"):
            raise ValueError(f"focus pooling finds a user's own words, so it does not apply to the span {self.span}")
        check_rule(self.rule)
        require_window(self.window)

    @property
    def poolings(self) -> list[str]:
        """Those to choose from. The first is kept unless another is clearly better."""
        if self.pooling:
            return [self.pooling]
        return ["focus", "mean"] if self.span == "last_user" else ["mean", "mean_last"]

    def taps(self, num_layers: int) -> list[int]:
        taps = sorted(set(self.layers or spread_layers(range(num_layers))))
        if not 0 <= taps[0] <= taps[-1] < num_layers:
            raise ValueError(f"layers {taps} are out of range for a model of {num_layers} layers")
        return taps


def spread_layers(layers: Sequence[int]) -> list[int]:
    """Up to four. They depend on nothing but the model, so probes fitted apart share their taps."""
    if len(layers) <= len(DEPTHS):
        return list(layers)
    return sorted({layers[round(depth * len(layers))] for depth in DEPTHS})


@dataclass
class Labelled:
    examples: list[Example]
    labels: np.ndarray  # [examples, probes]: 1, 0, or NaN where a probe does not use the example.

    @classmethod
    def of(cls, examples: list[Example], names: list[str]) -> "Labelled":
        return cls(examples, np.array([[name in example.labels for name in names] for example in examples], np.float32))


@dataclass
class Scored:
    scores: np.ndarray
    labels: np.ndarray  # 1, 0, or NaN for unused.

    @property
    def positives(self) -> np.ndarray:
        return self.scores[self.labels == 1]

    @property
    def negatives(self) -> np.ndarray:
        return self.scores[self.labels == 0]


@dataclass
class Direction:
    """A probe without its threshold, and its scores, bias included, on rows that it was not fitted on."""

    probe: Probe
    examples: dict[Kind, Scored]
    ordinary: np.ndarray  # All the background,
    is_described: np.ndarray  # and which of it the label seems to describe.
    floor: float = -np.inf  # The lowest threshold that leaves long ordinary text alone.
    traffic: np.ndarray = field(default_factory=lambda: np.empty(0))
    is_bare: np.ndarray | None = None  # By example: whether it was read outside any context.
