"""Fits the focus: one direction, shared by all probes, that tells the asker's own words from text pasted around them.

It needs no labels. Tokens are weighted by its sigmoid, so it stays a per-token score, exact under the prefix cache.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .features import MAX_SAMPLED_TOKENS, spread_of

PASTED_WEIGHT = 200.0  # Pasted text is often many times as long as the question.
PENALTY = 3e-2
STEPS = 40
WARM_UP_TOKENS = 6  # A message's first tokens have seen little of it, and count for less.
COMMON_SHARE = 3e-3  # A token that makes up this share of all text counts half.


class Marked(NamedTuple):
    """One message."""

    token_ids: Sequence[int]
    activations: Tensor  # [tokens, D]
    own: slice
    setting: str  # What was pasted. Messages that share it count its tokens once.


def fit_focus(messages: Sequence[Marked], device: torch.device) -> Tensor:
    """Returns weights [D]. There is no intercept: the residual stream's constant part serves as one."""
    counts = Counter(token for message in messages for token in message.token_ids[message.own])
    common = COMMON_SHARE * counts.total()
    importance = torch.tensor(
        [
            min(position / WARM_UP_TOKENS, 1) * common / (common + counts[token])
            for message in messages
            for position, token in enumerate(message.token_ids[message.own], 1)
        ]
    )
    step = -(-len(importance) // MAX_SAMPLED_TOKENS)
    distinct = {message.setting: message for message in messages}.values()
    parts = [
        torch.cat([message.activations[message.own] for message in messages])[::step],
        torch.cat([message.activations[: message.own.start] for message in distinct]),
        torch.cat([message.activations[message.own.stop :] for message in distinct]),
    ]
    tokens, importance = torch.cat(parts).to(device).float(), importance[::step].to(device)
    spread = spread_of(tokens)
    tokens /= spread
    # The mean is far longer than any other direction, so steps along it are scaled down to match.
    mean = tokens.mean(0)
    unit, scale = mean / mean.norm(), 1 / mean.norm().clamp(min=1)
    steps = torch.zeros_like(spread, requires_grad=True)
    optimizer = torch.optim.LBFGS([steps], max_iter=STEPS, line_search_fn="strong_wolfe")

    def weights() -> Tensor:
        return steps + (scale - 1) * (steps @ unit) * unit

    def loss() -> Tensor:
        optimizer.zero_grad()
        own, *pasted = (tokens @ weights()).split([len(part) for part in parts])
        leaked = torch.stack([-logsigmoid(-side).sum() / max(len(side), 1) for side in pasted]).mean()
        value = -(importance * logsigmoid(own)).mean() + PASTED_WEIGHT * leaked + PENALTY * weights().square().sum()
        value.backward()
        return value

    with torch.enable_grad():
        optimizer.step(loss)
    return (weights().detach() / spread).cpu()
