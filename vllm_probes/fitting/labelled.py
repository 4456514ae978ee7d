"""Examples with a matrix of their labels, and whether they are enough to fit on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..core.calibration import require_negatives
from ..core.spec import ProbeSpec
from .examples import Example
from .folds import text_groups
from .recipe import Recipe

MIN_EXAMPLES = 5
_NEEDS = {
    "response": "a response probe needs `messages` that end with an assistant message",
    "tool": "the span `tool` needs `messages` with a tool result, or `text` to stand for one",
}


@dataclass
class Labelled:
    examples: list[Example]
    labels: np.ndarray  # [examples, probes]: 1, 0, or NaN where a probe does not use the example.

    @classmethod
    def of(cls, examples: list[Example], names: list[str]) -> "Labelled":
        labels = [[name in example.labels for name in names] for example in examples]
        return cls(examples, np.array(labels, np.float32).reshape(len(examples), len(names)))


def for_span(examples: Sequence[Example], span: str) -> list[Example]:
    return [example.as_tool_result() for example in examples] if span == "tool" else list(examples)


def for_probes(examples: Sequence[Example], probes: Mapping[str, ProbeSpec]) -> list[Example]:
    """Rows of text alone are tool results, as at fit time, if no probe would read them as the user's."""
    return for_span(examples, "tool" if {probe.span for probe in probes.values()} == {"tool"} else "")


def check_counts(names: list[str], data: Labelled, calibration: Labelled | None, recipe: Recipe) -> None:
    """Needs no model, so mistakes show before one loads."""
    groups = text_groups(data.examples)
    for index, name in enumerate(names):
        for kind, value in (("with", 1), ("without", 0)):
            if (count := len(set(groups[data.labels[:, index] == value]))) < MIN_EXAMPLES:
                raise ValueError(
                    f"too few examples {kind} the label '{name}': "
                    f"{count} distinct, and a probe needs at least {MIN_EXAMPLES}"
                )
        own = (calibration if calibration and (calibration.labels[:, index] == 0).any() else data).labels[:, index]
        if isinstance(recipe.rule, tuple) and recipe.rule[0] == "max_fpr":
            try:
                require_negatives(int((own == 0).sum()), recipe.rule[1])
            except ValueError as error:
                raise ValueError(f"'{name}': {error}. Add more, perhaps with --calibration") from None
    for example in for_span(data.examples + (calibration.examples if calibration else []), recipe.span):
        if not example.has_span(recipe.span):
            raise ValueError(f"{example.place}: {_NEEDS[recipe.span]}")
