"""The usual alternative: a small sentence encoder with a logistic head, in front of the server.

It gets all that a probe gets: the background, the augmentations, the objective and the threshold rule.
Its counterpart of the best window is the best of a message and its sentences.
"""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModel, AutoTokenizer

from vllm_probes.fitting.basis import Basis
from vllm_probes.fitting.examples import Example
from vllm_probes.fitting.labelled import Labelled
from vllm_probes.fitting.logistic import Bags
from vllm_probes.fitting.objective import Targets, solve
from vllm_probes.fitting.rows import TrainingRows
from vllm_probes.fitting.thresholds import floor, rule_threshold

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder:
    def __init__(self, name: str = ENCODER, device: torch.device | str = "cpu") -> None:
        self.model, self.tokenizer = AutoModel.from_pretrained(name).to(device), AutoTokenizer.from_pretrained(name)

    @torch.no_grad()
    def embed(self, texts: list[str]) -> Tensor:
        """It reads at most 256 tokens, as it was trained to."""
        order, parts = np.argsort([len(text) for text in texts]), []
        for first in range(0, len(texts), 32):
            chosen = [texts[index] for index in order[first : first + 32]]
            batch = self.tokenizer(chosen, padding=True, truncation=True, max_length=256, return_tensors="pt")
            batch = batch.to(self.model.device)
            parts.append((self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(parts))[np.argsort(order)]


def pieces(example: Example) -> list[str]:
    """What a gateway would give a classifier: each message since the assistant's last, and its sentences."""
    latest = takewhile(lambda message: message["role"] in ("user", "tool"), example.messages[::-1])
    texts = [message["content"] for message in latest]
    sentences = [part for text in texts for part in re.split(r"(?<=[.!?])\s+|\n+", text) if part.strip()]
    return list(dict.fromkeys(texts + sentences))


class Classifier:
    def __init__(self, encoder: Encoder, data: Labelled, rows: TrainingRows) -> None:
        # It does not read earlier turns, so a follow-up's label would be noise to it.
        rows = rows._replace(examples=[row for row in rows.examples if len(row.setting.following) < 2])
        self.encoder, self.basis = encoder, None
        bags = self._bags([row.example for row in rows.all], [row.fold for row in rows.all])
        solution = solve(bags, Targets.of(data, rows))
        self.weights = solution.weights.mean(1, keepdim=True)
        out_of_fold = bags.out_of_fold(solution.weights).double().cpu().numpy()
        self.thresholds = [
            max(rule_threshold(scored, "balanced"), floor(scored, slice(len(rows.examples), None), "balanced"))
            for scored in solution.scored(out_of_fold)
        ]

    def _bags(self, examples: Sequence[Example], folds: list[int]) -> Bags:
        by_row = list(map(pieces, examples))
        embedded = self.encoder.embed([text for texts in by_row for text in texts])
        self.basis = self.basis or Basis.of(embedded.clone(), embedded.shape[1])
        vectors = torch.nn.functional.pad(self.basis.coordinates(embedded), (0, 1), value=1)
        return Bags.of(vectors, list(map(len, by_row)), folds, self.basis.powers)

    def scores(self, examples: Sequence[Example]) -> np.ndarray:
        """[rows, labels]. It fires from zero up."""
        return self._bags(examples, [0] * len(examples)).scores(self.weights)[..., 0].cpu().numpy() - self.thresholds
