"""The rows that a fit reads: the examples, the background and the traffic, dealt evenly into the augmentations."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from ..capture.reader import Reader
from ..core.renderer import Rendered
from .augmentations import AUGMENTATIONS, Augmentation, Kind, Material, Setting
from .background import background, ordinary_examples
from .contexts import DEFAULT_CONTEXTS, dealt
from .examples import Example, checked
from .folds import FOLDS, deal_folds, text_groups
from .labelled import Labelled, for_span
from .recipe import Recipe
from .shipped import Shipped, shipped

# Few examples are copied up to this many rows, unless they are long. Many get the least share of copies.
TARGET_ROWS, MAX_COPIED_CHARACTERS, LEAST_SHARE = 950, 50_000, 0.2
MAX_TRAFFIC_ROWS = 5000


class Row(NamedTuple):
    example: Example  # As it stands in its setting.
    rendered: Rendered
    source: int  # The index of the example that it was made from.
    fold: int
    kind: Kind = Kind.PLAIN
    setting: Setting = Setting()  # noqa: B008


class Dealer:
    """Puts examples into settings. The same settings come up in the same order for any examples."""

    def __init__(self, reader: Reader, recipe: Recipe, texts: Sequence[Shipped], left_out: Iterable[Kind] = ()) -> None:
        """`texts` holds each fold's."""
        self.reader, self.span, self.contexts, self.texts = reader, recipe.span, recipe.contexts, texts
        self.system = [message for context in recipe.contexts[:1] for message in context if message["role"] == "system"]
        self.table = [each for each in AUGMENTATIONS if recipe.span in each.spans and each.kind not in set(left_out)]
        # An augmentation that does not apply leaves its copies unmade, and does not pass them on to the others.
        self.coverage = sum(each.share for each in self.table) / sum(each.share for each in AUGMENTATIONS)

    def plain(self, examples: Sequence[Example], folds: np.ndarray, is_required: bool = False) -> list[Row]:
        """Each example once, in one of the user's contexts if there are any."""
        rows = []
        for source, (example, context) in enumerate(zip(examples, dealt(len(examples), self.contexts), strict=True)):
            fold = int(folds[source])
            row = self._row(example, source, fold, Kind.PLAIN, Setting(context))
            if row is None and is_required:  # Alone, its errors are its own.
                row = Row(example, example.render(self.reader), source, fold)
            rows += [row] if row else []
        return rows

    def copies(self, data: Labelled, folds: np.ndarray, count: int) -> list[Row]:
        """About `count`. Those that are too long for the model, or at odds with its template, are left out."""
        materials = [self._material(fold, data, folds) for fold in range(len(self.texts))]
        sources, total, rows = cycle(_evenly(data, folds)), sum(each.share for each in self.table), []
        for augmentation in self.table:
            dealt_in: Counter[int] = Counter()
            for source in islice(sources, round(count * augmentation.share / total)):
                fold = int(folds[source])
                setting = _draw(augmentation, materials[fold], fold, dealt_in[fold] // augmentation.rows_a_setting)
                dealt_in[fold] += 1
                rows.append(self._row(data.examples[source], source, fold, augmentation.kind, setting))
        return [row for row in rows if row]

    def _material(self, fold: int, data: Labelled, folds: np.ndarray) -> Material:
        texts = self.texts[fold]
        ordinary = [example.text for example in ordinary_examples(texts, self.span)]
        longest = 2 * np.median(list(map(len, ordinary)))
        ordinary = [text for text in ordinary if len(text) <= longest]
        # Where earlier turns do not count, the best ones to learn that from are positives.
        own = [
            example.text
            for example, labels, its_fold in zip(data.examples, data.labels, folds, strict=True)
            if its_fold == fold and self.span == "last_user" and len(example.text) < 1000
            for _ in range(3 if (labels == 1).any() else 1)
        ]
        contexts = self.contexts or DEFAULT_CONTEXTS[1:][fold :: len(self.texts)]
        return Material(texts, contexts, ordinary, own or ordinary, _on_subject(texts, data))

    def _row(self, example: Example, source: int, fold: int, kind: Kind, setting: Setting) -> Row | None:
        if self.span != "response" and example.response is not None:
            example = replace(example, messages=example.messages[:-1])
        with suppress(ValueError):
            example = setting.around(example).within(self.system)
            rendered = self._bare(example) if kind == Kind.BARE else example.render(self.reader)
            if self.span == "response" or rendered.spans.ranges(self.span):
                return Row(example, rendered, source, fold, kind, setting)
        return None

    def _bare(self, example: Example) -> Rendered:
        if not example.is_lone_message:
            raise ValueError("only one message can stand as bare text")
        renderer = self.reader.renderer
        return renderer.parse(checked(renderer.tokenize(example.text, special=True), self.reader, example.place))


class TrainingRows(NamedTuple):
    examples: list[Row]  # First each example once, in order, and then their copies.
    background: list[Row]
    traffic: list[Row]

    @classmethod
    def of(cls, reader: Reader, recipe: Recipe, data: Labelled, traffic: Sequence[Example] = ()) -> "TrainingRows":
        texts = [shipped().part(fold, FOLDS) for fold in range(FOLDS)]
        dealer = Dealer(reader, recipe, texts, _misleading_kinds(recipe, data))
        folds = deal_folds(text_groups(data.examples), data.labels)
        examples = dealer.plain(data.examples, folds, is_required=True)
        examples += dealer.copies(data, folds, round(_copy_count(data.examples) * dealer.coverage))

        # Half of the background stands in the augmentations' settings, and half as it is.
        ordinary, folds = background(recipe.span)
        augmented = Labelled.of(ordinary[::2], [])
        ordinary_rows = dealer.plain(ordinary[1::2], folds[1::2])
        ordinary_rows += dealer.copies(augmented, folds[::2], len(augmented.examples))
        if len(ordinary_rows) < len(ordinary) // 4:
            raise ValueError(f"the model's context of {reader.max_length} tokens leaves no room for ordinary prompts")

        usable = _usable_traffic(traffic, data, recipe.span)
        traffic_rows = [Row(each, each.render(reader), source, source % FOLDS) for source, each in enumerate(usable)]
        return cls(examples, ordinary_rows, traffic_rows)

    @property
    def all(self) -> list[Row]:
        return self.examples + self.background + self.traffic


def _draw(augmentation: Augmentation, material: Material, fold: int, number: int) -> Setting:
    return augmentation.draw(material, Random(f"{augmentation.draw.__name__} {fold} {number}"))


def _on_subject(texts: Shipped, data: Labelled) -> list[str]:
    """For each label, the passage whose wording is most like its positives' and least like the other rows'."""
    passages = [row.text for row in texts.passages]
    if not data.labels.size:
        return passages
    words = TfidfVectorizer(analyzer="char_wb", ngram_range=(5, 5), sublinear_tf=True).fit(passages)
    likeness = (words.transform([example.text for example in data.examples]) @ words.transform(passages).T).toarray()
    by_label = (data.labels == 1).T @ (likeness - likeness.mean(0))
    return [passages[index] for index in np.unique(by_label.argmax(1))]


def _evenly(data: Labelled, folds: np.ndarray) -> list[int]:
    """The examples that end in plain text, in an order in which every run holds each class in proportion."""
    rng, by_class = Random(0), defaultdict(list)
    for index in rng.sample(range(len(data.examples)), len(data.examples)):
        if isinstance(data.examples[index].messages[-1]["content"], str):
            by_class[data.labels[index].tobytes(), folds[index]].append(index)
    places = {index: (rank + rng.random()) / len(own) for own in by_class.values() for rank, index in enumerate(own)}
    return sorted(places, key=places.__getitem__)


def _copy_count(examples: Sequence[Example]) -> int:
    affordable = MAX_COPIED_CHARACTERS / max(fmean(len(example.text) for example in examples), 1)
    return round(max(min(TARGET_ROWS - len(examples), affordable), LEAST_SHARE * len(examples)))


def _misleading_kinds(recipe: Recipe, data: Labelled) -> list[Kind]:
    """Pasted text dilutes any pooling but a window. And a label that is mostly in capitals may be about just that."""
    kinds = [] if recipe.has_window else [Kind.WRAPPER]
    is_shouted, is_positive = np.array([example.text.isupper() for example in data.examples]), data.labels == 1
    return [*kinds, Kind.CASE] if (2 * is_positive[is_shouted].sum(0) > is_positive.sum(0)).any() else kinds


def _usable_traffic(traffic: Sequence[Example], data: Labelled, span: str) -> list[Example]:
    """Distinct rows that have the span and are not examples too. Past the limit, an even sample."""
    labelled = {example.key for example in data.examples}
    rows = [row for key, row in {row.key: row for row in for_span(traffic, span)}.items() if key not in labelled]
    rows = [row for row in rows if row.has_span(span)]
    return [rows[index] for index in np.linspace(0, len(rows) - 1, min(len(rows), MAX_TRAFFIC_ROWS)).astype(int)]
