"""The usual alternative: a small sentence encoder with a logistic head, in front of the server."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class Encoder:
    def __init__(self) -> None:
        self.model, self.tokenizer = AutoModel.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)

    @torch.inference_mode()
    def embed(self, texts: list[str]) -> np.ndarray:
        """It reads at most 256 tokens, as it was trained to."""
        order, parts = np.argsort([len(text) for text in texts]), []
        for first in range(0, len(texts), 32):
            chosen = [texts[index] for index in order[first : first + 32]]
            batch = self.tokenizer(chosen, padding=True, truncation=True, max_length=256, return_tensors="pt")
            parts.append((self.model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(parts)).numpy()[np.argsort(order)]


class Classifier:
    def __init__(self, encoder: Encoder, texts: list[str], labels: np.ndarray) -> None:
        options = {"class_weight": "balanced", "scoring": "balanced_accuracy", "use_legacy_attributes": False}
        self.encoder, known = encoder, encoder.embed(texts)
        self.heads = [
            LogisticRegressionCV(l1_ratios=(0,), max_iter=2000, **options).fit(known, own) for own in labels.T
        ]

    def scores(self, rows: list[list[str]]) -> np.ndarray:
        """[rows, labels]: the highest over each row's texts. It fires from zero up."""
        embedded = self.encoder.embed([text for texts in rows for text in texts])
        by_text = np.column_stack([head.decision_function(embedded) for head in self.heads])
        return np.maximum.reduceat(by_text, np.cumsum([0, *map(len, rows)])[:-1])
