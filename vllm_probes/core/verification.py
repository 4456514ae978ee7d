"""Checks that probes belong to the model that is about to use them."""

import re
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from .spec import ProbeSpec

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from .fingerprint import Fingerprint


def is_foreign(fingerprint: str | None) -> bool:
    """AISteer360's fingerprints depend on a library version that its files do not record."""
    return bool(fingerprint and re.fullmatch("[0-9a-f]{16}", fingerprint))


def check_fingerprint(what: str, recorded: str | None, actual: "Callable[[], Fingerprint]") -> None:
    if is_foreign(recorded):
        warnings.warn(
            f"{what} came from AISteer360, whose fingerprint cannot be recomputed: "
            "only the model type and width were checked",
            stacklevel=3,
        )
    elif recorded and (differences := actual().differences(recorded)):
        raise ValueError(
            f"{what} came from another model: the fingerprint differs in {' and '.join(differences)}. "
            "Fit again on this model, or set allow_model_mismatch"
        )


def check_probes(
    probes: Mapping[str, ProbeSpec],
    config: "PreTrainedConfig",
    actual: "Callable[[], Fingerprint]",
    allow_model_mismatch: bool,
) -> None:
    """Type, width and depth are never waived."""
    text = config.get_text_config()
    for name, probe in probes.items():
        if probe.model_type not in (config.model_type, text.model_type):
            raise ValueError(
                f"probe '{name}' has model_type {probe.model_type!r}, but the model's is {config.model_type!r}"
            )
        if probe.width != text.hidden_size:
            raise ValueError(f"probe '{name}' has width {probe.width}, but the model's is {text.hidden_size}")
        if max(probe.layer_ids) >= text.num_hidden_layers:
            raise ValueError(
                f"probe '{name}' reads layer {max(probe.layer_ids)}, out of range for {text.num_hidden_layers} layers"
            )
        if is_foreign(probe.fingerprint) and max(probe.taps) == text.num_hidden_layers:
            raise ValueError(
                f"probe '{name}' reads the last layer's output, which AISteer360 may have normalised; fit it again"
            )
    if not allow_model_mismatch:
        for recorded, name in {probe.fingerprint: name for name, probe in probes.items()}.items():
            check_fingerprint(f"probe '{name}'", recorded, actual)


def check_lora(probes: Mapping[str, ProbeSpec], adapter: str | None) -> None:
    """`adapter` is the fingerprint of the LoRA adapter in use, or None on the base model."""
    for name, probe in probes.items():
        if (recorded := probe.provenance.adapter_fingerprint) != adapter:
            fitted = (
                "another LoRA adapter" if recorded and adapter else "a LoRA adapter" if recorded else "the base model"
            )
            raise ValueError(
                f"probe '{name}' was fitted on {fitted}. Fit again with the right --lora, or set allow_model_mismatch"
            )
