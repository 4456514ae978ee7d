"""What a fit is asked to do. The command line and the Python functions all end in one `Recipe`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..core.calibration import Rule, check_rule
from ..core.messages import Message
from ..core.probe import Probe
from ..core.spec import DEFAULT_WINDOW, POOLINGS, SPANS, require_choice, require_window

# Shares of the model's depth. An early layer keeps the words, and the middle ones hold the meaning.
DEPTHS = (0.07, 0.42, 0.54, 0.72)
PROMPT_WINDOW = 12  # An answer's is shorter, so that a monitor stops it sooner.


@dataclass
class Recipe:
    span: str = "last_user"
    pooling: str = "auto"
    window: int | None = None  # None takes the span's default.
    layers: Sequence[int] | None = None
    rule: Rule = "balanced"
    contexts: list[list[Message]] = field(default_factory=list)  # The user's own, for the examples to stand in.

    def __post_init__(self) -> None:
        require_choice("span", self.span, SPANS)
        allowed = POOLINGS if self.span in ("last_user", "untrusted") else [own for own in POOLINGS if own != "focus"]
        if self.pooling in (None, "auto"):
            self.pooling = "focus" if "focus" in allowed else "window"
        require_choice(
            f"with the span {self.span}, pooling", self.pooling, ["window"] if self.span == "response" else allowed
        )
        check_rule(self.rule)
        require_window(self.window_tokens)

    def taps(self, num_layers: int) -> list[int]:
        taps = sorted(set(self.layers or spread_layers(range(num_layers))))
        if not 0 <= taps[0] <= taps[-1] < num_layers:
            raise ValueError(f"layers {taps} are out of range for a model of {num_layers} layers")
        return taps

    @property
    def window_tokens(self) -> int:
        default = DEFAULT_WINDOW if self.span == "response" else PROMPT_WINDOW
        return default if self.window is None else self.window

    @property
    def has_window(self) -> bool:
        return self.pooling in ("focus", "window")

    def probe(self, model_type: str, taps: list[int], weights: Tensor, focus: Tensor | None, bias: float = 0) -> Probe:
        """weights: [parts * taps * H]; focus: [taps * H]."""
        by_tap = weights.view(2 if self.pooling == "mean_last" else 1, len(taps), -1).unbind(1)
        return Probe(
            model_type,
            "layer_input",
            self.pooling,
            taps,
            dict(zip(taps, by_tap, strict=True)),
            bias,
            span=self.span,
            window=self.window_tokens,
            focus={} if focus is None else dict(zip(taps, focus.view(len(taps), -1), strict=True)),
            header=self.has_window and self.span != "response",
        )


def spread_layers(layers: Sequence[int]) -> list[int]:
    """Up to four. They depend on nothing but the model, so probes fitted apart share their taps."""
    if len(layers) <= len(DEPTHS):
        return list(layers)
    return sorted({layers[round(depth * len(layers))] for depth in DEPTHS})
