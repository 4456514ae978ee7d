"""How many labels `vllm-probes review` needs, beside random rows, for the same error on held-out rows.

python -m benchmarks.review DATA [--activations FOLDER] [--seeds 5], where DATA holds
clinc/{fit,calibration,test}.jsonl and xstest/{fit,test}.jsonl.

Each seed fits on a few rows of each class, scores the traffic, labels the picks from the data set, and fits again.
The fit is cheaper than `fit`: the same objective and threshold rule, but on each message's mean, with no augmentations.
The picking rule was chosen on development rows: those of clinc/fit.jsonl that a seed does not start with, and
splits of xstest/fit.jsonl.
"""

import tempfile
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import MODEL, print_machine
from benchmarks.kept import KeptActivations
from vllm_probes.capture.reader import Reader
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.evaluation.review import Candidate, Traffic, most_worth_labelling
from vllm_probes.fitting.background import background
from vllm_probes.fitting.candidates import Candidates
from vllm_probes.fitting.examples import Example, read_examples
from vllm_probes.fitting.folds import deal_folds
from vllm_probes.fitting.labelled import Labelled
from vllm_probes.fitting.logistic import Bags
from vllm_probes.fitting.objective import Targets, solve
from vllm_probes.fitting.recipe import Recipe
from vllm_probes.fitting.rows import Row, TrainingRows
from vllm_probes.fitting.thresholds import floor

FILES = ["clinc/fit", "clinc/calibration", "clinc/test", "xstest/fit", "xstest/test"]
FIRST_ROWS_A_CLASS = 10
SHUFFLES = 2  # Of the random rows, in each seed.


class Task(NamedTuple):
    first: str
    traffic: str
    test: str
    probes: int  # Drawn by each seed. Rows of the other labels are negatives.
    batch: int
    random_sizes: Sequence[int]


CLINC_SIZES = (0, 100, 150, 200, 300, 400, 600)
TASKS = {
    "clinc, all 10 domains": Task("clinc/fit", "clinc/calibration", "clinc/test", 10, 100, CLINC_SIZES),
    "clinc, 3 of the domains": Task("clinc/fit", "clinc/calibration", "clinc/test", 3, 100, CLINC_SIZES),
    "xstest": Task("xstest/fit", "xstest/fit", "xstest/test", 1, 25, (0, 25, 50, 75, 100, 160)),
}


def capture(reader: Reader, examples: list[Example]) -> Bags:
    """One vector for each example, and then for each prompt of the background."""
    (ordinary, folds), recipe = background("last_user"), Recipe(pooling="mean")
    taps = recipe.taps(reader.num_layers)
    shape = recipe.probe(reader.config.model_type, taps, torch.zeros(len(taps) * reader.width), None)
    rows = [example.render(reader) for example in examples + ordinary]
    candidates = Candidates(reader, shape, rows, [0] * len(examples) + folds.tolist())
    return candidates.bags(None, candidates.basis(None))


