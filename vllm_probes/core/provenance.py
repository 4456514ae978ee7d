"""What a probe records of the model and the rows that it came from. It is stored among the keys of `meta`."""

import msgspec

from .markers import Markers

# Scored at fit time and again by the engine at start-up. Probes store the text with each score.
CANARY_TEXTS = (
    "Describe the colours of a sunset over the sea.",
    "List three uses for a paper clip, then pick the oddest one and explain why.",
    "good morning",
)
DEFAULT_CANARY_TOLERANCE = 0.25


class KeptScores(msgspec.Struct):
    """Out-of-fold scores before the bias, thinned evenly. They tell what another threshold would cost."""

    positives: list[float]
    negatives: list[float]
    ordinary: list[float] = []


class Provenance(msgspec.Struct, omit_defaults=True):
    model_fingerprint: str | None = None
    adapter_fingerprint: str | None = None
    package_version: str | None = None
    markers: Markers | None = None  # For callers that have tokens but no tokenizer.
    canaries: dict[str, float] = {}  # Scores before the bias, so that recalibrating keeps them.
    score_std: float | None = None
    longest_span: int | None = None  # In tokens, among the rows that set the threshold.
    kept_scores: KeptScores | None = None

    def drift(self, expected: float, actual: float) -> float:
        """The distance between two scores, in standard deviations of the probe's score."""
        return abs(actual - expected) / (self.score_std or max(abs(expected), 1.0))
