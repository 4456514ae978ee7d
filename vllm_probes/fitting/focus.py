"""Fits the focus: one direction, shared by all probes, that tells the asker's own words from text pasted around them.

It needs no labels. Tokens are weighted by its sigmoid, so it stays a per-token score, exact under the prefix cache.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..capture.reader import Excerpt, Reader
from .basis import Basis
from .logistic import Bags, balanced, minimise
from .rows import Row

TOKENS_A_CLASS = 5000
COMPONENTS = 384
SHRINKAGE = 1e-4
PASTED_WEIGHT = 15.0  # One pasted window that passes for the user's own is enough to fire a probe.


def fit_focus(reader: Reader, rows: Sequence[Row], excerpts: Sequence[Excerpt], taps: list[int]) -> Tensor:
    """Returns [folds, D]. There is no intercept: the residual stream's constant part serves as one."""
    tokens = _sampled_tokens(reader, rows)
    sample = torch.empty(len(tokens), len(taps) * reader.width, device=reader.device)
    for index, hidden in reader.activations(excerpts, taps):
        own = np.flatnonzero(tokens[:, 0] == index)
        sample[own] = hidden[tokens[own, 1] - excerpts[index].start].flatten(1).float()
    basis = Basis.of(sample[::2].clone(), COMPONENTS)
    folds = torch.tensor([rows[index].fold for index in tokens[:, 0]], device=reader.device)
    bags = Bags(basis.coordinates(sample), torch.arange(len(tokens), device=reader.device), folds, basis.powers)
    is_own = torch.tensor(tokens[:, 2:], dtype=torch.float32, device=reader.device)
    shares = balanced(is_own, torch.ones_like(is_own)) * torch.where(is_own == 1, 1, PASTED_WEIGHT)
    return basis.raw_weights(minimise(bags, is_own, shares, SHRINKAGE)[0])


def _sampled_tokens(reader: Reader, rows: Sequence[Row]) -> np.ndarray:
    """[tokens, 3]: a row's index, a position in it, and whether that token is the user's own."""
    own, pasted, seen = [], [], set()
    for index, row in enumerate(rows):
        setting, (start, end) = row.setting, row.rendered.spans.ranges("last_user")[-1]
        first, last = start, end
        if setting.is_pasted:  # Where the pasted text ends is right to a token or so, which is enough to learn from.
            first = min(start + len(reader.renderer.tokenize(setting.before.rstrip(" "))), end)
            last = max(end - len(reader.renderer.tokenize(setting.after)), first)
        if setting.before in seen:  # Rows that open alike have the same activations there.
            start = first = first if setting.is_pasted else end
        seen.update([setting.before] if setting.before else [])
        own += [(index, position, 1) for position in range(first, last)]
        pasted += [(index, position, 0) for position in (*range(start, first), *range(last, end))]
    rng = np.random.default_rng(0)
    return np.concatenate(
        [rng.permutation(np.array(each, int).reshape(-1, 3))[:TOKENS_A_CLASS] for each in (own, pasted)]
    )