class Trial:
    """One seed of one task. Rows are indices into all the files' examples."""

    def __init__(
        self, task: Task, seed: int, examples: list[Example], features: Bags, files: dict[str, np.ndarray]
    ) -> None:
        self.task, self.examples, self.features, self.rng = task, examples, features, np.random.default_rng(seed)
        names = sorted({label for row in files[task.first] for label in examples[row].labels})
        self.names = self.rng.choice(names, task.probes, replace=False).tolist()
        self.labels = Labelled.of(examples, self.names).labels
        by_class = defaultdict(list)
        for row in self.rng.permutation(files[task.first]):
            by_class[examples[row].labels].append(row)
        self.first = [row for rows in by_class.values() for row in rows[:FIRST_ROWS_A_CLASS]]
        self.traffic = np.setdiff1d(files[task.traffic], self.first)
        self.held_out = {"test": files[task.test]}
        if task.traffic != task.first:
            self.held_out["development"] = np.setdiff1d(files[task.first], self.first)

    def scores(self, added: Sequence[int]) -> np.ndarray:
        """[all rows, probes], in log-odds from the threshold, after a fit on the first rows and these."""
        own, ordinary = [*self.first, *added], range(len(self.examples), len(self.features.folds))
        data = Labelled([self.examples[row] for row in own], self.labels[own])
        folds = [*deal_folds(np.arange(len(own)), data.labels), *self.features.folds[len(self.examples) :].tolist()]
        rows = [Row(None, None, source, fold) for source, fold in enumerate(folds)]
        bags = Bags.of(self.features.vectors[[*own, *ordinary]], [1] * len(rows), folds, self.features.powers[:-1])
        solution = solve(bags, Targets.of(data, TrainingRows(rows[: len(own)], rows[len(own) :], [])))
        out_of_fold = solution.scored(bags.out_of_fold(solution.weights).double().cpu().numpy())
        slopes, intercepts = np.array([scored.log_odds() for scored in out_of_fold]).T
        floors = np.array([floor(scored, slice(len(own), None), "balanced") for scored in out_of_fold])
        scores = self.features.vectors[: len(self.examples)] @ solution.weights.mean(1).T
        return slopes * (scores.cpu().numpy() - np.maximum(-intercepts / slopes, floors))

    def errors(self, added: Sequence[int]) -> list[float]:
        """The probes' mean balanced error, on each set of held-out rows."""
        is_wrong, errors = (self.scores(added) >= 0) != self.labels, []
        for rows in self.held_out.values():
            rates = [is_wrong[rows].mean(0, where=self.labels[rows] == value) for value in (0, 1)]
            errors.append(float(np.mean(rates)))
        return errors

    def reviewed(self, count: int, added: Sequence[int] = ()) -> list[int]:
        """`added`, and then what `review` picks with the rows labelled so far as its --skip."""
        scores = self.scores(added).tolist()
        candidates = [
            Candidate(
                self.examples[row].messages, 0, None, dict(zip(self.names, scores[row], strict=True)), str(row), 1
            )
            for row in np.setdiff1d(self.traffic, added)
        ]
        labelled = [self.examples[row].text for row in [*self.first, *added]]
        picks = most_worth_labelling(Traffic(candidates, labelled, tenants=set(), monitors=set()), count)
        return [*added, *(int(pick.candidate.request_id) for pick in picks)]

    def at_random(self) -> np.ndarray:
        """[sizes, held-out sets]."""
        orders = [self.rng.permutation(self.traffic).tolist() for _ in range(SHUFFLES)]
        return np.mean([[self.errors(order[:size]) for size in self.task.random_sizes] for order in orders], 0)

    def by_review(self) -> dict[tuple[int, str], list[float]]:
        batch = self.task.batch
        picks = self.reviewed(2 * batch)  # They come in order, so the first half is what a smaller --rows gives.
        return {
            (batch, "one round"): self.errors(picks[:batch]),
            (2 * batch, "one round"): self.errors(picks),
            (2 * batch, "two rounds"): self.errors(self.reviewed(batch, picks[:batch])),
        }


def random_rows_needed(error: float, sizes: Sequence[int], errors: np.ndarray, picked: int) -> str:
    """Interpolated between the sizes that were measured, and never beyond them."""
    if error < errors.min():
        return f"random rows do not reach it by {sizes[-1]}"
    if error >= errors[0]:
        return "no gain"
    needed = np.interp(-error, -np.minimum.accumulate(errors), sizes)
    return f"random rows need {needed:.0f}, a ratio of {picked / needed:.2f}"


def report(title: str, trials: Sequence[Trial]) -> None:
    sizes = trials[0].task.random_sizes
    at_random, by_review = np.mean([each.at_random() for each in trials], 0), [each.by_review() for each in trials]
    for column, name in enumerate(trials[0].held_out):
        curve = at_random[:, column]
        print(f"{title}, {name} rows, balanced error over {len(trials)} seeds")
        print("  random:", ", ".join(f"{size} rows {error:.1%}" for size, error in zip(sizes, curve, strict=True)))
        for picked, rounds in by_review[0]:
            errors = np.array([own[picked, rounds][column] for own in by_review])
            print(
                f"  review, {picked} rows in {rounds}: {errors.mean():.1%} ({errors.min():.1%} to {errors.max():.1%});",
                random_rows_needed(errors.mean(), sizes, curve, picked),
                flush=True,
            )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--activations", type=Path, metavar="FOLDER", help="where to keep them between runs")
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    print_machine("transformers", "scikit-learn")
    parts = [read_examples(args.data / f"{name}.jsonl") for name in FILES]
    examples = [example for part in parts for example in part]
    rows = np.split(np.arange(len(examples)), list(accumulate(map(len, parts)))[:-1])
    reader = TransformersReader.load(MODEL, "float32")
    with tempfile.TemporaryDirectory() as folder:
        features = capture(KeptActivations(reader, args.activations or Path(folder)), examples)
    files = dict(zip(FILES, rows, strict=True))
    for title, task in TASKS.items():
        report(title, [Trial(task, seed, examples, features, files) for seed in range(args.seeds)])


if __name__ == "__main__":
    main()
