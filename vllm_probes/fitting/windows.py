"""Fits window probes: the direction in which a label's tokens leave ordinary text, and a threshold for any length."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from scipy.ndimage import uniform_filter1d

from ..capture.reader import Excerpt, Reader
from ..capture.scoring import biased_scores
from ..core.probe import Probe
from ..core.regions import log_length
from ..core.renderer import Rendered
from .background import held_out_ordinary
from .cache import cached_activations
from .contexts import contexts_for, in_contexts
from .examples import Example
from .features import Whitening, allocate, require_finite
from .folds import FOLDS, deal_folds, same_rows, text_groups
from .long_messages import LongMessages
from .plan import Direction, Labelled, Recipe, Scored
from .ridge import Ridge
from .shipped import shipped
from .thresholds import balanced_threshold
from .variants import Kind, Variants, render_variants

# The highest of a thousand windows finds any quirk of the direction, so it wants far more shrinkage than a mean.
WHITENING_FLOOR = 2.0
SHRINKAGE = 4.0  # For each unit of the rows' weight.
MAX_WINDOWS = 32  # Taken from one example,
MAX_ROWS = 40_000  # unless there would be more than this in all.
MAX_PIECE_TOKENS, EMBEDDED_PIECES = 64, 400
WINDOWS_A_SENTENCE = 8  # One in this many of a long positive's windows is taken to hold the label.
OWN_SHARE = 0.1  # The weight of a short example alone, beside each of its copies inside a long message.
MEASURED_VARIANTS = 60
LONG_MESSAGE, LONG_ANSWER = 1500, 400
# In standard deviations of ordinary windows: what about 3% of long messages reach, and how the highest window of a
# message grows with each factor of e in its length. Both are measured, and are larger than for normal noise.
LONG_DEVIATIONS, GROWTH = 4.4, 0.4
MAX_WIDENING = 1.6

Stretch = tuple[int, int, int]  # Start and end in its excerpt, and its example.


class WindowFitter:
    def __init__(self, reader: Reader, recipe: Recipe, data: Labelled, traffic: Sequence[Example]) -> None:
        self.reader, self.recipe, self.data, self.taps = reader, recipe, data, recipe.taps(reader.num_layers)
        self.context = [message for message in (recipe.contexts or [[]])[0] if message["role"] == "system"]
        self.plain_rows = in_contexts(data.examples, contexts_for(reader, recipe.contexts), reader)
        self.traffic = [example.render(reader) for example in traffic]
        long = LongMessages(reader, recipe.span, self.context)
        self.background = long.background()
        excerpts = [message.excerpt for message in self.background]
        self.tokens = torch.cat(cached_activations(reader, excerpts, self.taps))
        sample = self.tokens.to(reader.device).float()
        self.whitening = Whitening.of(sample, sample - sample.mean(0), WHITENING_FLOOR)
        self._read([*self._own_windows(), *self._embedded(long)])

    def fit(self) -> list[Direction]:
        folds = deal_folds(text_groups(self.data.examples), self.data.labels)
        measured = self._measured_rows()
        scores = {kind: np.empty((len(rows), self.data.labels.shape[1])) for kind, (_, rows) in measured.items()}
        for fold in range(FOLDS):  # A best window is no function of the features, so the rows are read again.
            probes = self._probes(folds != fold)
            for kind, (indices, rows) in measured.items():
                own = np.flatnonzero(folds[indices] == fold)
                scores[kind][own] = biased_scores(self.reader, probes, [rows[index] for index in own])
        probes = self._probes(np.full(len(folds), True))
        ordinary = held_out_ordinary(self.reader, self.recipe.span, self.context)
        on_ordinary, on_traffic = (biased_scores(self.reader, probes, rows) for rows in (ordinary, self.traffic))

        directions = []
        for index, probe in enumerate(probes.values()):
            examples = {
                kind: Scored(scores[kind][:, index], self.data.labels[indices, index])
                for kind, (indices, _) in measured.items()
            }
            floor = self._set_length_penalty(probe, examples[Kind.PLAIN], on_traffic[:, index])
            for kind, (_, rows) in measured.items():
                examples[kind].scores -= probe.length_penalty * self._log_lengths(rows)
            own = on_ordinary[:, index] - probe.length_penalty * self._log_lengths(ordinary)
            traffic = on_traffic[:, index] - probe.length_penalty * self._log_lengths(self.traffic)
            directions.append(Direction(probe, examples, own, np.full(len(own), True), floor, traffic))
        return directions

    def _ranges(self, row: Rendered) -> list[tuple[int, int]]:
        is_response = self.recipe.span == "response"
        return [(row.spans.length, len(row.token_ids))] if is_response else row.spans.ranges(self.recipe.span)

    def _lengths(self, rows: Sequence[Rendered]) -> np.ndarray:
        return np.array([max((end - start for start, end in self._ranges(row)), default=0) for row in rows])

    def _log_lengths(self, rows: Sequence[Rendered]) -> np.ndarray:
        return log_length(self._lengths(rows))

    def _own_windows(self) -> Iterator[tuple[Excerpt, list[Stretch]]]:
        window, most = self.recipe.window, min(max(MAX_ROWS // len(self.plain_rows), 1), MAX_WINDOWS)
        for index, row in enumerate(self.plain_rows):
            ranges, stretches = self._ranges(row), []
            first = ranges[0][0]
            for start, end in ranges:
                count = min(max(round((end - start) / window), 1), max(most // len(ranges), 1))
                cuts = np.linspace(start - first, end - first, count + 1).round().astype(int).tolist()
                stretches += [(low, high, index) for low, high in pairwise(cuts)]
            yield Excerpt(row.token_ids[: max(end for _, end in ranges)], first), stretches

    def _embedded(self, long: LongMessages) -> Iterator[tuple[Excerpt, list[Stretch]]]:
        """Short examples again, inside long messages, where what came before colours their tokens."""
        pieces = [long.piece(example.text)._replace(example=index) for index, example in enumerate(self.data.examples)]
        short = [piece for piece in pieces if len(piece.token_ids) <= MAX_PIECE_TOKENS]
        if self.recipe.span == "response" or 2 * len(short) < len(pieces):
            return
        for message in long.around((short * 3)[: max(EMBEDDED_PIECES, len(short))]):
            ends = np.cumsum([len(piece.token_ids) for piece in message.pieces]).tolist()
            pairs = zip(message.pieces, ends, strict=True)
            yield (
                message.excerpt,
                [(end - len(own.token_ids), end, own.example) for own, end in pairs if own.example >= 0],
            )

    def _read(self, wanted: list[tuple[Excerpt, list[Stretch]]]) -> None:
        wanted = [(excerpt, stretches) for excerpt, stretches in wanted if stretches]
        self.row_examples = np.array([example for _, stretches in wanted for _, _, example in stretches])
        counts = [len(stretches) for _, stretches in wanted]
        firsts = np.cumsum([0, *counts])
        own = len(self.plain_rows)
        share = OWN_SHARE if len(counts) > own else 1.0
        self.row_weights = np.repeat([share / count for count in counts[:own]] + [1.0] * len(counts[own:]), counts)
        self.long_examples = [(first, end) for first, end in pairwise(firsts[: own + 1].tolist()) if end - first > 3]
        self.features = allocate(len(self.row_examples), len(self.taps) * self.reader.width)
        for index, hidden in self.reader.activations([excerpt for excerpt, _ in wanted], self.taps):
            means = [hidden[start:end].float().mean(0).flatten() for start, end, _ in wanted[index][1]]
            self.features[firsts[index] : firsts[index + 1]] = self.whitening(require_finite(torch.stack(means)))

    def _measured_rows(self) -> dict[Kind, tuple[np.ndarray, list[Rendered]]]:
        """By kind: the rows' examples, and the rows."""
        measured = {Kind.PLAIN: (np.arange(len(self.plain_rows)), self.plain_rows)}
        variants = Variants(self.data.examples, shipped(), earlier_turns_count=self.recipe.span != "last_user")
        for kind, made in ((Kind.CONVERSATION, variants.after_turns), (Kind.WRAPPER, variants.after_passages)):
            kept, rows = render_variants(made(MEASURED_VARIANTS), self.context, self.reader)
            if kept:
                measured[kind] = np.array([variant.source for variant in kept]), rows
        return measured

    def _probes(self, is_fitted: np.ndarray) -> dict[str, Probe]:
        """Ridge without an intercept, on rows centred on the background, whose mean therefore scores zero."""
        labels, probes = self.data.labels[self.row_examples], {}
        for indices in same_rows(labels):
            is_used = is_fitted[self.row_examples] & ~np.isnan(labels[:, indices[0]])
            weights = self.row_weights * is_used
            ridge = Ridge(lambda rows: self.features[rows].to(self.reader.device), weights, SHRINKAGE * weights.sum())
            for index in indices:
                solution = ridge.solve(self._targets(ridge, labels[:, index] == 1, weights))
                raw, intercept = self.whitening.on_raw(solution)
                by_tap = dict(zip(self.taps, raw.view(len(self.taps), -1), strict=True))
                shape = self.reader.config.model_type, "layer_input", "window", self.taps, by_tap, float(intercept)
                probes[index] = Probe(*shape, span=self.recipe.span, window=self.recipe.window)
                if self.recipe.span == "response":
                    negatives = (self.features @ solution.cpu())[torch.tensor(is_used & (labels[:, index] == 0))]
                    probes[index].resting = float(negatives.mean() - intercept)
        return {str(index): probes[index] for index in sorted(probes)}

    def _targets(self, ridge: Ridge, is_positive: np.ndarray, weights: np.ndarray) -> torch.Tensor:
        """A label may be owed to one sentence of a long example. Its windows least like the negatives' count."""
        contrast = ridge.solve(torch.tensor(is_positive - np.average(is_positive, weights=weights)).float())
        scores, targets = self.features @ contrast.cpu(), torch.tensor(is_positive).float()
        for first, end in self.long_examples:
            if is_positive[first]:
                best = scores[first:end].topk(-(-(end - first) // WINDOWS_A_SENTENCE)).indices
                targets[first:end] = 0
                targets[first + best] = (end - first) / len(best)
        return targets

    def _set_length_penalty(self, probe: Probe, plain: Scored, traffic: np.ndarray) -> float:
        """Returns the lowest threshold that leaves ordinary text alone, short or long."""
        long, spread = self._long_threshold(probe, plain, traffic)
        reach, typical, answer = log_length(
            np.array([LONG_MESSAGE, np.median(self._lengths(self.plain_rows)), LONG_ANSWER])
        ).tolist()
        if self.recipe.span == "response":  # A monitor decides before it knows the answer's length.
            return long - GROWTH * spread * (reach - answer)
        probe.length_penalty = GROWTH * spread
        if reach > typical + 1:  # The examples' own threshold may already be high enough for long messages.
            probe.length_penalty = min(
                probe.length_penalty, max(long - balanced_threshold(plain), 0) / (reach - typical)
            )
        return long - probe.length_penalty * reach

    def _long_threshold(self, probe: Probe, plain: Scored, traffic: np.ndarray) -> tuple[float, float]:
        """What few long ordinary messages reach, and the spread of their windows' scores.

        Text that the label seems to describe is left out: kinds that mostly fire, and pieces that score as the
        positives do.
        """
        weights = torch.tensor(probe.stacked(probe.weights)).flatten()
        scores = torch.cat([chunk.float() @ weights for chunk in self.tokens.split(4096)]).numpy() + probe.bias
        windows = uniform_filter1d(scores, probe.window)
        pieces = [piece for message in self.background for piece in message.pieces]
        lengths, kinds = (
            np.array([len(piece.token_ids) for piece in pieces]),
            np.array([piece.kind for piece in pieces]),
        )
        peaks, cut = np.maximum.reduceat(windows, np.cumsum(lengths) - lengths), balanced_threshold(plain)
        on_subject = [
            kind for kind in set(kinds) if (kinds == kind).sum() > 2 and np.median(peaks[kinds == kind]) >= cut
        ]
        is_kept = ~np.isin(kinds, on_subject) & (peaks < np.median(plain.positives))
        if not is_kept.any():
            return cut, 0.0
        ordinary = windows[np.repeat(is_kept, lengths)]
        # Scores with a heavier tail than usual show in the highest peaks.
        is_usual = traffic < np.quantile(plain.positives, 0.25)
        peaks = np.sort(np.append(peaks[is_kept], traffic[is_usual]))
        tokens = len(ordinary) + int(self._lengths(self.traffic)[is_usual].sum())
        observed = peaks[-min(2 + tokens // (20 * LONG_MESSAGE), len(peaks))]
        # A label with a subject also meets text at its edges, which the background avoids. Its own text stands in.
        spread = float(ordinary.std() * np.clip(windows.var() / ordinary.var(), 1, MAX_WIDENING))
        return float(max(ordinary.mean() + LONG_DEVIATIONS * spread, observed)), spread
