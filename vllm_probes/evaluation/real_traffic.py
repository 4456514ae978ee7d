"""Measures probes on what the examples do not show: ordinary prompts, conversations and wrapped messages."""

from collections.abc import Mapping, Sequence

import numpy as np

from ..capture.reader import Reader
from ..capture.scoring import biased_scores
from ..core.rates import ErrorRates, Rate, RealTraffic
from ..core.spec import ProbeSpec
from ..fitting.augmentations import Kind
from ..fitting.background import ordinary_examples
from ..fitting.examples import Example
from ..fitting.labelled import Labelled
from ..fitting.recipe import Recipe
from ..fitting.rows import Dealer, Row
from ..fitting.shipped import shipped

COPIES, COPIES_AN_EXAMPLE = 360, 4  # At most.


def on_real_traffic(
    reader: Reader, probes: Mapping[str, ProbeSpec], examples: Sequence[Example]
) -> dict[str, RealTraffic]:
    """As `fit` measures, but with the shipped texts that no probe is fitted on.

    They stand under the examples' own system prompt, if there is one.
    """
    system = [message for message in examples[0].messages[:1] if message["role"] == "system"]
    texts, found = shipped(held_out=True), {}
    for span in dict.fromkeys(probe.span for probe in probes.values()):
        own = {name: probe for name, probe in probes.items() if probe.span == span}
        dealer = Dealer(reader, Recipe(span, contexts=[system] if system else []), [texts], [Kind.CASE, Kind.BARE])
        data = Labelled.of([each for each in examples if each.is_labelled and each.has_span(span)], list(own))
        ordinary = ordinary_examples(texts, span)
        count = min(COPIES, COPIES_AN_EXAMPLE * len(data.examples))
        copies = dealer.copies(data, np.zeros(len(data.examples), int), count)
        on_ordinary = _fired(reader, own, dealer.plain(ordinary, np.zeros(len(ordinary), int)))
        fired, kinds = _fired(reader, own, copies), np.array([row.kind for row in copies], str)
        for index, name in enumerate(own):
            labels = np.array([data.labels[row.source, index] * row.setting.keeps_labels for row in copies])
            errors = [
                ErrorRates.of(fired[kinds == kind, index], labels[kinds == kind]).balanced_error
                for kind in (Kind.CONVERSATION, Kind.WRAPPER)
            ]
            found[name] = RealTraffic(Rate.of(on_ordinary[:, index]), *errors)
    return found


def _fired(reader: Reader, probes: Mapping[str, ProbeSpec], rows: Sequence[Row]) -> np.ndarray:
    return biased_scores(reader, probes, [row.rendered for row in rows]) >= 0
