"""Probes and the classifier, fitted on the same rows and asked about the same rows."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.classifier import Classifier, Encoder
from vllm_probes.capture.reader import Reader
from vllm_probes.capture.scoring import biased_scores
from vllm_probes.core.calibration import Rule
from vllm_probes.fitting.examples import Example
from vllm_probes.fitting.fit import fit_recipe
from vllm_probes.fitting.labelled import Labelled, for_span
from vllm_probes.fitting.recipe import Recipe
from vllm_probes.fitting.rows import TrainingRows


class Models(NamedTuple):
    reader: Reader
    encoder: Encoder | None


class Rivals:
    def __init__(self, models: Models, examples: list[Example], **options: Rule | str) -> None:
        self.reader, self.names = models.reader, sorted({label for example in examples for label in example.labels})
        recipe = Recipe(**options)
        data = Labelled.of(for_span(examples, recipe.span), self.names)
        self.probes = fit_recipe(self.reader, self.names, data, recipe)
        self.classifier = models.encoder and Classifier(
            models.encoder, data, TrainingRows.of(self.reader, recipe, data)
        )

    def labels(self, examples: list[Example]) -> np.ndarray:
        return Labelled.of(examples, self.names).labels

    def scores(self, examples: list[Example]) -> dict[str, np.ndarray]:
        ours = biased_scores(self.reader, self.probes, [example.render(self.reader) for example in examples])
        return {"ours": ours} | ({"classifier": self.classifier.scores(examples)} if self.classifier else {})

    def report(self, title: str, examples: list[Example], measure: Callable[[np.ndarray], object]) -> None:
        """`measure` takes the decisions, [rows, labels]."""
        results = "; ".join(f"{side} {measure(scores >= 0)}" for side, scores in self.scores(examples).items())
        print(f"{title}: {results}", flush=True)
