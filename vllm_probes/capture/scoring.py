"""Offline scores: the same regions and readout as in the engine, from any reader."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch

from ..core.columns import Columns
from ..core.pooling import require_numbers, response_peak
from ..core.provenance import CANARY_TEXTS
from ..core.readout import Readout
from ..core.regions import flatten, token_regions
from ..core.renderer import Rendered
from ..core.spec import ProbeSpec
from .reader import Prompt, Reader


def raw_scores(reader: Reader, probes: Mapping[str, ProbeSpec], rows: Sequence[Rendered]) -> np.ndarray:
    """[rows, probes], before the biases. A probe whose span a row lacks scores ABSENT."""
    return view_scores(reader, probes, rows, with_history=False)[0]


def view_scores(
    reader: Reader, probes: Mapping[str, ProbeSpec], rows: Sequence[Rendered], with_history: bool
) -> tuple[np.ndarray, list[int]]:
    """Likewise for each row itself, and then for any of its earlier turns. Also returns how many views each row has."""
    columns, specs = Columns(probes.values()), list(probes.values())
    readout = Readout.of(probes, columns)
    watched = [index for index, probe in enumerate(specs) if probe.span == "response"]
    regions = [readout.views(row.spans, with_history) for row in rows]
    flat = [[region for view in own for region in flatten(view)] for own in regions]
    answers = [token_regions(row.spans.length, len(row.token_ids)) if watched else [] for row in rows]
    prompts = [
        Prompt(row.token_ids, own + answer or token_regions(0, 1))
        for row, own, answer in zip(rows, flat, answers, strict=True)
    ]
    counts = list(map(len, regions))
    firsts = [0, *accumulate(counts)]
    scores = np.empty((firsts[-1], len(specs)))
    for index, pooled in reader.scores(prompts, columns.taps, columns.weights):
        count, own = len(flat[index]), scores[firsts[index] : firsts[index + 1]]
        own[:] = readout.view_scores([regions[index]], pooled[:count])
        for probe in watched if answers[index] else ():
            own[0, probe] = response_peak(torch.tensor(pooled[count:, readout.column_of(probe)]), specs[probe])
    require_numbers(scores)
    return scores, counts


def biased_scores(reader: Reader, probes: Mapping[str, ProbeSpec], rows: Sequence[Rendered]) -> np.ndarray:
    return raw_scores(reader, probes, rows) + [probe.bias for probe in probes.values()]


def canary_scores(reader: Reader, probes: Mapping[str, ProbeSpec]) -> np.ndarray:
    """[canaries, probes], before the biases."""
    columns = Columns(probes.values())
    readout, rows = Readout.of(probes, columns), [reader.renderer.canary(text) for text in CANARY_TEXTS]
    regions = [readout.canary_regions(row.spans) for row in rows]
    prompts = [Prompt(row.token_ids, flatten(own)) for row, own in zip(rows, regions, strict=True)]
    pooled = dict(reader.scores(prompts, columns.taps, columns.weights))
    return readout.raw_scores(regions, np.concatenate([pooled[index] for index in range(len(rows))]))
