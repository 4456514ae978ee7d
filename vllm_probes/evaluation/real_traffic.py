"""Measures probes on what the examples do not show: ordinary prompts, conversations and wrapped messages."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np

from ..capture.reader import Reader
from ..capture.scoring import biased_scores
from ..core.rates import ErrorRates, Rate, RealTraffic
from ..core.spec import ProbeSpec
from ..fitting.background import held_out_ordinary
from ..fitting.examples import Example
from ..fitting.plan import Labelled
from ..fitting.shipped import shipped
from ..fitting.variants import Variants, render_variants

ROWS = 160  # Of each kind.


def on_real_traffic(
    reader: Reader, probes: Mapping[str, ProbeSpec], examples: Sequence[Example]
) -> dict[str, RealTraffic]:
    """With the shipped texts that no probe is fitted on, under the examples' own system prompt if they have one."""
    context = [message for message in examples[0].messages[:1] if message["role"] == "system"]
    labelled, found = [example for example in examples if example.is_labelled], {}
    for span in dict.fromkeys(probe.span for probe in probes.values()):
        own = {name: probe for name, probe in probes.items() if probe.span == span}
        ordinary = biased_scores(reader, own, held_out_ordinary(reader, span, context)) >= 0
        variants = Variants(
            [] if span in ("tool", "response") else labelled, shipped(held_out=True), span != "last_user"
        )
        errors = []
        for made in (
            chain(variants.after_turns(ROWS * 3 // 4, rounds=1), variants.before_afterthoughts(ROWS // 4)),
            chain(variants.after_passages(ROWS * 3 // 4), variants.beside_blocks(ROWS // 4)),
        ):
            kept, rows = render_variants(made, [], reader)
            labels = Labelled.of([labelled[variant.source] for variant in kept], list(own)).labels.reshape(-1, len(own))
            fired: np.ndarray = biased_scores(reader, own, rows) >= 0
            errors.append([ErrorRates.of(*columns).balanced_error for columns in zip(fired.T, labels.T, strict=True)])
        for index, name in enumerate(own):
            found[name] = RealTraffic(Rate.of(ordinary[:, index]), errors[0][index], errors[1][index])
    return found
