"""Scores a set of probes in one read-only pass over a Transformers model."""

import threading
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor
from vllm_probes_kernels.reference import token_scores

from ..capture.taps import read_taps
from ..core.columns import Columns
from ..core.fingerprint import model_fingerprint, names_a_template
from ..core.markers import find_spans
from ..core.pooling import require_numbers, score_tokens
from ..core.probe import Probe
from ..core.readout import Readout
from ..core.renderer import ChatTemplate
from ..core.spans import Spans
from ..core.storage import load_probes, save_probes
from ..core.verification import check_probes
from ..fitting.methods import ProbeFitSpec
from ..fitting.pairs import LabeledExamples
from ..fitting.statistics import ActivationStats, StatsSpec
from .fit import fit_named
from .inputs import as_batch, positions_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


@dataclass
class ProbeReadings:
    scores: dict[str, Tensor]  # By probe: [rows]. Minus infinity where a prompt lacks the probe's span.
    decisions: dict[str, Tensor]


class PerThread[Value](threading.local):
    value: Value | None = None

    def __reduce__(self) -> tuple[type, tuple]:
        return PerThread, ()


class ProbeSet:
    def __init__(self, probes: Mapping[str, Probe]) -> None:
        if not probes:
            raise ValueError("a ProbeSet needs at least one probe")
        self._probes = dict(probes)
        self._latest: PerThread[ProbeReadings] = PerThread()
        for field in ("model_type", "location", "fingerprint"):
            if len(values := {getattr(probe, field) for probe in probes.values()} - {None}) > 1:
                raise ValueError(f"the probes of a set must share one {field}; got {sorted(values)}")
        if watching := [name for name, probe in probes.items() if probe.span == "response"]:
            raise ValueError(f"a ProbeSet reads prompts, but '{watching[0]}' reads responses")
        self.names = tuple(probes)
        self.layer_ids = sorted({layer for probe in probes.values() for layer in probe.layer_ids})
        columns = Columns(probes.values())
        self.taps, self._weights, self._readout = (
            columns.taps,
            torch.tensor(columns.weights),
            Readout.of(probes, columns),
        )
        self._markers = next(filter(None, (probe.provenance.markers for probe in probes.values())), None)
        self._has_template = any(names_a_template(probe.fingerprint) for probe in probes.values())

    @property
    def probes(self) -> Mapping[str, Probe]:
        return MappingProxyType(self._probes)

    @property
    def latest(self) -> ProbeReadings | None:
        """This thread's last readings."""
        return self._latest.value

    @classmethod
    def fit(
        cls,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerBase",
        *,
        data: Mapping[str, LabeledExamples],
        spec: ProbeFitSpec | Mapping[str, ProbeFitSpec] | None = None,
        stats: ActivationStats | StatsSpec | None = None,
        calibration_data: Mapping[str, LabeledExamples] | None = None,
        allow_model_mismatch: bool = False,
    ) -> "ProbeSet":
        return ProbeSetFit(data, spec, stats, calibration_data).fit(model, tokenizer, allow_model_mismatch)

    @classmethod
    def load(cls, directory: str | Path) -> "ProbeSet":
        return cls({name: Probe(**vars(spec)) for name, spec in load_probes(Path(directory)).items()})

    def save(self, directory: str | Path) -> None:
        """One folder a probe, which a policy's `probes` can name."""
        if unsafe := [name for name in self.names if Path(name).name != name or name.startswith(".") or not name]:
            raise ValueError(f"the probe name {unsafe[0]!r} cannot name a folder")
        save_probes(self._probes, Path(directory))

    def summary(self) -> dict[str, dict[str, object]]:
        return {
            name: {"layer_ids": probe.layer_ids, "span": probe.span, "pooling": probe.pooling, "bias": probe.bias}
            | {key: probe.meta.get(key) for key in ("method", "held_out")}
            | {key: cast(dict[str, float], probe.meta.get("calibration", {})).get(key) for key in ("f1", "fpr")}
            for name, probe in self._probes.items()
        }

    def check(
        self,
        model: "PreTrainedModel",
        tokenizer: "PreTrainedTokenizerBase | None" = None,
        allow_model_mismatch: bool = False,
    ) -> None:
        """Raises unless the probes belong to this model. With a tokenizer, that and its template count too."""
        template = None if tokenizer is None else ChatTemplate(tokenizer)
        check_probes(self._probes, model.config, lambda: model_fingerprint(model, template), allow_model_mismatch)
        if template and self._markers is None and any(probe.span != "prompt" for probe in self._probes.values()):
            self._markers = template.markers

    def read(
        self,
        model: "PreTrainedModel",
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        allow_model_mismatch: bool = False,
    ) -> ProbeReadings:
        """`input_ids` are rendered prompts, padded on either side; 1-D means one row."""
        self.check(model, None, allow_model_mismatch)
        input_ids, mask = as_batch(input_ids, attention_mask, model.device)
        return self.score(
            read_taps(model, self.taps, input_ids, attention_mask=mask, position_ids=positions_of(mask)),
            input_ids,
            mask,
        )

    def score(self, hidden: list[Tensor], input_ids: Tensor, mask: Tensor) -> ProbeReadings:
        """hidden: one [B, T, H] for each of `taps`."""
        self._weights = self._weights.to(hidden[0].device)
        by_token, raw = token_scores([tap.detach().to(self._weights.device) for tap in hidden], self._weights).cpu(), []
        for row_scores, token_ids, kept in zip(by_token, input_ids.cpu(), mask.cpu().bool(), strict=True):
            prompt = token_ids[kept].tolist()
            spans = find_spans(prompt, self._markers) if self._markers or self._has_template else Spans(len(prompt), [])
            if self._markers and spans.is_bare:
                warnings.warn(
                    "the probes were fitted on chat prompts, but this one lacks the chat template", stacklevel=3
                )
            raw.append(score_tokens(self._readout, spans, row_scores[kept]))
        scores = torch.tensor(np.stack(raw) + [probe.bias for probe in self._probes.values()], dtype=torch.float32)
        require_numbers(scores.numpy())
        by_name = dict(zip(self.names, scores.T, strict=True))
        self._latest.value = ProbeReadings(by_name, {name: score >= 0 for name, score in by_name.items()})
        return self._latest.value


