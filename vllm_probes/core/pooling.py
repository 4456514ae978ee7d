"""Pools token scores on the host, as the engine's kernel does on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from vllm_probes_kernels.reference import best_window, pool_region

from .readout import Readout
from .regions import Region, flatten
from .spans import Spans
from .spec import ProbeSpec


def pool_regions(scores: Tensor, regions: Sequence[Region], first: int = 0) -> np.ndarray:
    """scores: [tokens from position `first`, columns]. Returns [regions, columns]."""
    scores = scores.cpu()

    def tokens(start: int, end: int) -> Tensor:
        return scores[start - first : end - first]

    pooled = [
        pool_region(tokens(start, end), window, focus, short, tokens(header_start, header_end))
        for start, end, window, focus, short, header_start, header_end in regions
    ]
    return (torch.stack(pooled) if pooled else scores[:0]).numpy()


def score_tokens(readout: Readout, spans: Spans, scores: Tensor) -> np.ndarray:
    """From one prompt's [tokens, columns] to [probes], before the biases."""
    regions = readout.regions(spans)
    return readout.raw_scores([regions], pool_regions(scores, flatten(regions)))[0]


def response_peak(scores: Tensor, probe: ProbeSpec) -> float:
    """From an answer's [tokens]. They are padded in front, so that a full window ends at every token."""
    padded = torch.cat([scores.new_full((probe.window - 1,), probe.resting), scores])
    return best_window(padded[:, None], probe.window).item()


def require_numbers(values: np.ndarray) -> None:
    """Scores may be ABSENT, but never NaN or positive infinity."""
    if not (values < np.inf).all():
        raise ValueError("a probe score is not finite: the activations hold NaN or infinity. Try float32")
