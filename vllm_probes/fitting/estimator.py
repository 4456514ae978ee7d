"""Fits probes, up to their thresholds.

A probe is the mean of five, each fitted without one fold. Their scores on those folds choose the shrinkage,
set the threshold and give the printed figures.
"""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..capture.reader import Reader
from ..capture.scoring import biased_scores
from ..core.probe import Probe
from .cache import MAX_CACHE_BYTES, CachingReader, cache_folder
from .candidates import Candidates
from .focus import fit_focus
from .folds import FOLDS
from .labelled import Labelled
from .logistic import Bags
from .objective import Solution, Targets, solve
from .recipe import Recipe
from .rows import TrainingRows
from .thresholds import Scored


class Direction(NamedTuple):
    """A probe without its threshold."""

    probe: Probe
    scored: Scored  # Every row out of fold, with the bias. Unlabelled rows that were dropped have no label.
    shrinkage: float


def fit_directions(reader: Reader, recipe: Recipe, data: Labelled, rows: TrainingRows) -> list[Direction]:
    reader, taps = CachingReader(reader), recipe.taps(reader.num_layers)
    model_type, zeros = reader.config.model_type, torch.zeros(len(taps) * reader.width)
    parts, has_focus = 1 + (recipe.pooling == "mean_last"), recipe.pooling == "focus"
    shape = recipe.probe(model_type, taps, zeros.repeat(parts), zeros if has_focus else None)
    candidates = Candidates(reader, shape, [row.rendered for row in rows.all], [row.fold for row in rows.all])
    background = candidates.excerpts[len(rows.examples) :][: len(rows.background)]
    with tempfile.TemporaryDirectory() as folder:
        reader.keep(background, taps, cache_folder(), MAX_CACHE_BYTES)
        reader.keep(candidates.excerpts, taps, Path(folder), shutil.disk_usage(folder).free // 2)
        focus = fit_focus(reader, rows.background, background, taps) if has_focus else None
        basis = candidates.basis(focus)
        bags = candidates.bags(focus, basis)
        solution = solve(bags, Targets.of(data, rows))
        weights, biases = basis.raw_weights(solution.weights[..., :-1]), solution.weights[..., -1].cpu()
        resting = _resting(bags, solution) if recipe.span == "response" else torch.zeros(len(weights))

        def probe(label: int, folds: slice) -> Probe:
            own_focus = None if focus is None else focus[folds].mean(0)
            found = recipe.probe(
                model_type, taps, weights[label, folds].mean(0), own_focus, float(biases[label, folds].mean())
            )
            found.resting = float(resting[label])
            return found

        scores = np.empty((len(rows.all), len(weights)))
        for fold in range(FOLDS):
            probes = {str(label): probe(label, slice(fold, fold + 1)) for label in range(len(weights))}
            own = [index for index, row in enumerate(rows.all) if row.fold == fold]
            scores[own] = biased_scores(reader, probes, [candidates.rows[index] for index in own])
    means = [probe(label, slice(None)) for label in range(len(weights))]
    return list(map(Direction, means, solution.scored(scores), solution.shrinkages.tolist()))


def _resting(bags: Bags, solution: Solution) -> Tensor:
    """By label: the usual score of a token in a negative answer, before the bias."""
    is_negative = ((solution.targets == 0) & (solution.shares > 0))[:, bags.owners].float()
    usual = is_negative @ bags.vectors[:, :-1] / is_negative.sum(1, keepdim=True)
    return (usual * solution.weights.mean(1)[:, :-1]).sum(1).cpu()
