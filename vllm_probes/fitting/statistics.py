"""Ambient activation statistics, which the `lda` and `logreg` methods standardise with."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import safetensors.torch
import torch
from torch import Tensor

from ..capture.reader import Excerpt
from ..capture.transformers_reader import TransformersReader
from ..core.files import json_bytes, read_arrays, read_json, write_files
from ..core.spec import LOCATIONS, require_choice, tap_of
from .examples import checked

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

VARIANCE_FLOOR = 1e-6
_RECORDED = ("model_type", "model_fingerprint", "location", "count", "var_floor")


class _Record(msgspec.Struct):
    format_version: int
    model_type: str
    model_fingerprint: str | None
    location: str
    layer_ids: list[int]
    count: int
    var_floor: float


@dataclass(eq=False)
class ActivationStats:
    """Each layer's per-coordinate mean and variance."""

    model_type: str
    model_fingerprint: str | None
    location: str
    mean: dict[int, Tensor]
    var: dict[int, Tensor]
    count: int
    var_floor: float = VARIANCE_FLOOR

    def __post_init__(self) -> None:
        require_choice("location", self.location, LOCATIONS)
        self.mean = {int(layer): torch.as_tensor(value).float().cpu() for layer, value in self.mean.items()}
        self.var = {
            int(layer): torch.as_tensor(value).float().cpu().clamp(min=self.var_floor)
            for layer, value in self.var.items()
        }
        if self.mean.keys() != self.var.keys() or not all(
            value.isfinite().all() for value in [*self.mean.values(), *self.var.values()]
        ):
            raise ValueError("statistics need a finite mean and variance for each layer")

    @property
    def layer_ids(self) -> list[int]:
        return sorted(self.mean)

    def standardize(self, features: Tensor, layer_id: int) -> Tensor:
        if layer_id not in self.mean:
            raise KeyError(f"no statistics for layer {layer_id}; they cover {self.layer_ids}")
        return (features.float() - self.mean[layer_id].to(features.device)) / self.var[layer_id].sqrt().to(
            features.device
        )

    def fingerprint(self) -> str:
        hasher = hashlib.sha256(json.dumps(self._record(), sort_keys=True).encode())
        for layer in self.layer_ids:
            hasher.update(str(layer).encode() + self.mean[layer].numpy().tobytes() + self.var[layer].numpy().tobytes())
        return hasher.hexdigest()[:16]

    def save(self, directory: str | Path) -> None:
        tensors = {
            f"{kind}.{layer}": getattr(self, kind)[layer].clone()
            for kind in ("mean", "var")
            for layer in self.layer_ids
        }
        record = self._record() | {"format_version": 1, "layer_ids": self.layer_ids}
        write_files(
            {
                Path(directory, "stats.safetensors"): safetensors.torch.save(tensors),
                Path(directory, "stats.json"): json_bytes(record),
            }
        )

    @classmethod
    def load(cls, directory: str | Path) -> "ActivationStats":
        path = Path(directory, "stats.json")
        record, arrays = read_json(path, _Record), read_arrays(path.with_suffix(".safetensors"))
        try:
            require_choice("format_version", record.format_version, (1,))
            mean, var = (
                {layer: torch.tensor(arrays[f"{kind}.{layer}"]) for layer in record.layer_ids}
                for kind in ("mean", "var")
            )
            return cls(**{key: getattr(record, key) for key in _RECORDED}, mean=mean, var=var)
        except KeyError as error:
            raise ValueError(f"{path}: {error} is missing") from None

    def _record(self) -> dict[str, object]:
        return {key: getattr(self, key) for key in _RECORDED}


class Moments:
    """A running mean and sum of squared deviations, merged a batch at a time."""

    def __init__(self) -> None:
        self.count, self.mean, self.squares = 0, torch.zeros(()), torch.zeros(())

    def add(self, samples: Tensor) -> None:
        """samples: [layers, samples, H]."""
        count, mean = samples.shape[1], samples.mean(1, dtype=torch.float64)
        total, shift = self.count + count, mean - self.mean
        self.squares = (
            self.squares + (samples - mean[:, None]).square().sum(1) + shift.square() * self.count * count / total
        )
        self.count, self.mean = total, self.mean + shift * count / total


@dataclass
class StatsSpec:
    """Texts get special tokens but no chat template."""

    texts: Sequence[str]
    layer_ids: Sequence[int] | None = None
    location: str = "layer_input"
    pooling: str = "tokens"
    exclude_first_n: int = 1
    batch_size: int = 8
    min_samples: int = 5000

    def __post_init__(self) -> None:
        require_choice("location", self.location, LOCATIONS)
        require_choice("pooling", self.pooling, ("tokens", "mean", "last"))
        if isinstance(self.texts, str) or len(self.texts) == 0:
            raise ValueError("texts must be a non-empty list of strings")
        if self.exclude_first_n < 0 or self.batch_size < 1:
            raise ValueError("exclude_first_n must be at least 0, and batch_size at least 1")

    def estimate(self, model: "PreTrainedModel", tokenizer: "PreTrainedTokenizerBase") -> ActivationStats:
        reader = TransformersReader(model, tokenizer)
        reader.batch_rows = self.batch_size
        layers = sorted(set(range(reader.num_layers) if self.layer_ids is None else self.layer_ids))
        if not layers or not 0 <= layers[0] <= layers[-1] < reader.num_layers:
            raise ValueError(f"layer_ids {layers} are out of range for a model of {reader.num_layers} layers")
        prompts = []
        for index, text in enumerate(self.texts):
            token_ids = reader.renderer.tokenize(text, special=True)
            start = {"tokens": self.exclude_first_n, "mean": 0, "last": len(token_ids) - 1}[self.pooling]
            if 0 <= start < len(token_ids):
                prompts.append(Excerpt(checked(token_ids, reader, f"text {index}"), start))
        if not prompts:
            raise ValueError("the texts give no samples")

        moments = Moments()
        for _, hidden in reader.activations(prompts, [tap_of(layer, self.location) for layer in layers]):
            samples = hidden.transpose(0, 1).float()
            moments.add(samples.mean(1, keepdim=True) if self.pooling == "mean" else samples)
        if moments.count < self.min_samples:
            warnings.warn(
                f"the statistics rest on {moments.count} samples, fewer than {self.min_samples}", stacklevel=2
            )
        mean, var = (
            dict(zip(layers, values, strict=True))
            for values in (moments.mean, moments.squares / max(moments.count - 1, 1))
        )
        return ActivationStats(
            model.config.model_type, str(reader.fingerprint), self.location, mean, var, moments.count
        )
