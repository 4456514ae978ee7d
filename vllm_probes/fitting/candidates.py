"""Turns each row into its candidates: vectors such that a probe's score is the highest of their products with it."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from vllm_probes_kernels.reference import focus_weights

from ..capture.reader import Excerpt, Reader
from ..core.regions import NO_FOCUS, Pooling, Region, Regions, extent, flatten, plain_region
from ..core.renderer import Rendered
from ..core.spec import ProbeSpec
from .basis import Basis
from .logistic import Bags

COMPONENTS = 1024
BASIS_ROWS, BASIS_VECTORS_A_ROW = 2500, 3
MAX_MEMORY_BYTES = 1 << 30
CHUNK_VECTORS = 1024


class Candidates:
    """`shape` is a probe of the kind to be fitted. Only its weights are ignored."""

    def __init__(self, reader: Reader, shape: ProbeSpec, rows: Sequence[Rendered], folds: Sequence[int]) -> None:
        self.reader, self.taps, self.rows, self.folds = reader, shape.taps, rows, folds
        self.parts = Pooling.of(shape, 0 if shape.focus else NO_FOCUS)
        self.regions = [self._regions(row) for row in rows]
        extents = [extent(flatten(own)) for own in self.regions]
        self.excerpts = [Excerpt(row.token_ids[:end], start) for row, (start, end) in zip(rows, extents, strict=True)]

    def _regions(self, row: Rendered) -> Regions:
        if self.parts[0].span == "response":
            return [[plain_region(row.spans.length, len(row.token_ids), self.parts[0].window)]]
        return [part.regions(row.spans) for part in self.parts]

    def basis(self, focus: Tensor | None) -> Basis:
        """From an even sample, so its cost does not grow with the rows."""
        count = len(self.excerpts)
        chosen = np.linspace(0, count - 1, min(count, BASIS_ROWS)).astype(int).tolist()
        sample = {}
        for index, vectors in self._vectors(chosen, focus):
            sample[index] = vectors[
                np.linspace(len(vectors) - 1, 0, min(len(vectors), BASIS_VECTORS_A_ROW)).astype(int)
            ]
        return Basis.of(torch.cat([sample.pop(index) for index in chosen]), COMPONENTS)

    def bags(self, focus: Tensor | None, basis: Basis) -> Bags:
        """In the basis, with a last coordinate of 1 for the intercept."""
        counts = [self._count(regions[0]) for regions in self.regions]
        firsts = [0, *accumulate(counts)]
        vectors = _allocate(firsts[-1], len(basis.powers) + 1).fill_(1)
        waiting: list[Tensor] = []
        places: list[int] = []
        for done, (index, own) in enumerate(self._vectors(range(len(counts)), focus), 1):
            waiting.append(own)
            places += range(firsts[index], firsts[index + 1])
            if len(places) >= CHUNK_VECTORS or done == len(counts):  # One large product is faster than many small ones.
                vectors[places, :-1] = basis.coordinates(torch.cat(waiting)).cpu()
                waiting, places = [], []
        if not vectors.sum().isfinite():
            raise ValueError("the activations hold NaN or infinity. Try --dtype float32")
        device = self.reader.device if vectors.nbytes <= MAX_MEMORY_BYTES else "cpu"
        return Bags.of(vectors.to(device), counts, self.folds, basis.powers)

    def _count(self, regions: list[Region]) -> int:
        if not self.parts[0].scores_apart:
            return 1
        return sum(len(_window_starts(end - start, window)) for start, end, window, *_ in regions)

    def _vectors(self, indices: Sequence[int], focus: Tensor | None) -> Iterator[tuple[int, Tensor]]:
        """Each row's [candidates, parts * D]. focus: [folds, D], so that no row meets a focus that was fitted on it."""
        focus = None if focus is None else focus.to(self.reader.device)
        for place, hidden in self.reader.activations([self.excerpts[index] for index in indices], self.taps):
            index, tokens = indices[place], hidden.flatten(1).float()
            logits = None if focus is None else tokens @ focus[self.folds[index]]
            by_part = []
            for part, regions in zip(self.parts, self.regions[index], strict=True):
                vectors = torch.cat([_windows(tokens, logits, self.excerpts[index].start, own) for own in regions])
                if not part.scores_apart:
                    lengths = tokens.new_tensor([end - start for start, end, *_ in regions])
                    vectors = lengths[None] @ vectors / lengths.sum()
                by_part.append(vectors)
            yield index, torch.cat(torch.broadcast_tensors(*by_part), 1)


def _window_starts(length: int, window: int) -> list[int]:
    """Fitting looks at windows that overlap by half. Thresholds are set on exact scores."""
    last = max(length - window, 0)
    return [*range(0, last, max(window // 2, 1)), last]


def _windows(tokens: Tensor, logits: Tensor | None, first: int, region: Region) -> Tensor:
    """`pool_region`, before the weights and the maximum. tokens: [from position `first`, D]."""
    start, end, window, _, short, header_start, header_end = region
    window, own = min(window, end - start), tokens[start - first : end - first]
    if logits is not None:
        weights = focus_weights(logits[start - first : end - first], window, short)
        own = own * (weights / weights.unfold(0, window, 1).mean(1).max())[:, None]
    means = torch.stack([own[offset : offset + window].mean(0) for offset in _window_starts(len(own), window)])
    return means + tokens[header_start - first : header_end - first].mean(0) if header_start < header_end else means


def _allocate(*shape: int) -> Tensor:
    """Float32, in a temporary file if it is large."""
    if 4 * math.prod(shape) <= MAX_MEMORY_BYTES:
        return torch.empty(shape)
    with tempfile.TemporaryFile() as file:
        return torch.from_numpy(np.memmap(file, np.float32, "w+", shape=shape))
