"""Fits probes that pool a whole message: ridge on the examples and their variants, against the background."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from vllm_probes_kernels.reference import focus_weights

from ..capture.reader import Excerpt, Reader
from ..core.probe import Probe
from ..core.regions import Pooling
from ..core.renderer import Rendered
from .background import Ordinary, ordinary_prompts
from .cache import cached_activations
from .contexts import contexts_for, dealt, in_contexts
from .examples import Example
from .features import Whitening, allocate, require_finite, sample_tokens
from .focus import Marked, fit_focus
from .folds import same_rows, text_groups
from .plan import Direction, Labelled, Recipe, Scored
from .ridge import LeaveGroupOut, Ridge
from .shipped import shipped
from .thresholds import balanced_threshold, smooth_error
from .variants import Kind, Variant, Variants, render_variants

SHRINKAGE = 0.3  # Against whitened rows whose squared length averages 1.
WHITENING_FLOOR = 1.0
BACKGROUND_WEIGHT = 0.2  # Of an example's, which its variants share.
TARGET_ROWS = 1200
CLEAR_GAIN = 0.02  # In balanced error, for a pooling to replace the default.
PASSAGES_A_LABEL = 3


class PooledFitter:
    """Rows are the examples, then their variants, the background and the traffic. A row has one vector a part."""

    def __init__(self, reader: Reader, recipe: Recipe, data: Labelled, traffic: Sequence[Example]) -> None:
        self.reader, self.recipe, self.data, self.taps = reader, recipe, data, recipe.taps(reader.num_layers)
        self.candidates = {name: Pooling.of(recipe.span, name, 0) for name in recipe.poolings}
        self.parts = list(dict.fromkeys(part for parts in self.candidates.values() for part in parts))
        self.contexts = contexts_for(reader, recipe.contexts)
        self._read_background()
        self.plain_rows = in_contexts(data.examples, self.contexts, reader)
        self.is_bare = np.array([not context for context in dealt(len(data.examples), self.contexts)])
        plain = self._read(self.plain_rows)
        system = [message for message in self.contexts[0] if message["role"] == "system"]
        variants, rows = render_variants(self._variants(plain), system, reader)
        self.blocks = [plain, self._read(rows), self.background, self._read([row.render(reader) for row in traffic])]

        self.indices = np.array([*range(len(plain)), *(variant.source for variant in variants)], int)
        self.kinds = np.array([Kind.PLAIN] * len(plain) + [variant.kind for variant in variants])
        kinds = np.unique([prompt.kind for prompt in self.ordinary], return_inverse=True)[1]
        groups = [text_groups(data.examples)[self.indices], kinds, text_groups(traffic)]
        self.groups = np.concatenate([own * len(groups) + number for number, own in enumerate(groups)])

    def fit(self) -> list[Direction]:
        best: dict[int, tuple[float, Direction]] = {}
        for name in self.candidates:
            for index, direction in self._directions(name):
                error = np.nanmean([smooth_error(scored) for scored in direction.examples.values()])
                if index not in best or error < best[index][0] - CLEAR_GAIN:
                    best[index] = float(error), direction
        return [best[index][1] for index in sorted(best)]

    def _read_background(self) -> None:
        self.ordinary = ordinary_prompts(self.reader, self.contexts)
        excerpts = [self._excerpt(prompt.rendered) for prompt in self.ordinary]
        hidden = cached_activations(self.reader, excerpts, self.taps)
        messages = [self._marked(*each) for each in zip(self.ordinary, excerpts, hidden, strict=True)]
        self.focus = fit_focus(messages, self.reader.device) if "focus" in self.candidates else None
        self.background = torch.stack(
            [self._pool(prompt.rendered, tokens) for prompt, tokens in zip(self.ordinary, hidden, strict=True)]
        )
        own = [message.activations[message.own] for message in messages]
        deviations = torch.cat([tokens - tokens.mean(0) for tokens in own])
        sample, within = (sample_tokens(tokens, self.reader.device) for tokens in (torch.cat(own), deviations))
        self.whitening = Whitening.of(sample, within, WHITENING_FLOOR)
        self.passages = {
            prompt.passage: message.activations[: message.own.start].float().mean(0)
            for prompt, message in zip(self.ordinary, messages, strict=True)
            if prompt.passage and prompt.passage in prompt.before and message.own.start
        }

    def _marked(self, prompt: Ordinary, excerpt: Excerpt, hidden: Tensor) -> Marked:
        """Where the pasted text ends is right to a token or so, which is enough to learn from."""
        start, end = prompt.rendered.spans.ranges("last_user")[-1]
        start, end = max(start, excerpt.start), min(end, len(excerpt.token_ids))
        before, after = (len(self.reader.renderer.tokenize(text)) for text in (prompt.before.rstrip(" "), prompt.after))
        first = min(before, end - start - 1)
        own = slice(first, max(end - start - after, first + 1))
        return Marked(
            excerpt.token_ids[start:end],
            hidden[start - excerpt.start : end - excerpt.start],
            own,
            prompt.before + prompt.after,
        )

    def _variants(self, plain: Tensor) -> Iterator[Variant]:
        """Few examples each get every kind of variant. Many examples share them out."""
        variants = Variants(self.data.examples, shipped(), earlier_turns_count=self.recipe.span != "last_user")
        share = max(TARGET_ROWS - len(plain), len(plain) * 2 // 5) // 6
        yield from variants.after_turns(share * 2)
        yield from variants.after_passages(share)
        yield from variants.after_passages(share, self._passages_on_subject(plain))
        yield from variants.beside_blocks(min(share // 3, 60))
        yield from variants.in_other_case(share * 3 // 2, capitals=True)
        yield from variants.in_other_case(share, capitals=False)

    def _passages_on_subject(self, plain: Tensor) -> list[str]:
        """Those most like each label. A question picks up the subject of a passage before it, and must not count it."""
        if not self.passages:
            return []
        positives = torch.tensor(self.data.labels == 1).float()
        means = (positives / positives.sum(0)).T @ plain[:, 0]
        passages = self.whitening(torch.stack(list(self.passages.values())))
        likeness = (self.whitening(means) - self.whitening(plain[:, 0].mean(0))) @ (passages - passages.mean(0)).T
        texts = list(self.passages)
        return [texts[index] for index in likeness.topk(min(PASSAGES_A_LABEL, len(texts))).indices.unique().tolist()]

    def _excerpt(self, row: Rendered) -> Excerpt:
        regions = [region for part in self.parts for region in part.regions(row.spans)]
        start = min(row.spans.ranges(self.recipe.span))[0]
        return Excerpt(row.token_ids[: max(end for _, end, _, _ in regions)], start)

    def _read(self, rows: Sequence[Rendered]) -> Tensor:
        features = allocate(len(rows), len(self.parts), len(self.taps) * self.reader.width)
        for index, hidden in self.reader.activations([self._excerpt(row) for row in rows], self.taps):
            features[index] = require_finite(self._pool(rows[index], hidden.flatten(1)))
        return features

    def _pool(self, row: Rendered, hidden: Tensor) -> Tensor:
        """hidden: [the excerpt's tokens, D]. A span of several messages is pooled as one, since its label is one."""
        first, pooled = min(row.spans.ranges(self.recipe.span))[0], []
        for part in self.parts:
            tokens = torch.cat([hidden[start - first : end - first] for start, end, _, _ in part.regions(row.spans)])
            tokens = tokens.float()
            if part.kind == "focus" and self.focus is not None:
                weights = focus_weights(tokens @ self.focus.to(tokens.device))
                pooled.append(weights @ tokens / weights.sum())
            else:
                pooled.append(tokens.mean(0))
        return torch.stack(pooled).cpu()

    def _directions(self, pooling: str) -> Iterator[tuple[int, Direction]]:
        parts = [self.parts.index(part) for part in self.candidates[pooling]]
        centre = self.whitening(self.background[:, parts]).mean(0)
        scale = (self.whitening(self.background[:, parts]) - centre).square().sum((1, 2)).mean().rsqrt()

        def design(rows: slice) -> Tensor:
            whitened = (self.whitening(_rows(self.blocks, rows)[:, parts]) - centre) * scale
            return torch.nn.functional.pad(whitened.flatten(1), (0, 1), value=1)  # The intercept's column.

        labels = self.data.labels[self.indices]
        by_kind = {kind: np.flatnonzero(self.kinds == kind) for kind in Kind if (self.kinds == kind).any()}
        for indices in same_rows(labels):
            # Only the focus can see past pasted text. Other poolings are measured on wrappers, but learn little there.
            shares = np.where((self.kinds == Kind.WRAPPER) & (pooling != "focus"), 1e-3, 1.0)
            shares *= (
                np.where(np.isnan(labels[:, indices[0]]), 1e-6, 1) / np.bincount(self.indices, shares)[self.indices]
            )
            weights = np.concatenate([shares, np.full(len(self.groups) - len(shares), BACKGROUND_WEIGHT)])
            ridge = LeaveGroupOut(Ridge(design, weights, SHRINKAGE), self.groups)
            for index in indices:
                solution, scores, is_described = self._solve(ridge, labels[:, index])
                whitened = solution[:-1].view_as(centre) * scale
                raw, intercepts = self.whitening.on_raw(whitened)
                bias = float(solution[-1] - (whitened * centre).sum()) + float(intercepts.sum())
                own, ordinary, traffic = np.split(scores, [len(labels), len(labels) + len(self.ordinary)])
                examples = {kind: Scored(own[rows], labels[rows, index]) for kind, rows in by_kind.items()}
                probe, described = self._probe(pooling, raw, bias), is_described[: len(ordinary)]
                yield index, Direction(probe, examples, ordinary, described, traffic=traffic, is_bare=self.is_bare)

    def _solve(self, ridge: LeaveGroupOut, labels: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """Unlabelled rows are negatives, except those that the label seems to describe, which are dropped.

        Those are the rows that fire a probe fitted without their like. Traffic may be full of them, so it starts out
        dropped. Returns the solution, every row's score out of fold, and which unlabelled rows were dropped.
        """
        own, plain = len(labels), len(self.data.examples)
        targets = torch.zeros(len(self.groups))
        targets[:own] = torch.tensor(labels == 1)
        dropped = np.arange(len(targets)) >= own + len(self.ordinary)
        for _ in range(2):
            scores = ridge.fit(targets, torch.tensor(dropped))[1].numpy()
            dropped[own:] = scores[own:] >= balanced_threshold(Scored(scores[:plain], labels[:plain]))
        solution, left_out = ridge.fit(targets, torch.tensor(dropped))
        return solution, left_out.numpy().astype(float), dropped[own:]

    def _probe(self, pooling: str, weights: Tensor, bias: float) -> Probe:
        """weights: [parts, taps * H]."""
        by_tap = weights.unflatten(1, (len(self.taps), -1)).unbind(1)
        focus = self.focus.view(len(self.taps), -1) if pooling == "focus" and self.focus is not None else ()
        return Probe(
            self.reader.config.model_type,
            "layer_input",
            pooling,
            self.taps,
            dict(zip(self.taps, by_tap, strict=True)),
            bias,
            span=self.recipe.span,
            focus=dict(zip(self.taps, focus, strict=False)),
        )


def _rows(blocks: Sequence[Tensor], rows: slice) -> Tensor:
    """A slice of the blocks' concatenation, which may not fit in memory."""
    pieces, first = [], 0
    for block in blocks:
        pieces.append(block[max(rows.start - first, 0) : max(rows.stop - first, 0)])
        first += len(block)
    return torch.cat(pieces)