@dataclass
class ProbeSetFit:
    """Everything that fitting needs but the model, for when the model is not final yet."""

    data: Mapping[str, LabeledExamples]
    spec: ProbeFitSpec | Mapping[str, ProbeFitSpec] | None = None
    stats: ActivationStats | StatsSpec | None = None
    calibration_data: Mapping[str, LabeledExamples] | None = None

    def __post_init__(self) -> None:
        if not self.data:
            raise ValueError("data must name at least one probe")
        specs = self.spec if isinstance(self.spec, Mapping) else dict.fromkeys(self.data, self.spec or ProbeFitSpec())
        if missing := [name for name in self.data if name not in specs]:
            raise ValueError(f"spec is missing for probes {missing}")
        if unknown := [name for name in [*specs, *(self.calibration_data or {})] if name not in self.data]:
            raise ValueError(f"spec or calibration_data names unknown probes {unknown}; data has {list(self.data)}")
        if self.stats is None and (needy := [name for name, spec in specs.items() if spec.needs_stats]):
            raise ValueError(f"probe '{needy[0]}' uses method '{specs[needy[0]].method}', which needs stats")
        self._specs = specs

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.data)

    def fit(
        self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase", allow_model_mismatch: bool = False
    ) -> ProbeSet:
        stats = self.stats.estimate(model, tokenizer) if isinstance(self.stats, StatsSpec) else self.stats
        return ProbeSet(
            fit_named(
                model, tokenizer, self.data, self._specs, stats, self.calibration_data or {}, allow_model_mismatch
            )
        )
