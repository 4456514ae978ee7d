"""A linear probe over hidden states."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from vllm_probes_kernels.reference import token_scores

from .columns import Columns
from .files import write_files
from .pooling import require_numbers, response_peak, score_tokens
from .readout import Readout
from .spans import Content, Spans
from .spec import ProbeSpec
from .storage import load_probe, probe_files


class Probe(ProbeSpec):
    """`score = sum over layers of weights . pooled activation + bias`, which fires at `score >= 0`."""

    @staticmethod
    def _vector(weight: ArrayLike) -> Tensor:
        return torch.as_tensor(weight).detach().to("cpu", torch.float32, copy=True).reshape(-1)

    @classmethod
    def load(cls, directory: str | Path) -> Self:
        return cls(**vars(load_probe(Path(directory))))

    def save(self, directory: str | Path) -> None:
        write_files(probe_files(self, Path(directory)))

    def decision_function(self, features: Mapping[int, Tensor]) -> Tensor:
        """Scores pooled features, `{layer: [B, H] or [H]}`. Returns [B], on the CPU."""
        values = self._layers(features, self.parts * self.width)
        weights = torch.tensor(self.stacked(self.weights)).transpose(0, 1).flatten(1)[..., None]
        return self._finish(torch.atleast_1d(token_scores(values, weights.to(values[0].device))[..., 0].cpu()))

    def predict(self, features: Mapping[int, Tensor]) -> Tensor:
        return self.decision_function(features) >= 0

    def score_hidden(
        self, hidden: Mapping[int, Tensor], prompt_mask: Tensor | None = None, header_mask: Tensor | None = None
    ) -> Tensor:
        """Scores `{layer: [B, T, H]}`. The masks keep the span and the header, which `ProbeSet.read` finds itself."""
        if self.header and header_mask is None:
            raise ValueError("this probe reads the assistant's header too: pass header_mask, or use ProbeSet.read")
        values, columns = self._layers(hidden, self.width), Columns([self])
        in_tap_order = [values[self.taps.index(tap)] for tap in columns.taps]
        by_token = token_scores(in_tap_order, torch.tensor(columns.weights, device=values[0].device)).cpu()
        mask = torch.ones(by_token.shape[:2]) if prompt_mask is None else prompt_mask.cpu()
        rows = [row[kept] for row, kept in zip(by_token, mask.bool(), strict=True)]
        if self.pooling != "mean" and not all(map(len, rows)):
            raise ValueError("a row is fully masked, so it has no token to read")
        readout = Readout.of({"": self}, columns)

        def raw_score(row: Tensor) -> float:
            if self.span == "response":
                return response_peak(row[:, 0], self)
            spans = Spans(len(row), [Content(0, len(row), is_tool=self.span == "tool")])
            return float(score_tokens(readout, spans, row)[0]) if len(row) else 0.0

        scores = torch.tensor([raw_score(row) for row in rows])
        if self.header and header_mask is not None:
            kept = header_mask.cpu().bool()
            scores += by_token[..., readout.column_of(0)].where(kept, 0).sum(1) / kept.sum(1).clamp(min=1)
        return self._finish(scores)

    def as_gate(self) -> "Gate":
        """A gate that opens, row by row, where this probe fires on the prompt."""
        if self.span == "response":
            raise ValueError("a gate reads the prompt, but this probe reads the response")
        return Gate(self)

    def _layers(self, values: Mapping[int, Tensor], width: int) -> list[Tensor]:
        found = []
        for layer in self.layer_ids:
            if layer not in values:
                raise KeyError(f"the probe reads layer {layer}, but got only layers {sorted(values)}")
            found.append(value := torch.as_tensor(values[layer]).detach())
            if value.shape[-1] != width:
                raise ValueError(f"layer {layer} has width {value.shape[-1]}, but the probe expects {width}")
        return found

    def _finish(self, raw: Tensor) -> Tensor:
        require_numbers(raw.numpy())
        return raw + self.bias


@dataclass(eq=False)
class Gate:
    """Holds a probe's decision for the generation in progress. It starts closed."""

    probe: Probe
    is_open: Tensor | None = field(default=None, init=False)  # [rows], once every layer has reported
