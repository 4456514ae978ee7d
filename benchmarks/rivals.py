"""`vllm-probes fit` and the classifier, fitted on the same rows and asked about the same rows."""

import json
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from itertools import takewhile
from pathlib import Path

import numpy as np

from benchmarks.classifier import Classifier, Encoder
from benchmarks.common import MODEL
from vllm_probes.capture.scoring import biased_scores
from vllm_probes.capture.transformers_reader import TransformersReader
from vllm_probes.cli.launch import COMMAND
from vllm_probes.core.storage import load_probes
from vllm_probes.fitting.examples import Example
from vllm_probes.fitting.plan import Labelled


@cache
def models() -> tuple[TransformersReader, Encoder]:
    return TransformersReader.load(MODEL, "float32"), Encoder()


def fit(data: Path, out: Path, *options: str, env: dict[str, str] | None = None) -> None:
    command = [*COMMAND, "fit", "--model", MODEL, "--dtype", "float32", "--data", data, "--out", out, *options]
    subprocess.run(command, check=True, capture_output=True, env=env)


def latest_messages(example: Example) -> list[str]:
    """What a gateway would give a classifier: each message since the assistant's last."""
    return [
        each["content"] for each in takewhile(lambda each: each["role"] in ("user", "tool"), example.messages[::-1])
    ]


def sentences(example: Example) -> list[str]:
    """Its counterpart of a window."""
    return [part for text in latest_messages(example) for part in re.split(r"(?<=[.!?])\s+|\n+", text) if part.strip()]


class Rivals:
    def __init__(self, examples: list[Example], *options: str, split: Callable = latest_messages) -> None:
        with tempfile.TemporaryDirectory() as folder:
            rows = [{"messages": example.messages, "labels": sorted(example.labels)} for example in examples]
            Path(folder, "fit.jsonl").write_text("\n".join(map(json.dumps, rows)))
            fit(Path(folder, "fit.jsonl"), Path(folder, "probes"), *options)
            self.probes = load_probes(Path(folder, "probes"))
        self.names, self.split = list(self.probes), split
        self.classifier = Classifier(models()[1], [example.text for example in examples], self.labels(examples))

    def labels(self, examples: list[Example]) -> np.ndarray:
        return Labelled.of(examples, self.names).labels

    def scores(self, examples: list[Example]) -> dict[str, np.ndarray]:
        reader = models()[0]
        return {
            "ours": biased_scores(reader, self.probes, [example.render(reader) for example in examples]),
            "MiniLM": self.classifier.scores(list(map(self.split, examples))),
        }

    def report(self, title: str, examples: list[Example], measure: Callable[[np.ndarray], object]) -> None:
        """`measure` takes the decisions, [rows, labels]."""
        results = "; ".join(f"{side} {measure(scores >= 0)}" for side, scores in self.scores(examples).items())
        print(f"{title}: {results}", flush=True)
