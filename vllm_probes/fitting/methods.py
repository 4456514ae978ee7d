"""Single-layer probes from a closed-form or logistic direction, with a sweep over layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..core.calibration import Rule, calibrate_bias, check_rule
from ..core.rates import ErrorRates
from ..core.spec import LOCATIONS, POOLINGS, require_choice
from .folds import FOLDS, deal_folds
from .statistics import ActivationStats


@dataclass
class ProbeFitSpec:
    """`method="ridge"` is the command line's recipe. The other methods read one layer of the whole prompt."""

    method: str = "lda"
    pooling: str = ""  # "last"; with ridge, "auto".
    location: str = "layer_input"
    prompt_format: str = "chat_prompt"
    candidate_layers: Sequence[int] | None = None
    layer_range: tuple[float, float] | None = None
    calibration: Rule = ""  # "max_f1"; with ridge, "balanced".
    C: float = 1.0
    seed: int = 0
    span: str = ""  # "prompt"; with ridge, "last_user".
    window: int | None = None  # With ridge.

    def __post_init__(self) -> None:
        require_choice("method", self.method, ("lda", "logreg", "mean_diff", "fisher", "ridge"))
        is_ridge = self.method == "ridge"
        self.pooling = self.pooling or ("auto" if is_ridge else "last")
        self.calibration = self.calibration or ("balanced" if is_ridge else "max_f1")
        self.span = self.span or ("last_user" if is_ridge else "prompt")
        require_choice("pooling", self.pooling, ("auto", *POOLINGS) if is_ridge else ("last", "mean"))
        require_choice("span", self.span, ("last_user", "untrusted", "tool", "prompt") if is_ridge else ("prompt",))
        require_choice("location", self.location, LOCATIONS[:1] if is_ridge else LOCATIONS)
        require_choice(
            "prompt_format",
            self.prompt_format,
            ("chat_prompt",) if is_ridge else ("chat_prompt", "chat_completion", "raw"),
        )
        check_rule(self.calibration)
        if self.candidate_layers is not None and len(self.candidate_layers) == 0:
            raise ValueError("candidate_layers must not be empty")
        if self.layer_range is not None and not (
            len(self.layer_range) == 2 and 0 <= self.layer_range[0] < self.layer_range[1] <= 1
        ):
            raise ValueError(f"layer_range must be (lo, hi) with 0 <= lo < hi <= 1; got {self.layer_range}")
        if not self.C > 0:
            raise ValueError(f"C must be positive; got {self.C}")

    @property
    def needs_stats(self) -> bool:
        return self.method in ("lda", "logreg")

    def candidates(self, num_layers: int) -> list[int]:
        low, high = self.layer_range or (0, 1)
        in_range = [layer for layer in range(num_layers) if low <= layer / max(num_layers - 1, 1) <= high]
        layers = in_range if self.candidate_layers is None else list(dict.fromkeys(self.candidate_layers))
        if not layers:
            raise ValueError(f"layer_range {self.layer_range} selects none of the model's {num_layers} layers")
        if not 0 <= min(layers) <= max(layers) < num_layers:
            raise ValueError(f"candidate_layers {layers} are out of range for a model of {num_layers} layers")
        return layers


@dataclass
class Features:
    values: Tensor  # [rows, candidate layers, H]
    is_positive: Tensor

    def __getitem__(self, rows: Tensor) -> "Features":
        return Features(self.values[rows], self.is_positive[rows])


@dataclass
class Swept:
    position: int
    weights: Tensor
    bias: float
    record: dict[str, object]


def direction(
    spec: ProbeFitSpec, values: Tensor, is_positive: Tensor, stats: ActivationStats | None, layer: int
) -> Tensor:
    positives, negatives = values[is_positive], values[~is_positive]
    difference = positives.mean(0) - negatives.mean(0)
    if spec.method == "mean_diff":
        return difference
    if spec.method == "fisher":
        # The covariance's pseudo-inverse, from the rows' own SVD: the H x H matrix is never formed.
        centred = torch.cat([positives - positives.mean(0), negatives - negatives.mean(0)]).double()
        _, singular, basis = torch.linalg.svd(centred, full_matrices=False)
        variances = singular.square() / max(len(values) - 2, 1)
        basis, variances = basis[variances > 1e-6], variances[variances > 1e-6]
        return torch.nn.functional.normalize((basis @ difference.double() / variances) @ basis, dim=0).float()
    assert stats is not None
    if spec.method == "lda":
        return difference / stats.var[layer]
    from sklearn.linear_model import LogisticRegression  # Slow to import.

    fitted = LogisticRegression(alpha=1 / spec.C, max_iter=5000, random_state=spec.seed).fit(
        stats.standardize(values, layer).numpy(), is_positive.numpy()
    )
    return torch.tensor(fitted.coef_[0], dtype=torch.float32) / stats.var[layer].sqrt()


def sweep(
    spec: ProbeFitSpec, layers: list[int], data: Features, calibration: Features, stats: ActivationStats | None
) -> tuple[Swept, list[dict[str, object]]]:
    """The layer with the best calibration F1, then margin; and every layer's record."""
    records, usable = [], []
    for position, layer in enumerate(layers):
        weights = direction(spec, data.values[:, position], data.is_positive, stats, layer)
        fitted = data.values[:, position] @ weights
        is_flipped = bool(fitted[data.is_positive].mean() < fitted[~data.is_positive].mean())
        weights = -weights if is_flipped else weights
        scores = (calibration.values[:, position] @ weights).double()
        positives, negatives = scores[calibration.is_positive], scores[~calibration.is_positive]
        is_inverted = bool(positives.mean() < negatives.mean())
        record: dict[str, object] = {
            "layer_id": layer,
            "orientation_flipped": is_flipped,
            "calibration_inverted": is_inverted,
        }
        records.append(record := record | dict.fromkeys(("f1", "margin", "gap", "fpr")))
        if is_inverted:
            continue
        bias = calibrate_bias(positives, negatives, spec.calibration)
        hits, alarms = int((positives + bias >= 0).sum()), int((negatives + bias >= 0).sum())
        gap = float(positives.min() - negatives.max())
        spread = float(torch.cat([positives - positives.mean(), negatives - negatives.mean()]).square().mean().sqrt())
        record |= {
            "f1": 2 * hits / (hits + alarms + len(positives)),
            "fpr": alarms / len(negatives),
            "gap": gap,
            "margin": gap / max(spread, 1e-8),
        }
        usable.append(Swept(position, weights, bias, record))
    if not usable:
        raise ValueError("the calibration scores are inverted at every layer: positives average below negatives")
    return max(usable, key=lambda swept: (swept.record["f1"], swept.record["margin"])), records


def out_of_fold(
    spec: ProbeFitSpec, layers: list[int], data: Features, calibration: Features | None, stats: ActivationStats | None
) -> dict[str, object] | None:
    """Error rates with the whole sweep repeated in each fold. Its own F1 is measured on the rows that chose it."""
    labels = data.is_positive.float().numpy()
    folds, fired = torch.tensor(deal_folds(np.arange(len(labels)), labels[:, None])), np.empty(len(labels), bool)
    if min(labels.sum(), (1 - labels).sum()) < FOLDS:
        return None
    for fold in range(FOLDS):
        rest = data[folds != fold]
        try:
            best, _ = sweep(spec, layers, rest, calibration or rest, stats)
        except ValueError:  # With fewer rows, the rule may have no threshold to give.
            return None
        fired[folds == fold] = data.values[folds == fold, best.position] @ best.weights + best.bias >= 0
    return ErrorRates.of(fired, labels).to_json()
