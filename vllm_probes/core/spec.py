"""A probe as validated NumPy data, usable without torch."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from .files import digest
from .provenance import Provenance

LOCATIONS = ("layer_input", "layer_output")
POOLINGS = ("focus", "last", "mean", "mean_last", "window")
SPANS = ("prompt", "last_user", "untrusted", "tool", "response")
DEFAULT_WINDOW = 8
DEFAULT_SHORT_MESSAGE = 20
MAX_WINDOW = 4096
POLARITY = "positives_high"


def require_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def require_window(window: object) -> None:
    if not isinstance(window, int) or not 1 <= window <= MAX_WINDOW:
        raise ValueError(f"window must be a whole number from 1 to {MAX_WINDOW}; got {window!r}")


def tap_of(layer: int, location: str) -> int:
    """Tap N is the residual stream that enters block N, so the output of block N is tap N + 1."""
    return layer + (location == "layer_output")


@dataclass(eq=False)
class ProbeSpec:
    """The fields of a `Probe`."""

    model_type: str
    location: str
    pooling: str
    layer_ids: list[int]
    weights: Mapping[int, ArrayLike]  # Layer to [H]; [2H] with mean_last, the mean's half first.
    bias: float
    meta: dict[str, object] = field(default_factory=dict)  # Any JSON. `provenance` is the part that we read.
    span: str = "prompt"
    window: int = DEFAULT_WINDOW
    resting: float = 0.0  # Response probes: the token score assumed before the answer starts.
    focus: Mapping[int, ArrayLike] = field(default_factory=dict)  # Focus pooling: layer to [H], for the weights' logit.
    length_penalty: float = 0.0  # Window pooling: taken off for each factor of e in a message's length.
    header: bool = False  # Window and focus pooling: add the assistant's header's mean. Focus then takes a window.
    short_message: int = DEFAULT_SHORT_MESSAGE  # Focus pooling: up to about this many tokens count alike.

    def __post_init__(self) -> None:
        require_choice("location", self.location, LOCATIONS)
        require_choice("pooling", self.pooling, POOLINGS)
        require_choice("span", self.span, SPANS)
        require_window(self.window)
        if self.span == "response" and self.pooling != "window":
            raise ValueError("a response probe must use window pooling")
        if bool(self.focus) != (self.pooling == "focus"):
            raise ValueError("focus pooling needs `focus` weights, and no other pooling takes them")
        if self.length_penalty and (self.pooling != "window" or self.span == "response"):
            raise ValueError("only a window over the prompt takes a length_penalty")
        if self.header and (self.pooling not in ("window", "focus") or self.span == "response" or self.length_penalty):
            raise ValueError("only window and focus pooling over the prompt, without a length_penalty, read the header")
        if not isinstance(self.short_message, int) or not 1 <= self.short_message <= MAX_WINDOW:
            raise ValueError(f"short_message must be a whole number from 1 to {MAX_WINDOW}; got {self.short_message!r}")
        self.layer_ids = [int(layer) for layer in self.layer_ids]
        if not self.layer_ids or min(self.layer_ids) < 0 or len(set(self.layer_ids)) < len(self.layer_ids):
            raise ValueError(f"layer_ids must list distinct layers, counted from 0; got {self.layer_ids}")
        self.weights = {int(layer): self._vector(weight) for layer, weight in self.weights.items()}
        self.focus = {int(layer): self._vector(weight) for layer, weight in self.focus.items()}
        for name, vectors in (("weights", self.weights), ("focus weights", self.focus or self.weights)):
            if missing := [layer for layer in self.layer_ids if layer not in vectors]:
                raise ValueError(f"{name} are missing for layers {missing}")
        sizes = {np.size(np.asarray(self.weights[layer])) for layer in self.layer_ids}
        sizes |= {np.size(np.asarray(weight)) for weight in self.focus.values()}
        if len(sizes) > 1 or 0 in sizes or min(sizes) % self.parts:
            raise ValueError(f"weights must have one width, the model's; got {sorted(sizes)}")
        self.bias, self.resting, self.length_penalty = float(self.bias), float(self.resting), float(self.length_penalty)
        arrays = map(np.asarray, [*self.weights.values(), *self.focus.values()])
        is_finite = all(np.isfinite(array).all() for array in arrays)
        if not (is_finite and math.isfinite(self.bias + self.resting + self.length_penalty)):
            raise ValueError("weights and bias must be finite")

    @staticmethod
    def _vector(weight: ArrayLike) -> ArrayLike:
        return np.asarray(weight, np.float32).reshape(-1)

    def stacked(self, vectors: Mapping[int, ArrayLike]) -> np.ndarray:
        """`weights` or `focus` as [parts, layers, H]."""
        by_layer = [np.asarray(vectors[layer], np.float32).reshape(self.parts, -1) for layer in self.layer_ids]
        return np.stack(by_layer, 1)

    @property
    def parts(self) -> int:
        return 2 if self.pooling == "mean_last" else 1

    @property
    def has_window(self) -> bool:
        return self.pooling == "window" or self.header

    @property
    def format_version(self) -> int:
        """The oldest that holds it, so that no earlier reader misreads a probe. Format 1 is AISteer360's."""
        if self.header or self.short_message != DEFAULT_SHORT_MESSAGE:
            return 4
        if self.focus or self.length_penalty or self.span == "tool":
            return 3
        return 1 if self.span == "prompt" and self.pooling in ("last", "mean") else 2

    @property
    def width(self) -> int:
        return np.asarray(self.weights[self.layer_ids[0]]).size // self.parts

    @property
    def taps(self) -> list[int]:
        return [tap_of(layer, self.location) for layer in self.layer_ids]

    @property
    def provenance(self) -> Provenance:
        try:
            return msgspec.convert(self.meta, Provenance)
        except msgspec.ValidationError as error:
            raise ValueError(f"meta: {error}") from None

    @property
    def fingerprint(self) -> str | None:
        return self.provenance.model_fingerprint

    def record(self, provenance: Provenance) -> None:
        """Adds to `meta` the fields that are set."""
        self.meta = self.meta | msgspec.json.decode(msgspec.json.encode(provenance))

    def direction_digest(self) -> str:
        """Covers everything that decides the score but the bias. Operators pin digests made from it."""
        shape = (self.taps, self.span, self.pooling, self.window, self.resting)
        vectors = [own[layer] for own in (self.weights, self.focus) if own for layer in self.layer_ids]
        later = [repr(self.length_penalty)] if self.length_penalty else []
        later += [repr((self.header, self.short_message))] if self.format_version >= 4 else []
        return digest(repr(shape), *(np.asarray(vector).tobytes() for vector in vectors), *later)
