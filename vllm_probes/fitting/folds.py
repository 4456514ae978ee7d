"""Splits rows so that copies of a text stay together and every label reaches every part."""

from collections.abc import Sequence

import numpy as np

from .examples import Example

FOLDS = 5


def text_groups(examples: Sequence[Example]) -> np.ndarray:
    first: dict[str, int] = {}
    return np.array([first.setdefault(example.key, index) for index, example in enumerate(examples)], int)


def _strata(groups: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's group, numbered from 0, and each group's rarest label (one more stands for none)."""
    _, firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)
    has = labels[firsts] == 1
    rarity = np.where(has, has.sum(0), len(firsts) + 2)
    return numbers, np.column_stack([rarity, np.full(len(firsts), len(firsts) + 1)]).argmin(1)


def deal_folds(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's fold. labels: [rows, probes]."""
    numbers, strata = _strata(groups, labels)
    order = np.lexsort((np.random.default_rng(0).random(len(strata)), strata))
    return (np.argsort(order) % FOLDS)[numbers]
